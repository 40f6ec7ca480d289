"""What the commands print."""

from collections.abc import Sequence
from typing import Any


def plain(text: Any) -> str:
    """With escapes for the characters that would steer a terminal, since names come from files."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]], left: int) -> None:
    """The first `left` columns are text, and the rest numbers."""
    lines = [[plain(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (f"{cell:{'<' if i < left else '>'}{widths[i]}}" for i, cell in enumerate(line))
        print("  ".join(cells).rstrip())
