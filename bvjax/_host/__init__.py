"""Frames, tables and progress bars: arrays and strings in and out, and no JAX."""
