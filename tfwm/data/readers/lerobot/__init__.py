"""LeRobot v2 and v3: Parquet tables with a row for each step, and a video for each camera."""

from tfwm.data.readers.lerobot.episodes import read

__all__ = ["read"]
