"""The replicates themselves."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jax import Array

from bvjax._base.arrays import Numbers
from bvjax._core.data import Data
from bvjax._core.model import Model
from bvjax._learners.learner import Learner, as_learner
from bvjax._plots import canvas
from bvjax._sources.source import Sampler, Source, as_source
from bvjax._verbs.checks import loss_of
from bvjax._verbs.replicate import replicate
from bvjax._verbs.streams import Streams

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 400


class _Sample(NamedTuple):
    predictions: np.ndarray  # of the replicates that did not fail
    centroid: np.ndarray
    note: str | None


def fits(
    learner: Learner,
    source: Source,
    *,
    key: Array,
    replicates: int = 200,
    curves: int = 30,
    x: Numbers = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Some fits to one variable, the range of nine in ten, their centroid and any truth.

    They are drawn through the source's scored points, so a fine grid as `test` makes them smooth.
    Where the variable is spread over several columns, as by a spline, `x` gives it at each point.
    """
    sampler = _sampler(source, key)
    name = (
        next(iter(getattr(sampler.test.x, "names", ())), "x")
        if x is None
        else getattr(x, "name", None) or "x"
    )
    x = np.asarray(sampler.test.x if x is None else x, float)
    if x.size != len(sampler.test):
        raise ValueError(
            f"`fits` draws one variable, but there are {x.size:,} values for {len(sampler.test):,} "
            "scored points. Pass that variable as `x`."
        )
    x = x.ravel()
    live = np.flatnonzero(sampler.test.weight)
    rows = live[np.unique(x[live], return_index=True)[1]]
    rows = rows[np.unique(np.linspace(0, len(rows) - 1, _MOST_POINTS).astype(int))]
    points, x = sampler.test.take(rows), x[rows]
    sample, ax = _sample(learner, source, points, key, replicates), canvas.axes(ax)
    low, high = np.quantile(sample.predictions, [0.05, 0.95], axis=0)
    ax.fill_between(x, low, high, color=canvas.SKY, alpha=0.25, linewidth=0, label="90% of fits")
    thin = ax.plot(x, sample.predictions[:curves].T, color=canvas.BLUE, linewidth=0.5, alpha=0.4)
    for line in thin[:1]:
        line.set_label("single fits")
    ax.plot(x, sample.centroid, color=canvas.RED, linewidth=2, label="centroid")
    shown = [low, high]
    if sampler.knows_truth:
        ax.plot(x, points.y, "--", color=canvas.BLACK, linewidth=1.5, label="truth")
        shown.append(np.asarray(points.y))
    if margin := 0.15 * np.ptp(shown):  # one wild fit must not flatten the rest
        ax.set_ylim(np.min(shown) - margin, np.max(shown) + margin)
    ax.set(xlabel=canvas.text(name), ylabel="prediction")
    canvas.legend(ax, sample.note)
    return ax


def bullseye(
    learner: Learner,
    source: Source,
    *,
    key: Array,
    replicates: int = 200,
    points: tuple[int, int] | None = None,
    radius: float | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each fit as a dart, placed by its errors at two scored points of a simulation.

    Args:
        points: their positions among the scored points. By default the two quartiles.
        radius: of the target, so that several can share a scale.
    """
    sampler = _sampler(source, key)
    if not sampler.knows_truth:
        raise ValueError("A bullseye needs a known truth at its centre. Use a Simulation.")
    live = np.flatnonzero(sampler.test.weight)
    rows = live[[len(live) // 4, 3 * len(live) // 4]] if points is None else np.array(points)
    if rows.shape != (2,) or not np.isin(rows, live).all():
        raise ValueError(f"`points` must be two positions among the {len(live):,} scored points.")
    truth = np.asarray((chosen := sampler.test.take(rows)).y)
    sample, ax = _sample(learner, source, chosen, key, replicates), canvas.axes(ax)
    errors = sample.predictions - truth
    radius = radius or 1.2 * np.quantile(np.hypot(*errors.T), 0.97) or 1.0
    turn = np.linspace(0, 2 * np.pi, 120)
    for ring in radius * np.arange(1, 5) / 4:
        ax.fill(ring * np.cos(turn), ring * np.sin(turn), color=canvas.GREY, alpha=0.1, linewidth=0)
    ax.plot(*errors.T, ".", color=canvas.BLUE, alpha=0.6, markersize=4, label="single fits")
    ax.plot(0, 0, "+", color=canvas.BLACK, markersize=14, markeredgewidth=1.5, label="truth")
    centre = sample.centroid - truth
    ax.plot([0, centre[0]], [0, centre[1]], color=canvas.RED, linewidth=1, label="bias")
    ax.plot(*centre, "D", color=canvas.RED, markeredgecolor="white", label="centroid")
    limits, names = (-radius, radius), [f"error at point {row}" for row in rows]
    ax.set(xlim=limits, ylim=limits, aspect="equal", xlabel=names[0], ylabel=names[1])
    canvas.legend(ax, sample.note)
    return ax


def _sampler(source: Source, key: Array) -> Sampler:
    return as_source(source, "source").sampler(Streams.of(key).test_key)


def _sample(learner: Learner, source: Source, points: Data, key: Array, count: int) -> _Sample:
    loss = loss_of([(as_learner(learner, "learner"), source)], None)
    keep = jax.tree_util.Partial(_predictions_at, points)
    every = np.asarray(replicate(learner, source, keep, key=key, replicates=count))
    if not len(usable := every[loss.means.holds(every).all(axis=1)]):
        raise ValueError("Every replicate failed. bv.decompose gives the cause and the remedy.")
    note = (
        f"{len(every) - len(usable):,} failed fits left out" if len(usable) < len(every) else None
    )
    return _Sample(usable, np.asarray(loss.centroid(usable)), note)


def _predictions_at(points: Data, model: Model, data: Data) -> Array:
    return model.predict(points.x, points.offset)
