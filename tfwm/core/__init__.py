"""Configuration, space descriptions and errors. No TensorFlow."""
