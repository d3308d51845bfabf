"""Checkpoints and run directories: writing, finding, trusting and resuming them."""
