"""Text for a terminal."""

from collections.abc import Container, Sequence
from typing import Any


def plain(text: Any) -> str:
    """Escapes the characters that would steer a terminal, since names come from files."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def table(header: Sequence[str], rows: Sequence[Sequence[Any]], left: Container[int]) -> str:
    """Formats a table. The `left` columns are text, and the rest are numbers."""
    lines = [[plain(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    cells = (
        (f"{cell:{'<' if i in left else '>'}{widths[i]}}" for i, cell in enumerate(line)) for line in lines
    )
    return "\n".join("  ".join(line).rstrip() for line in cells)
