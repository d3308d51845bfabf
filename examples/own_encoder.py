"""An encoder of your own: a frozen ResNet-18 that looks through each camera in turn.

    tfwm train --task examples/own_encoder.py:TwoCameras \
        --network.encoder examples/own_encoder.py:Pretrained

It needs `pip install huggingface_hub safetensors`. The weights are timm's `resnet18.a1_in1k`
(Wightman et al., 2021; Apache 2.0). A saved agent or export holds its own copy of them.
"""

from typing import Any

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

import tfwm

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Pretrained(tfwm.Encoder):
    frozen = True

    def __init__(self, scope: tfwm.Scope, config: Any, shapes: tfwm.Shapes) -> None:
        super().__init__()
        self.backbone = self.make_backbone(**config.network.encoder_args)

    def make_backbone(self, repository: str = "timm/resnet18.a1_in1k") -> keras.Model:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file

        return resnet18(load_file(hf_hub_download(repository, "model.safetensors")))

    def __call__(self, views: tfwm.Views, *, training: bool) -> tf.Tensor:
        # The grid of features is not pooled, since control needs to know where things are.
        grids = [self.backbone((x - IMAGENET_MEAN) / IMAGENET_STD) for x in views.cameras.values()]
        flat = [tf.reshape(grid, [-1, grid.shape[1:].num_elements()]) for grid in grids]
        return tf.concat([*flat, views.vector], -1)


def resnet18(weights: dict[str, np.ndarray]) -> keras.Model:
    """Images [N, S, S, 3] to features [N, S / 32, S / 32, 512], from PyTorch's named weights."""

    def convolve(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        # The batch norm is a fixed scale and shift here, so it folds into the kernel.
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0) * gain
        layer = keras.layers.Conv2D(kernel.shape[-1], kernel.shape[:2], stride)
        x = layer(keras.layers.ZeroPadding2D(len(kernel) // 2)(x))
        shift = weights[f"{norm}.bias"] - gain * weights[f"{norm}.running_mean"]
        layer.set_weights([kernel, shift])
        return x

    images = keras.Input((None, None, 3))
    x = keras.ops.relu(convolve(images, "conv1", "bn1", 2))
    x = keras.layers.MaxPool2D(3, 2)(keras.layers.ZeroPadding2D(1)(x))
    for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        halves = f"{name}.downsample.0.weight" in weights
        y = keras.ops.relu(convolve(x, f"{name}.conv1", f"{name}.bn1", 1 + halves))
        if halves:
            x = convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        x = keras.ops.relu(x + convolve(y, f"{name}.conv2", f"{name}.bn2"))
    return keras.Model(images, x)


class TwoCameras(gym.Env):
    """Steer a point to the middle of a cube. Each camera sees two of its three coordinates."""

    camera = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    observation_space = gym.spaces.Dict(front=camera, top=camera)
    action_space = gym.spaces.Box(-1, 1, (3,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.uniform(-1, 1, 3), 0
        return self.look(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self.position, self.steps = np.clip(self.position + 0.1 * action, -1, 1), self.steps + 1
        return self.look(), -float(np.linalg.norm(self.position)), False, self.steps == 30, {}

    def look(self) -> dict[str, np.ndarray]:
        x, y, z = (28 * (self.position + 1)).astype(int)
        front, top = np.zeros((2, 64, 64, 3), np.uint8)
        front[z : z + 8, x : x + 8] = top[y : y + 8, x : x + 8] = 255, 160, 0
        return {"front": front, "top": top}
