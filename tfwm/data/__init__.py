"""Replay, datasets and their files. No TensorFlow."""
