"""Text for a terminal."""

from collections.abc import Container, Sequence
from typing import Any


def plain(text: Any) -> str:
    """With escapes for the characters that would steer a terminal, since names come from files."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def format_name(pattern: Any) -> str:
    if pattern.format == "block":
        return "block {}x{}".format(*pattern.arguments()["block_shape"])
    return "2:4" if pattern.format == "semi" else "csc" if pattern.transposed else "csr"


def table(header: Sequence[str], rows: Sequence[Sequence[Any]], left: Container[int]) -> str:
    """The `left` columns are text, and the rest numbers."""
    lines = [[plain(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    cells = (
        (f"{cell:{'<' if i in left else '>'}{widths[i]}}" for i, cell in enumerate(line)) for line in lines
    )
    return "\n".join("  ".join(line).rstrip() for line in cells)
