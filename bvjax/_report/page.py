"""One self-contained HTML file. All text is escaped, and the page can load and run nothing."""

import base64
import io
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bvjax._host import extras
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
img, tr { break-inside: avoid }
pre { background: #f3f6f8; padding: .8rem; white-space: pre-wrap; overflow-wrap: anywhere }
@media print { body { margin: 0; font-size: 11pt } div { overflow: visible } }
</style>
"""


def require_writable(path: Path) -> None:
    """Raise before the work is done, if its page could not be written."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ValueError(f"--report must name a file that ends in .html, not {str(path)!r}.")
    folder = path.resolve().parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"Cannot write --report in {str(path.parent)!r}. Choose another folder.")
    extras.load("matplotlib", "plot")


class Page:
    def __init__(self, title: str) -> None:
        self._parts = [_HEAD, element("title", title), element("h1", title)]

    def add(self, tag: str, text: str) -> None:
        self._parts.append(element(tag, text))

    def table(self, table: Table | None) -> None:
        assert table is not None
        self._parts.append(table.html())

    def picture(self, draw: Callable[..., Any], description: str) -> None:
        """Add what `draw(ax=…)` draws. `description` must be our own words."""
        figure = extras.load("matplotlib.figure", "plot").Figure(canvas.SIZE, layout="constrained")
        settings = {"svg.fonttype": "none", "svg.hashsalt": "bvjax", "text.usetex": False}
        with extras.load("matplotlib", "plot").rc_context(settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text
            draw(ax=figure.subplots())
            figure.savefig(image := io.BytesIO(), format="svg", dpi=150, metadata={"Date": None})
        source = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
        self._parts.append(f'<img alt="{description}" src="{source}">')

    def save(self, path: Path) -> None:
        """Replace any file at `path` whole, or not at all."""
        path = path.resolve()
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            draft.touch()
            if path.exists():
                shutil.copymode(path, draft)
            draft.write_text("\n".join(self._parts) + "\n</html>\n", "utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
