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

    is_long = total >= 1000  # scaled, a short count would read 4.00/15.0
    with tqdm(total=total, unit=f" {unit}", delay=1, leave=False, unit_scale=is_long) as bar:
        yield bar.update
