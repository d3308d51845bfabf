"""Trains one run for each combination of settings, on this machine or on Slurm."""
