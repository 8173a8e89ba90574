"""Tuning settings by their gradient."""
