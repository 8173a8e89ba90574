"""Learners, and the models that they make."""
