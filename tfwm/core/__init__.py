"""Errors, rows, spaces, tasks and the formats of stored files. No TensorFlow."""
