"""A model as an actuary checks it."""

from typing import TYPE_CHECKING, Any

import numpy as np

from bvjax._core.data import Data
from bvjax._core.model import Model
from bvjax._core.rating import Rating
from bvjax._host.labels import Labels
from bvjax._host.messages import suggestion
from bvjax._plots import canvas
from bvjax._results.experience import Experience

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BARS, _MOST_LINES = 40, 8


def relativities(model: Model, data: Data, term: str, *, ax: "Axes | None" = None) -> "Axes":
    """A table of `model.ratings(data)`, with its 95% intervals, above the weight behind it."""
    canvas.require(model, Model, "model", "learner.fit(data)")
    if term not in (ratings := model.ratings(data)):
        hint = suggestion(term, ratings) if ratings else "It needs a GLM, and Data.from_frame."
        raise ValueError(f"The model has no table {term!r}. {hint}")
    return draw_relativities(ratings[term], ax)


def actual_expected(
    model: Model, data: Data, by: str | Labels = None, *, ax: "Axes | None" = None
) -> "Axes":
    """The mean outcome in `data`, ± 2 standard errors, against the mean prediction.

    `by` is a column of the formula, or a label for each row; by default tenths of the prediction.
    """
    canvas.require(model, Model, "model", "learner.fit(data)")
    return draw_experience(Experience.of(model, data, by), ax)


def draw_experience(found: Experience, ax: Axes | None) -> Axes:
    ax, places = canvas.axes(ax), np.arange(len(found.labels))
    _draw_weights(ax, places, found.weight)
    ax.plot(places, found.expected, "-s", color=canvas.BLUE, markersize=4, label="expected")
    ax.errorbar(places, found.actual, 2 * found.error, fmt="o", color=canvas.RED, label="actual")
    canvas.name_ticks(ax, found.labels)
    ax.set(xlabel=canvas.text(found.name), ylabel="mean outcome")
    canvas.legend(ax, "± 2 standard errors")
    return _with_room_below(ax)


def draw_relativities(rating: Rating, ax: Axes | None) -> Axes:
    ax = canvas.axes(ax)
    if len(rating.columns) == 2 and any(own.dtype.kind in "iuf" for own in _axes(rating)):
        return _draw_surface(rating, ax)
    estimate, low, high, weight = rating.estimate, rating.low, rating.high, rating.weight
    places, name = np.arange(len(estimate)), canvas.text(rating.name)
    band: dict[str, Any] = {
        "color": canvas.BLUE,
        "alpha": 0.2,
        "linewidth": 0,
        "label": "95% interval",
    }
    if rating.is_curve or len(estimate) > _MOST_BARS:
        order = places if rating.is_curve else np.argsort(estimate, kind="stable")
        places = np.array(rating.levels) if rating.is_curve else places
        name = name if rating.is_curve else f"the {len(order):,} levels of {name}, by {rating.unit}"
        estimate, low, high, weight = (own[order] for own in (estimate, low, high, weight))
        ax.plot(places, estimate, color=canvas.BLUE, label=rating.unit)
        ax.fill_between(places, low, high, **band)
    else:
        ax.bar(
            places,
            estimate - rating.complement,
            0.6,
            rating.complement,
            color=canvas.SKY,
            label=rating.unit,
        )
        ax.vlines(places, low, high, color=canvas.BLUE, label="95% interval")
        canvas.name_ticks(ax, rating.labels)
    ax.axhline(rating.complement, color=canvas.GREY, linewidth=0.8)
    # The interval of a few rows must not flatten the rest.
    least, most = (ends(np.append(estimate, rating.complement)) for ends in (np.nanmin, np.nanmax))
    ax.use_sticky_edges = False
    ax.autoscale_view()
    if (span := most - least) > 0:
        ax.set_ylim(max(ax.get_ylim()[0], least - 3 * span), min(ax.get_ylim()[1], most + 3 * span))
    _draw_weights(ax, places, weight)
    ax.set(xlabel=name, ylabel=rating.unit)
    canvas.legend(ax)
    return _with_room_below(ax)


def _axes(rating: Rating) -> list[np.ndarray]:
    return [np.array(own) for own in zip(*rating.levels, strict=True)]  # type: ignore[call-overload]


def _draw_surface(rating: Rating, ax: Axes) -> Axes:
    """A line for each level of the coarser column if they are few, and otherwise a map."""
    (x, across), (y, along) = sorted(
        zip(_axes(rating), map(canvas.text, rating.columns), strict=True),
        key=lambda pair: (pair[0].dtype.kind not in "iuf", -len(set(pair[0]))),
    )
    if len(levels := list(dict.fromkeys(y))) <= _MOST_LINES:
        for level in levels:
            own = np.flatnonzero(y == level)
            own = own[np.argsort(x[own])]
            (line,) = ax.plot(x[own], rating.estimate[own], label=f" {canvas.text(level)}")
            ax.fill_between(
                x[own],
                rating.low[own],
                rating.high[own],
                color=line.get_color(),
                alpha=0.15,
                linewidth=0,
            )
        ax.set(xlabel=across, ylabel=rating.unit)
        canvas.legend(ax, along)
        return ax
    places: Any = [
        own if own.dtype.kind in "iuf" else list(map(canvas.text, own)) for own in _axes(rating)
    ]
    sizes = 6 + 120 * np.sqrt(rating.weight / rating.weight.max())
    dots = ax.scatter(places[0], places[1], sizes, rating.estimate, cmap="viridis", linewidths=0)
    ax.figure.colorbar(dots, ax=ax, label=rating.unit)
    ax.set(xlabel=canvas.text(rating.columns[0]), ylabel=canvas.text(rating.columns[1]))
    return ax


def _draw_weights(ax: Axes, places: np.ndarray, weight: np.ndarray) -> None:
    """Along the bottom sixth, on no scale."""
    style: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "label": "weight"}
    ax.vlines(
        places,
        0,
        weight / weight.max() / 6,
        "#bbbbbb",
        linewidth=min(250 / len(places), 14),
        **style,
    )


def _with_room_below(ax: Axes) -> Axes:
    (low, high), ticks = ax.get_ylim(), ax.get_yticks()
    ax.set_yticks(ticks[(ticks >= low) & (ticks <= high)])
    ax.set_ylim(low - (high - low) / 4, high)
    return ax
