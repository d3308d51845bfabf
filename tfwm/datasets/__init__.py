"""Recorded data, with one reader for each format. No TensorFlow."""
