"""RLDS, as TensorFlow Datasets writes it: TFRecord files with an episode in each record."""

from tfwm.data.readers.rlds.episodes import read

__all__ = ["read"]
