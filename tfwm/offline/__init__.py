"""Policies learned from recorded data: diffusion, IDQL and implicit cloning."""
