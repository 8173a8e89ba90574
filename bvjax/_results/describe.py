"""Results in words and tables."""

from typing import TYPE_CHECKING

import numpy as np

from bvjax._families.classes import ZeroOne
from bvjax._families.families import Gaussian
from bvjax._families.family import Family
from bvjax._host.tables import Table, plus_minus, with_error
from bvjax._results import failures
from bvjax._results.terms import Validation

if TYPE_CHECKING:
    from bvjax._results.decomposition import Result
    from bvjax._results.sweep import Sweep

# Each term's field and label, in the order of a table.
TERMS = {
    "noise": "noise",
    "bias2": "bias²",
    "bias2_plus_noise": "bias² + noise",
    "variance": "variance",
    "variance_data": "variance from data",
    "variance_seed": "variance from seed",
    "variance_design": "variance from design",
    "variance_outcome": "variance from outcomes",
    "disagreement": "disagreement",
    "explainable": "bias² + variance",
    "total": "total",
    "train_error": "training error",
}


def known_terms(result: Result) -> list[str]:
    return [name for name in TERMS if getattr(result, name) is not None]


def main_terms(result: Result) -> list[str]:
    """Those that are known, without the sums that `total` makes needless."""
    return [name for name in _shown_terms(result) if name != "explainable" or result.total is None]


def loss_name(loss: Family) -> str:
    if isinstance(loss, ZeroOne):
        return "0-1 loss"
    return "Squared error" if loss == Gaussian() else f"{loss} deviance".replace("()", "")


def decomposition(result: Result) -> Table:
    rows = [
        [TERMS[name], *with_error(float(getattr(result, name)), float(getattr(result.se, name)))]
        for name in _shown_terms(result)
    ]
    return Table(_title(result), ["", "value", "std error"], rows, failures.notes(result))


def sweep(result: Sweep, shown: Result) -> Table:
    """`shown` is the `result` without any replicates that failed."""
    terms, best = main_terms(shown), np.asarray(result.best_within)
    pairs = [np.array([getattr(shown, name), getattr(shown.se, name)]).T for name in terms]
    excess = np.array([result.vs_best, result.se_vs_best]).T
    failed, heavy = np.asarray(shown.failed), np.asarray(shown.heavy_tailed)
    has_rival = np.bincount(result._grid.sources)[result._grid.sources] >= min(len(result), 2)

    def versus(i: int) -> str:
        if not has_rival[i]:
            return "–"
        return "best" if best[i] == i else plus_minus(*excess[i].tolist())

    def remarks(i: int) -> str:
        flags = {f"{failed[i]:,} failed": failed[i], "heavy tails": heavy[i]}
        return ", ".join(flag for flag, applies in flags.items() if applies)

    rows = [
        [
            label,
            *(plus_minus(*pair[i].tolist()) for pair in pairs),
            versus(i),
            remarks(i),
        ]
        for i, label in enumerate(result.labels())
    ]
    header = [", ".join(result.settings[0]), *(TERMS[name] for name in terms), "vs best", ""]
    return Table(_title(shown), header, rows, failures.notes(shown))


def _shown_terms(result: Result) -> list[str]:
    known = known_terms(result)
    return [name for name in known if name != "bias2_plus_noise" or "noise" not in known]


def _title(result: Result) -> str:
    scoring, replicates = result.scoring, int(np.asarray(result.replicates).max())
    points = int(np.count_nonzero(np.atleast_2d(scoring.weight), axis=1).max())
    noun = "folds" if isinstance(result._statistics, Validation) else "replicates"
    method = f"{replicates:,} {noun}" if replicates else "exact"
    return f"{loss_name(scoring.loss)} at {points:,} point{'s' * (points != 1)}, {method}"
