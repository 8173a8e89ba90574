"""The progress bar of a long run."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function to call with each number of `unit` finished.

    The bar appears after a second, and only on a terminal or in a notebook.
    """
    if "ipykernel" not in sys.modules and not (sys.stderr and sys.stderr.isatty()):
        yield lambda finished: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=f" {unit}", delay=1, leave=False, unit_scale=True) as bar:
        yield bar.update
