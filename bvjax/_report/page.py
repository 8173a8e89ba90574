"""One self-contained HTML file. All text is escaped, and the page can load and run nothing."""

import base64
import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bvjax._host import drafts, extras
from bvjax._host.tables import Table, element
from bvjax._plots import canvas

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
  max-width: 56rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.7rem }
h2 { margin-top: 2.5rem; border-bottom: 2px solid #0072B2; break-after: avoid }
h3 { margin: 2rem 0 0; break-after: avoid }
div { overflow-x: auto; margin: 1rem 0 }
div p { font-size: .85rem; color: #444 }
table { border-collapse: collapse; font-size: .87rem; font-variant-numeric: tabular-nums }
caption { text-align: left; font-weight: 600; padding-bottom: .3rem }
th, td { padding: .15rem .6rem; text-align: right; white-space: nowrap }
th { border-bottom: 1px solid }
th:first-child, td:first-child { text-align: left; white-space: normal; min-width: 5rem }
tbody tr:nth-child(even) { background: #f3f6f8 }
img { display: block; max-width: 100%; margin: 1rem 0 }
img, tr, section { break-inside: avoid }
pre { background: #f3f6f8; padding: .8rem; white-space: pre-wrap; overflow-wrap: anywhere }
@media print {
  body { margin: 0; font-size: 10.5pt }
  div { overflow: visible; break-inside: avoid }
  table { font-size: 8.5pt }
  th, td { padding: .1rem .4rem; white-space: normal }
}
</style>
"""


def require_page(path: Path, name: str) -> None:
    drafts.require_writable(path, name, ".html", ".htm")
    extras.load("matplotlib", "plot")


class Page:
    def __init__(self, title: str) -> None:
        self._parts = [_HEAD, element("title", title), element("h1", title)]

    def add(self, tag: str, text: str) -> None:
        self._parts.append(element(tag, text))

    def table(self, table: Table | None) -> None:
        assert table is not None
        self._parts.append(table.html())

    def picture(self, draw: Callable[..., Any], description: str, *, is_low: bool = False) -> None:
        """Add what `draw(ax=…)` draws. `description` must be our own words."""
        size = canvas.SIZE[0], 2.9 if is_low else 3.6
        figure = extras.load("matplotlib.figure", "plot").Figure(size, layout="constrained")
        settings = {"svg.fonttype": "none", "svg.hashsalt": "bvjax", "text.usetex": False}
        with extras.load("matplotlib", "plot").rc_context(settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text
            draw(ax=figure.subplots())
            figure.savefig(image := io.BytesIO(), format="svg", dpi=150, metadata={"Date": None})
        source = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
        self._parts.append(f'<img alt="{description}" src="{source}">')

    @contextlib.contextmanager
    def kept_together(self) -> Iterator[None]:
        """What is added inside stays on one sheet of paper."""
        self._parts.append("<section>")
        yield
        self._parts.append("</section>")

    def save(self, path: Path) -> None:
        """Replace any file at `path` whole, or not at all."""
        with drafts.replacing(path) as file:
            file.write(("\n".join(self._parts) + "\n</html>\n").encode())
