"""Reads a file that another program may replace, and writes one that no reader sees half done."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_DRAFTS = ".jaxsparse-"


class OpenFile:
    """A file that stays open while it is read, so that every read sees it even if its path is given to another."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._stamp = self._current_stamp()

    @property
    def alias(self) -> str:
        """Returns a path to this very file, for the libraries that take only a path."""
        return f"/dev/fd/{self._file.fileno()}"

    def stream(self) -> BinaryIO:
        stream = open(self.alias, "rb")  # noqa: SIM115
        stream.seek(0)  # macOS shares the position with every other stream
        return stream

    def read(self, size: int, offset: int = 0) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def read_into(self, buffer: memoryview, offset: int) -> int:
        return os.preadv(self._file.fileno(), [buffer], offset)

    def is_replaced(self) -> bool:
        return not os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise ValueError(
                f"{self.path} was written to while it was read. Load it once its writer has finished."
            )

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Makes a hidden temporary folder in `parent`, and clears away those that killed processes have left there.

    A process holds a lock in its folder for as long as it lives, so a folder whose lock is free is abandoned.
    """
    for folder in parent.glob(f"{_DRAFTS}*"):
        with contextlib.suppress(OSError), (folder / "lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
    while True:  # until another process does not take the new folder for an abandoned one
        with tempfile.TemporaryDirectory(dir=parent, prefix=_DRAFTS, ignore_cleanup_errors=True) as name:
            try:
                lock = Path(name, "lock").open("ab")  # noqa: SIM115
            except FileNotFoundError:
                continue
            with lock:
                with contextlib.suppress(OSError):  # where there are no locks, nothing is cleared away either
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if Path(name, "lock").exists():
                    yield Path(name)
                    return
