"""Numerical fitting on bare matrices, with implicit gradients."""
