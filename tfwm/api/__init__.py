"""The Python interface: `tfwm.Agent` and `tfwm.load`."""

from tfwm.api.agent import Agent, load

__all__ = ["Agent", "load"]
