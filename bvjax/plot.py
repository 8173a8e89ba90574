"""Pictures of results. Each takes `ax=None`, and returns the matplotlib axes that it drew on."""

from bvjax._plots.fitted import credibility, tuning
from bvjax._plots.replicates import bullseye, fits
from bvjax._plots.tariff import actual_expected, relativities
from bvjax._plots.terms import pointwise, tradeoff

__all__ = [
    "actual_expected",
    "bullseye",
    "credibility",
    "fits",
    "pointwise",
    "relativities",
    "tradeoff",
    "tuning",
]
