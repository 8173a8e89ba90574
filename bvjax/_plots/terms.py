"""The terms of a decomposition, against a setting or a predictor."""

import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from bvjax._base.arrays import Numbers
from bvjax._host.labels import bands, holds_numbers
from bvjax._plots import canvas
from bvjax._results import describe
from bvjax._results.decomposition import Decomposition
from bvjax._results.sweep import Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Each term's colour, marker and line, so that colour is never the only cue.
_STYLES = {
    "total": (canvas.BLACK, "o", "-"),
    "explainable": (canvas.GREEN, "D", "-"),
    "bias2": (canvas.BLUE, "s", "-"),
    "bias2_plus_noise": (canvas.BLUE, "s", "--"),
    "variance": (canvas.RED, "^", "-"),
    "variance_data": (canvas.ORANGE, "v", "-."),
    "variance_seed": (canvas.PURPLE, "<", "-."),
    "variance_design": (canvas.ORANGE, "P", ":"),
    "variance_outcome": (canvas.PURPLE, "X", ":"),
    "disagreement": (canvas.ORANGE, "v", "-."),
    "noise": (canvas.GREY, "", "--"),
    "train_error": (canvas.SKY, "x", ":"),
}
_WIDELY = 30  # a ratio beyond which an axis is logarithmic
_MOST_MARKERS, _MOST_POINTS, _BANDS = 30, 250, 20


def tradeoff(
    sweep: Sweep,
    *,
    terms: Sequence[str] | None = None,
    relative: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """The `terms` of a sweep or a comparison at each setting, with the best one marked.

    With `relative`, each is less its value at the best. That shows a trade-off which noise dwarfs,
    and the total's band is then the paired one.
    """
    canvas.require(sweep, Sweep, "sweep", "bv.sweep or bv.compare")
    ax, names = canvas.axes(ax), list(sweep.settings[0])
    values = [setting[names[0]] for setting in sweep.settings] if len(names) == 1 else []
    is_numeric = bool(values) and all(map(_is_number, values))
    places = np.array(values, float) if is_numeric else np.arange(len(sweep))
    figures = _figures(list(sweep), terms)
    _draw(ax, _less_best(figures, sweep) if relative else figures, places, is_joined=is_numeric)
    ax.set_ylabel(describe.loss_name(sweep.scoring.loss) + ",\nless that at the best" * relative)
    if not relative:
        _choose_scale(ax, figures)
    if not is_numeric:
        canvas.name_ticks(ax, sweep.labels())
    elif (positive := places[places > 0]).size and places.max() > 5 * np.median(positive):
        linear: dict[str, Any] = (
            {"linthresh": positive.min(), "linscale": 0.5} if places.min() <= 0 else {}
        )
        ax.set_xscale("symlog" if linear else "log", **linear)
        if linear:
            ax.set_xlim(2 * places.min() - positive.min() / 5, 1.5 * places.max())
    elif np.all(places == places.round()):
        canvas.whole_ticks(ax)
    if sweep.best is not None:
        label = f"best: {canvas.text(sweep.labels()[sweep.best])}"
        ax.axvline(places[sweep.best], color=canvas.GREEN, lw=6, alpha=0.25, zorder=0, label=label)
    flags = {
        "replicates failed": (sweep.failed, "X"),
        "heavy tails": (sweep.heavy_tailed, "v"),
    }
    for label, (applies, marker) in flags.items():
        if (at := places[np.asarray(applies) > 0]).size:
            style: dict[str, Any] = {
                "color": canvas.ORANGE,
                "clip_on": False,
                "transform": ax.get_xaxis_transform(),
            }
            ax.plot(at, np.ones(len(at)), marker, label=label, **style)
    ax.set_xlabel("learner" if names == ["name"] else canvas.text(", ".join(names)))
    canvas.legend(ax, "± 2 standard errors")
    return ax


def pointwise(
    result: Decomposition,
    x: Numbers = None,
    *,
    terms: Sequence[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The `terms` against `x`, a number or a label for each scored point; by default its position.

    Points that share a value are averaged, and so are bands of a number with many values.
    """
    canvas.require(result, Decomposition, "result", "bv.decompose, or sweep[i],")
    weight, name = np.asarray(result.scoring.weight), getattr(x, "name", None)
    values = np.arange(len(weight)) if x is None else np.asarray(x)
    values = values[:, 0] if values.shape == (len(weight), 1) else values
    if values.shape != weight.shape:
        raise ValueError(
            f"`x` has shape {values.shape}, but {len(weight):,} rows were scored. Pass a value for "
            "each. After a split, data.split_rows(key)[1] gives their positions."
        )
    is_numeric = holds_numbers(x, values)
    most = _BANDS if result.scoring.is_sample else _MOST_POINTS
    if is_numeric and len(np.unique(values)) > most:
        band = bands(values, _BANDS)
        values = (np.bincount(band, values) / np.bincount(band))[band]
    segments = result.by(values if is_numeric or np.ndim(x) > 1 else x)
    ax = _draw_segments(segments, terms, ax, is_numeric=is_numeric)
    ax.set_xlabel("scored point" if x is None else canvas.text(name or "x"))
    return ax


def _draw_segments(
    segments: Mapping[Any, Decomposition],
    terms: Sequence[str] | None,
    ax: Axes | None,
    *,
    is_numeric: bool,
) -> Axes:
    places = np.array(list(segments)) if is_numeric else np.arange(len(segments))
    results, ax = list(segments.values()), canvas.axes(ax)
    _draw(ax, figures := _figures(results, terms), places, is_joined=is_numeric)
    _choose_scale(ax, figures)
    ax.set_ylabel(describe.loss_name(results[0].scoring.loss))
    if not is_numeric:
        canvas.name_ticks(ax, list(segments))
    canvas.legend(ax, "± 2 standard errors")
    return ax


def _figures(results: list[Decomposition], terms: Sequence[str] | None) -> dict[str, np.ndarray]:
    """For each term, its values and their errors, without any replicates that failed."""
    results = [own._without_failures() for own in results]
    return {
        name: np.array([(getattr(own, name), getattr(own.se, name)) for own in results], float).T
        for name in _chosen(results[0], terms)
    }


def _less_best(figures: dict[str, np.ndarray], sweep: Sweep) -> dict[str, np.ndarray]:
    if sweep.best is None:
        raise ValueError("Every setting has failed replicates, so none is the best.")
    paired, best = np.asarray(sweep.se_vs_best), np.asarray(sweep.best_within)
    return {
        name: np.array(
            [value - np.append(value, np.nan)[best], paired * (name in ("total", "explainable"))]
        )
        for name, (value, _) in figures.items()
    }


def _draw(ax: Axes, figures: dict[str, np.ndarray], places: np.ndarray, *, is_joined: bool) -> None:
    places = places[order := np.argsort(places, kind="stable")]
    for number, (name, own) in enumerate(figures.items()):
        (value, error), (colour, marker, line) = own[:, order], _STYLES[name]
        style: dict[str, Any] = {"color": colour, "label": describe.TERMS[name], "markersize": 4}
        if is_joined:
            marker = marker if len(places) <= _MOST_MARKERS else ""
            ax.plot(places, value, marker=marker, linestyle=line, **style)
            band = value - 2 * error, value + 2 * error
            ax.fill_between(places, *band, color=colour, alpha=0.18, linewidth=0)
        else:
            beside = places + 0.08 * (number - (len(figures) - 1) / 2)
            ax.errorbar(beside, value, 2 * error, fmt=marker or "_", linewidth=1, **style)
    ax.grid(axis="y", alpha=0.25)


def _choose_scale(ax: Axes, figures: dict[str, np.ndarray]) -> None:
    """Logarithmic where the terms differ widely. One that may be 0 then runs off the bottom."""
    parts = [value[(value > 0) & ~(value < 2 * error)] for value, error in figures.values()]
    sure = np.concatenate(parts)
    if sure.size and np.inf > sure.max() > _WIDELY * sure.min():
        least = max(sure.min(), 1e-3 * min(part.max() for part in parts if part.size))
        ax.set(yscale="log", ylim=(least / 2, 2 * sure.max()))


def _chosen(result: Decomposition, terms: Sequence[str] | None) -> list[str]:
    if terms is None:
        return [name for name in _STYLES if name in describe.main_terms(result)]
    terms, known = [terms] if isinstance(terms, str) else list(terms), describe.known_terms(result)
    if not terms or set(terms) - set(known):
        raise ValueError(f"`terms` must be among those that this result has: {', '.join(known)}.")
    return terms


def _is_number(value: object) -> bool:
    is_array = isinstance(value, jax.Array | np.ndarray) and value.ndim == 0
    return (is_array or isinstance(value, numbers.Real)) and not isinstance(value, bool)
