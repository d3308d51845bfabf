"""Layers, distribution heads, the optimiser, the execution policy and the contracts."""
