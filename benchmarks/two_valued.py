"""A target with two values at every input, both of which jump at the middle.

Regression averages the branches, and so is never right. A policy should commit to one.
"""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import tfwm

TOLERANCE = 0.05  # The branches are 0.8 apart, and jump by 0.5.
POLICIES: dict[str, dict[str, Any]] = {
    # The defaults blur a jump this sharp, which takes finer levels and a kinked activation.
    "diffusion": {
        "configs": "diffusion_bc",
        "updates": 5000,
        "network": {"activation": "relu"},
        "diffusion": {"predict": "noise", "levels": 50, "units": 64, "lr": 0.01},
    },
    **{
        name: {"configs": "ibc", "updates": 3000, "ibc": {"optimizer": name}}
        for name in ("ranking", "derivative_free", "autoregressive", "langevin")
    },
}


class Score(NamedTuple):
    near: float  # The share of samples within TOLERANCE of a true value.
    rarer: float  # The share near the less used branch, on the worse side of the jump.


def branches(x: np.ndarray) -> np.ndarray:
    """[N, 1] to [N, 2]."""
    return np.array([-0.75, 0.05]) + 0.2 * x + 0.5 * (x > 0.5)


def examples(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.random((count, 1), np.float32)
    y = np.take_along_axis(branches(x), rng.integers(2, size=(count, 1)), 1)
    return x, y.astype(np.float32)


def score(x: np.ndarray, y: np.ndarray) -> Score:
    hits, right = np.abs(y - branches(x)) < TOLERANCE, x[:, 0] > 0.5
    return Score(hits.any(1).mean(), min(hits[side].mean(0).min() for side in (right, ~right)))


def fit_policy(name: str, seed: int = 1) -> Score:
    """Trains one of `POLICIES`, and scores a sample at each of 2,000 new x."""
    x, y = examples(1000, seed=0)
    data = tfwm.Dataset.from_arrays(
        x, y, terminals=np.ones(len(x), bool), action_space=gym.spaces.Box(-1, 1, (1,))
    )
    agent = tfwm.Agent(data, seed=seed, **POLICIES[name])
    agent.fit(data, verbose=0)
    x, _ = examples(2000, seed=1)
    return score(x, agent.predict(x, deterministic=False)[0])


def fit_regression(seed: int = 1) -> Score:
    """The same for an MLP trained on the mean squared error."""
    import keras

    keras.utils.set_random_seed(seed)
    hidden = [keras.layers.Dense(128, "relu") for _ in range(2)]
    model = keras.Sequential([*hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(3e-3), "mse", steps_per_execution=8)
    model.fit(*examples(1000, seed=0), batch_size=125, epochs=100, verbose=0)
    x, _ = examples(2000, seed=1)
    return score(x, model.predict_on_batch(x))
