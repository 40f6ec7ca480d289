"""A progress bar, which shows on a terminal or in a notebook and nowhere else."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console


@contextlib.contextmanager
def bar(work: str, nbytes: int, wanted: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each count of bytes that is done."""
    console = Console(stderr=True)
    with progress.Progress(
        work,
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (wanted and (console.is_terminal or console.is_jupyter)),
    ) as shown:
        task = shown.add_task(work, total=nbytes)
        yield lambda done: shown.advance(task, done)
