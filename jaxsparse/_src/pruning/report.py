"""A table of a model's layers."""

import dataclasses
import html
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.format import format_name
from jaxsparse._src.core.text import plain, table
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.pruning import formats
from jaxsparse._src.pruning.models import opened
from jaxsparse._src.pruning.weights import Axes, Weight, check_concrete, in_natural_order, with_axes
from jaxsparse._src.quant.scheme import scheme_of

_HEADER = ("layer", "shape", "format", "density", "bytes before", "bytes after", "why dense")
_TEXT = (0, 1, 2, 6)  # columns


@dataclasses.dataclass(frozen=True)
class Row:
    path: str
    shape: tuple[int, ...]
    format: str
    density: float  # the share that is stored, or of a dense weight the share that is not zero
    dense_bytes: int
    nbytes: int
    reason: str  # why it is dense


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Shows as a table, in a terminal and in a notebook."""

    rows: tuple[Row, ...]
    dense_bytes: int  # of the whole model, biases and norms included
    nbytes: int

    def _cells(self) -> list[tuple[str, ...]]:
        sparse = sum(row.format != "dense" for row in self.rows)
        share = f"{self.nbytes / self.dense_bytes:.0%} of the bytes" if self.dense_bytes else ""
        return [
            *(
                (
                    row.path,
                    " x ".join(map(str, row.shape)),
                    row.format,
                    f"{100 * row.density:.3g}%",
                    f"{row.dense_bytes:,}",
                    f"{row.nbytes:,}",
                    row.reason,
                )
                for row in self.rows
            ),
            ("whole model", share, f"{sparse} sparse", "", f"{self.dense_bytes:,}", f"{self.nbytes:,}", ""),
        ]

    def __repr__(self) -> str:
        return table(_HEADER, self._cells(), _TEXT)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return "".join(
                f'<{tag} style="text-align: {"left" if i in _TEXT else "right"}">{html.escape(plain(cell))}</{tag}>'
                for i, cell in enumerate(cells)
            )

        body = "".join(f"<tr>{line('td', cells)}</tr>" for cells in self._cells())
        head = f"<thead><tr>{line('th', _HEADER)}</tr></thead>"
        return f'<table class="tex2jax_ignore">{head}<tbody>{body}</tbody></table>'


def report(model: Any, *, axes: Axes | None = None) -> Report:
    """Lists each weight's format, density and bytes, or why it is dense. Print the result for a table.

    Args:
        model: As in `reformat_model`, before or after it.
        axes: Counts the axes of larger weights, as in `prune_model`.

    Returns:
        An object with the whole model's `dense_bytes` and `nbytes`, and `rows`. Each row has those two, and
        `path`, `shape`, `format`, `density` and `reason`. A shared weight has one row.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> print(jaxsparse.report({"w1": jaxsparse.prune(jnp.ones((64, 8))), "w2": jnp.ones((8, 2))}))
        layer        shape             format    density  bytes before  bytes after  why dense
        w1           64 x 8            2:4           50%         2,048        1,088
        w2           8 x 2             dense        100%            64           64  not pruned
        whole model  55% of the bytes  1 sparse                  2,112        1,152
    """
    whole = opened(model, "report")
    rows = tuple(_row(weight, axes) for weight in sorted(whole.weights, key=in_natural_order))
    listed = {id(leaf) for weight in whole.weights for leaf in jax.tree.leaves(weight.value)}
    rest = sum(
        {id(leaf): getattr(leaf, "nbytes", 0) for leaf in whole.leaves() if id(leaf) not in listed}.values()
    )
    return Report(rows, rest + sum(row.dense_bytes for row in rows), rest + sum(row.nbytes for row in rows))


def _row(weight: Weight, axes: Axes | None) -> Row:
    check_concrete(weight, "report")
    value = weight.value
    if is_matrix(value):
        name = format_name(value.pattern) + (f", {scheme.code_dtype}" if (scheme := scheme_of(value)) else "")
        density, reason = value.density, ""
    else:
        name, (density, reason) = "dense", _why_dense(weight, axes)
    size = math.prod(value.shape) * value.dtype.itemsize
    return Row(weight.path, tuple(value.shape), name, density, size, value.nbytes, reason)


def _why_dense(weight: Weight, axes: Axes | None) -> tuple[float, str]:
    if weight.linear and weight.takes_axes and axes:
        weight = with_axes(weight, axes, "report")
    if weight.linear and weight.axes and not weight.obstacle:
        verdict = formats.judge(weight)
        if verdict.chosen is None:
            return verdict.density, verdict.reason
        return verdict.density, f"not reformatted, though {verdict.chosen.label} would pay"
    density = float(jnp.mean(weight.value != 0)) if weight.value.size else 1.0
    if weight.linear and not weight.axes and not axes:
        return density, "its axes are not known: pass axes="
    return density, (weight.linear and weight.obstacle) or "not a linear kernel"
