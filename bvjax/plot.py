"""Pictures of results. Each takes `ax=None`, and returns the matplotlib axes that it drew on."""

from bvjax._plots.fitted import credibility, tuning
from bvjax._plots.replicates import bullseye, fits
from bvjax._plots.terms import pointwise, tradeoff

__all__ = ["bullseye", "credibility", "fits", "pointwise", "tradeoff", "tuning"]
