"""What the plots share: axes, colours and text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bvjax._host import extras
from bvjax._host.tables import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9"
PURPLE, GREY, BLACK = "#CC79A7", "#777777", "#000000"
SIZE = 7.5, 4.2  # inches
_MOST_TICKS, _LONGEST_TICK = 40, 24


def axes(ax: Axes | None) -> Axes:
    if ax is None:
        ax = extras.load("matplotlib.pyplot", "plot").subplots(figsize=SIZE, layout="constrained")[
            1
        ]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def text(value: object) -> str:
    """A user's words, which matplotlib must not read as mathematics."""
    return printable(str(value)).replace("$", r"\$")


def name_ticks(ax: Axes, labels: Sequence[object]) -> None:
    """Label the positions 0, 1, 2, …, or as many of them as can be read."""
    places = range(0, len(labels), -(-len(labels) // _MOST_TICKS))
    names = [str(labels[place]) for place in places]
    names = [own if len(own) <= _LONGEST_TICK else own[: _LONGEST_TICK - 1] + "…" for own in names]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    is_crowded = len(names) * max(map(len, names)) > 50
    ax.set_xticks(places, list(map(text, names)), **(slant if is_crowded else {}))


def whole_ticks(ax: Axes) -> None:
    ax.locator_params("x", integer=True)


def legend(ax: Axes, title: str | None = None) -> None:
    """Beside the plot, where it hides nothing."""
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "alignment": "left"}
    ax.legend(title=title, frameon=False, fontsize="small", title_fontsize="small", **place)


def require(value: object, kind: type, name: str, origin: str) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"`{name}` must be what {origin} gives, not {type(value).__name__}.")
