"""A logger of your own: every figure and video goes to MLflow. It needs `pip install mlflow`.

    tfwm train --task gym_Pendulum-v1 --callbacks examples/own_logger.py:MLflow \
        --callback_args '{experiment: pendulum}'

As in any MLflow program, the variable MLFLOW_TRACKING_URI says where runs are kept.
"""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import imageio.v3 as imageio
import keras
import mlflow
import numpy as np


class MLflow(keras.callbacks.Callback):
    def __init__(self, experiment: str = "tfwm") -> None:
        super().__init__()
        self.experiment = experiment

    def on_train_begin(self, logs: Any = None) -> None:
        mlflow.set_experiment(self.experiment)
        mlflow.start_run()
        mlflow.log_params(dataclasses.asdict(self.model.config))

    def on_log(self, step: int, figures: dict[str, float]) -> None:
        mlflow.log_metrics(figures, step)

    def on_video(self, step: int, name: str, frames: np.ndarray) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{name}-{step}.gif")
            imageio.imwrite(path, frames, duration=50, loop=0)
            mlflow.log_artifact(str(path), "videos")

    def on_train_end(self, logs: Any = None) -> None:
        mlflow.end_run()
