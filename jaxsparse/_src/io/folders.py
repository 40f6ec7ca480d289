"""Writes a folder so that it is either all old or all new."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxsparse._src.io.open_files import draft_folder


@contextlib.contextmanager
def replacing(path: Path, may_go: Callable[[Path], bool]) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `path` if the block ends well.

    It refuses a `path` that holds any file of which `may_go`, given its relative name, does not approve.
    """
    target = path.resolve()
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{path} is a file, and would be replaced by a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written, because the folder {path.parent} does not exist")
    for name in (
        file.relative_to(target) for file in target.rglob("*") if file.is_symlink() or not file.is_dir()
    ):
        if not may_go(name):
            raise FileExistsError(f"{path} holds {str(name)!r}, which would be lost. Name a new folder.")
    with draft_folder(target.parent) as folder:
        (draft := folder / "draft").mkdir()
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
        if not target.exists():
            draft.rename(target)
            return
        # A process that is killed between these renames leaves the old folder whole, beside its place.
        draft.chmod(target.stat().st_mode)
        aside = target.rename(tempfile.mkdtemp(prefix=f"{target.name}.old-", dir=target.parent))
        try:
            draft.rename(target)
        except BaseException:
            aside.rename(target)
            raise
        aside.rename(folder / "old")
