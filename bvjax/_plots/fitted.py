"""What one fit, or one search, found."""

from typing import TYPE_CHECKING, Any

import numpy as np

from bvjax._core.data import Data
from bvjax._core.model import Model
from bvjax._core.rating import Rating
from bvjax._host.messages import suggestion
from bvjax._plots import canvas
from bvjax._results.tuning import Tuning

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LEVELS_NAMED = 40


def credibility(
    model: Model, data: Data, factor: str | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Each level's own experience in `data`, and the estimate that credibility makes of it.

    `model` is a fit to `data` of `Credibility`, or of a `GLM` with `cred` terms. `factor` names
    one of those; by default the first.
    """
    canvas.require(model, Model, "model", "learner.fit(data)")
    if not (
        ratings := {name: own for name, own in model.ratings(data).items() if own.z is not None}
    ):
        raise ValueError("`model` has no credibility. Fit bv.Credibility, or a cred() term.")
    if (factor := factor or next(iter(ratings))) not in ratings:
        raise ValueError(f"There is no cred() factor {factor!r}. {suggestion(factor, ratings)}")
    return _draw_rating(ratings[factor], ax)


def _draw_rating(rating: Rating, ax: Axes | None) -> Axes:
    assert rating.z is not None and rating.own is not None
    ax, order = canvas.axes(ax), np.argsort(rating.z, kind="stable")
    z, own, estimate = rating.z[order], rating.own[order], rating.estimate[order]
    is_named = len(z) <= _MOST_LEVELS_NAMED
    places = np.arange(len(z)) if is_named else z
    dots: dict[str, Any] = {"markersize": 5 if is_named else 2, "rasterized": not is_named}
    ax.axhline(rating.complement, color=canvas.GREY, linestyle="--", label="the complement")
    ax.plot(places, own, "o", color=canvas.RED, fillstyle="none", label="own experience", **dots)
    ax.plot(places, estimate, "o", color=canvas.BLUE, label="with credibility", **dots)
    bars: dict[str, Any] = {
        "color": canvas.BLUE,
        "alpha": 0.5 if is_named else 0.05,
        "rasterized": not is_named,
    }
    ax.vlines(places, rating.low[order], rating.high[order], label="95% interval", zorder=1, **bars)
    name = canvas.text(rating.name)
    if is_named:
        canvas.name_ticks(ax, [f"{rating.labels[i]} ({rating.z[i]:.2f})" for i in order])
    ax.set(
        xlabel=f"{name} (Z)" if is_named else f"credibility Z of each {name}", ylabel=rating.unit
    )
    canvas.legend(ax)
    return ax


def tuning(result: Tuning, *, ax: "Axes | None" = None) -> "Axes":
    """The risk after each step of `tune`, on the search's own replicates."""
    canvas.require(result, Tuning, "result", "bv.tune")
    ax, history = canvas.axes(ax), np.asarray(result.history, float)
    ax.plot(history, "o-", color=canvas.BLUE, markersize=4, label="risk")
    best = history.argmin()
    ax.plot(
        best,
        history[best],
        "*",
        color=canvas.RED,
        markersize=14,
        label=f"best: {history[best]:.6g}",
    )
    if history.max() > 30 * history.min() > 0:
        ax.set_yscale("log")
    else:
        ax.ticklabel_format(axis="y", useOffset=False)
    ax.set(xlabel="step, from the best of a grid", ylabel="risk")
    ax.set_xlim(-0.5, max(len(history) - 0.5, 1.5))
    canvas.whole_ticks(ax)
    canvas.legend(ax, "converged" if result.converged else "did not converge")
    return ax
