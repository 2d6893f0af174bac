"""Progress bars on standard error, shown only if that is a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def progress_bar(wanted: bool, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Yields a function to be told how much is done. After a retry, that may go down."""
    if not wanted:  # Even a disabled bar starts a thread.
        yield lambda _: None
        return
    with tqdm(total=total, unit=unit, unit_scale=unit == "B", disable=None) as bar:
        yield lambda done: bar.update(done - bar.n)
