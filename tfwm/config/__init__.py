"""Typed, frozen configuration from presets, files, flags and keywords."""
