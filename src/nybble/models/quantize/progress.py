"""Progress bars, which need tqdm."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(
    is_shown: bool, work: str, total: int, unit: str
) -> Iterator[Callable[[int], object]]:
    """Yield a function that takes how many more units are done."""
    if not is_shown:
        yield lambda count: None
        return
    from tqdm.auto import tqdm

    with tqdm(
        total=total,
        desc=work,
        unit=f" {unit}",
        unit_scale=True,
        smoothing=0,
        mininterval=0.2 if sys.stderr.isatty() else 20,  # a log keeps every update
        maxinterval=60,
    ) as bar:
        yield bar.update
