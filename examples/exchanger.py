"""A heat exchanger, and the aims of its controller. To write its log: python exchanger.py FILE"""

import sys
from pathlib import Path
from typing import Any

import numpy as np


def track(observation: Any, action: Any, context: Any) -> Any:
    """The context is the outlet's set point."""
    return -((observation[:, 0] - context[:, 0]) ** 2)


def too_hot(observation: Any, action: Any, context: Any) -> Any:
    return observation[:, 0] - 75


class Exchanger:
    """Steam heats a wall, which heats the water. A step is ten seconds."""

    def __init__(self, seed: int = 0) -> None:
        self.rng = np.random.default_rng(seed)
        self.inlet, self.wall, self.outlet = 20.0, 40.0, 60.0

    def read(self) -> float:
        return self.outlet + self.rng.normal(0, 0.05)

    def step(self, steam: float) -> None:
        self.wall += 0.15 * (5.6 * np.sqrt(steam) - self.wall)
        self.outlet += 0.25 * (self.inlet + self.wall - self.outlet)
        self.inlet += 0.02 * (20 - self.inlet) + self.rng.normal(0, 0.3)


def write_log(path: str, rows: int = 3000) -> None:
    """A slow PI controller follows a set point that an operator moves every ten minutes."""
    plant, integral, lines = Exchanger(), 50.0, ["Time (s),Outlet (C),Inlet (C),Steam (%)"]
    for row, wanted in enumerate(np.repeat(plant.rng.uniform(48, 70, rows), 60)[:rows]):
        reading = plant.read()
        integral = np.clip(integral + 0.15 * (wanted - reading), 0, 100)
        steam = np.clip(integral + 1.5 * (wanted - reading), 0, 100)
        lines.append(f"{10 * row},{reading:.2f},{plant.inlet:.2f},{steam:.1f}")
        plant.step(steam)
    Path(path).write_text("\n".join([*lines, ""]))


if __name__ == "__main__":
    write_log(sys.argv[1])
