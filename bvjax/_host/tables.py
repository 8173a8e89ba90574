"""Tables as text and as HTML. What users named stays text in both."""

import dataclasses
import html
import math
import textwrap
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def text(self) -> str:
        cells = [[printable(cell) for cell in row] for row in [self.header, *self.rows]]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join(
                [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:], strict=True)]
            ).rstrip()
            for first, *rest in cells
        ]
        rule = "-" * max(map(len, lines))
        notes = [textwrap.fill(printable(note), max(len(rule), 88)) for note in self.notes]
        return "\n".join([printable(self.title), lines[0], rule, *lines[1:], *notes])

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            return "<tr>" + "".join(element(tag, cell) for cell in cells) + "</tr>"

        body = "".join(row(cells, "td") for cells in self.rows)
        table = f"<thead>{row(self.header, 'th')}</thead><tbody>{body}</tbody>"
        notes = "".join(element("p", note) for note in self.notes)
        # The classes keep notebooks from reading dollar signs as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<table>{element('caption', self.title)}{table}</table>{notes}</div>"
        )


class Tabular:
    """Prints as its `table()`, in a terminal and in a notebook."""

    def table(self) -> Table | None:
        """The table, or `None` where there are no concrete figures to show."""
        raise NotImplementedError

    def __repr__(self) -> str:
        table = self.table()
        return f"<{type(self).__name__}, traced or stacked>" if table is None else table.text()

    def _repr_html_(self) -> str | None:
        table = self.table()
        return None if table is None else table.html()


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def number(value: float) -> str:
    return f"{value:.6g}"


def amount(value: float) -> str:
    """Four digits, or all those before the point. A dash stands for no value."""
    if math.isnan(value):
        return "–"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:#.4g}".rstrip(".")


def with_error(value: float, error: float) -> tuple[str, str]:
    """A value and its standard error, both to the error's second digit."""
    if math.isnan(error) and not math.isnan(value):
        return amount(value), "?"
    if not (math.isfinite(value) and 1e-7 * abs(value) < error < math.inf):
        return number(value), f"{error:.2g}"
    places = 1 - math.floor(math.log10(error))
    if not -4 <= places <= 9:
        digits = max(places + math.floor(math.log10(abs(value) or error)), 1)
        return f"{value:.{digits}e}", f"{error:.1e}"
    return f"{value:.{max(places, 0)}f}", f"{error:.{max(places, 0)}f}"


def plus_minus(value: float, error: float) -> str:
    return "–" if math.isnan(value) else " ± ".join(with_error(value, error))


def element(tag: str, text: str) -> str:
    text = text.replace("\n", " ") if tag == "p" else text
    return f"<{tag}>{html.escape(printable(text))}</{tag}>"
