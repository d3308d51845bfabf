"""Assembles a learner and its policies from a config."""
