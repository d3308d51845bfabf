"""Agents that learn a model of their world, in TensorFlow 2."""

__version__ = "0.1.0"
