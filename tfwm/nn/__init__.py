"""Layers, encoders, distribution heads, critics and the optimiser."""
