"""A progress bar, which shows on a terminal or in a notebook and nowhere else."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console


@contextlib.contextmanager
def bar(work: str, total: int, wanted: bool = True, in_bytes: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each count of bytes, or of other work, that is done."""
    console = Console(stderr=True)
    with progress.Progress(
        work,
        progress.BarColumn(),
        progress.DownloadColumn() if in_bytes else progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (wanted and (console.is_terminal or console.is_jupyter)),
    ) as shown:
        task = shown.add_task(work, total=total)
        yield lambda done: shown.advance(task, done)
