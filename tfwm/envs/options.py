"""The part of the config that says how a task is presented to the agent."""

import dataclasses
from typing import Any, Self

from tfwm.config.schema import Config


@dataclasses.dataclass(frozen=True)
class EnvOptions:
    """How to step an environment, and what to keep of its observations.

    Attributes:
        action_repeat: Frames per decision.
        time_limit: Frames per episode; 0 keeps the environment's own limit.
        image_size: The side of frames that we render ourselves.
        inputs: `auto` keeps the whole observation, `vector` and `image` only those leaves. Where
            it has no image, `image` and `both` add the rendered frame.
        exclude: Labels of leaves or subtrees to drop, as in `arm/joints`.
        layouts: `vector`, `channels_first` or `channels_last` by label, in place of the guess.
        task_args: Arguments for the environment's constructor.
        reward: `path.py:name` of a function that replaces the reward.
        action_masks: Whether action masks are honoured and recorded.
        costs: Whether `info["cost"]` is required and recorded.
    """

    action_repeat: int = 1
    time_limit: int = 0
    image_size: int = 64
    inputs: str = "auto"
    exclude: tuple[str, ...] = ()
    layouts: dict[str, str] = dataclasses.field(default_factory=dict)
    task_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    reward: str = ""
    action_masks: bool = True
    costs: bool = False

    @property
    def wants_images(self) -> bool:
        return self.inputs in ("image", "both")

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(
            action_repeat=config.action_repeat,
            time_limit=config.time_limit,
            image_size=config.observation.image_size,
            inputs=config.observation.inputs,
            exclude=config.observation.exclude,
            layouts=config.observation.layouts,
            task_args=config.task_args,
            reward=config.reward,
            action_masks=config.action_masks,
            costs=config.cost_limit != "none",
        )
