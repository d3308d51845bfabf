"""Simulators behind one interface. No TensorFlow."""
