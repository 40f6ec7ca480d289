"""A table of a model's layers."""

import dataclasses
import html
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.format import format_name, format_of
from jaxsparse._src.core.text import plain, table
from jaxsparse._src.ops.panels import with_panels_joined
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.pruning import formats
from jaxsparse._src.pruning.tracing import Apply, examined
from jaxsparse._src.pruning.weights import Axes, Weight, check_concrete, in_natural_order, with_axes
from jaxsparse._src.quant.product import has_kernel
from jaxsparse._src.quant.scheme import scheme_of
from jaxsparse._src.transform.finder import Findings, Uses

_HEADER = (
    "layer",
    "shape",
    "format",
    "density",
    "bytes before",
    "bytes after",
    "FLOPs",
    "dense wins from",
    "why dense",
)


@dataclasses.dataclass(frozen=True)
class Row:
    path: str
    shape: tuple[int, ...]
    format: str
    density: float  # the share that is stored, or of a dense weight the share that is not zero
    dense_bytes: int
    nbytes: int
    reason: str  # why it is dense
    flops: int | None = None  # of its products with the first batch, counted as if they were dense
    dense_from: int | None = None  # the tokens from which a dense product is faster, on an H100 in 16 bits


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Shows as a table, in a terminal and in a notebook."""

    rows: tuple[Row, ...]
    dense_bytes: int  # of the whole model, biases and norms included
    nbytes: int
    flops: int | None = None  # of all products with the first batch, those between activations included
    sparse_flops: int | None = None

    @property
    def _header(self) -> tuple[str, ...]:
        return self._shown(_HEADER)

    @property
    def _text(self) -> tuple[int, ...]:
        """The columns that hold no numbers."""
        return 0, 1, 2, len(self._header) - 1

    def _shown(self, cells: tuple[str, ...]) -> tuple[str, ...]:
        """Leaves out the columns that would be empty."""
        optional = bool(self.flops), any(row.dense_from for row in self.rows)
        return *cells[:-3], *itertools.compress(cells[-3:], optional), cells[-1]

    def _share(self, flops: int | None) -> str:
        return f"{(flops or 0) / (self.flops or 1):.1%}"

    def _cells(self) -> list[tuple[str, ...]]:
        sparse = sum(row.format != "dense" for row in self.rows)
        share = f"{self.nbytes / self.dense_bytes:.0%} of the bytes" if self.dense_bytes else ""
        whole = ("whole model", share, f"{sparse} sparse", "", f"{self.dense_bytes:,}", f"{self.nbytes:,}")
        lines = [
            *(
                (
                    row.path,
                    " x ".join(map(str, row.shape)),
                    row.format,
                    f"{100 * row.density:.3g}%",
                    f"{row.dense_bytes:,}",
                    f"{row.nbytes:,}",
                    self._share(row.flops),
                    f"{row.dense_from} token{'s' * (row.dense_from > 1)}" if row.dense_from else "",
                    row.reason,
                )
                for row in self.rows
            ),
            (*whole, f"{self._share(self.sparse_flops)} sparse", "", ""),
        ]
        return list(map(self._shown, lines))

    def __repr__(self) -> str:
        return table(self._header, self._cells(), self._text)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            sides = ("left" if i in self._text else "right" for i in range(len(cells)))
            return "".join(
                f'<{tag} style="text-align: {side}">{html.escape(plain(cell))}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )

        body = "".join(f"<tr>{line('td', cells)}</tr>" for cells in self._cells())
        head = f"<thead><tr>{line('th', self._header)}</tr></thead>"
        return f'<table class="tex2jax_ignore">{head}<tbody>{body}</tbody></table>'


def report(
    model: Any, *, apply: Apply | None = None, data: Iterable[Any] | None = None, axes: Axes | None = None
) -> Report:
    """Lists each weight's format, density and bytes, or why it is dense. Print the result for a table.

    Args:
        model: As in `reformat_model`, before or after it.
        apply: Runs the model, as in `prune_model`. The reasons then come from its trace, and FLOPs are counted.
        data: Batches for `apply`, of which only the first is traced.
        axes: Counts the axes of larger weights, as in `prune_model`.

    Returns:
        An object with the whole model's `dense_bytes`, `nbytes`, `flops` and `sparse_flops`, and `rows`. Each row
        has the first three, and `path`, `shape`, `format`, `density`, `reason` and `dense_from`, the count of tokens
        from which a dense product is faster on a GPU, or None. A shared weight has one row.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> print(jaxsparse.report({"w1": jaxsparse.prune(jnp.ones((64, 8))), "w2": jnp.ones((8, 2))}))
        layer        shape             format    density  bytes before  bytes after  why dense
        w1           64 x 8            2:4           50%         2,048        1,088
        w2           8 x 2             dense        100%            64           64  not pruned
        whole model  55% of the bytes  1 sparse                  2,112        1,152
    """
    model = with_panels_joined(model) if apply is None else model
    whole, weights, _, findings = examined(model, apply, data, axes, "report", layers=False)
    rows = tuple(_row(weight, axes, findings) for weight in sorted(weights, key=in_natural_order))
    listed = {id(leaf) for weight in whole.weights for leaf in jax.tree.leaves(weight.value)}
    rest = sum(
        {id(leaf): getattr(leaf, "nbytes", 0) for leaf in whole.leaves() if id(leaf) not in listed}.values()
    )
    sizes = rest + sum(row.dense_bytes for row in rows), rest + sum(row.nbytes for row in rows)
    return Report(rows, *sizes, findings and findings.flops, findings and findings.sparse_flops)


def _row(weight: Weight, axes: Axes | None, findings: Findings | None) -> Row:
    check_concrete(weight, "report")
    value = weight.value
    if is_matrix(value):
        name = format_name(value.pattern) + (f", {scheme}" if (scheme := scheme_of(value)) else "")
        density, reason = value.density, ""
    else:
        name, (density, reason) = "dense", _why_dense(weight, axes)
    dense_from = format_of(value.pattern).dense_from(value.pattern) if is_matrix(value) else None
    if (scheme := scheme_of(value)) and not has_kernel(value, scheme):
        dense_from = 1
    size = math.prod(value.shape) * value.dtype.itemsize
    flops = findings and findings.uses.get(weight.path, Uses()).flops
    return Row(weight.path, tuple(value.shape), name, density, size, value.nbytes, reason, flops, dense_from)


def _why_dense(weight: Weight, axes: Axes | None) -> tuple[float, str]:
    if weight.linear and weight.takes_axes and axes:
        weight = with_axes(weight, axes, "report")
    if weight.linear and weight.roles and not (weight.obstacle or weight.spared):
        verdict = formats.judge(weight)
        if verdict.chosen is None:
            return verdict.density, verdict.reason
        return verdict.density, f"not reformatted, though {verdict.chosen.label} would pay"
    density = float(jnp.mean(weight.value != 0)) if weight.value.size else 1.0
    if weight.linear and not weight.roles and not axes:
        return density, "its axes are not known: pass axes=, or apply= and data="
    if weight.is_unknown:
        return density, "its use is not known: pass apply= and data="
    return density, weight.spared or (weight.linear and weight.obstacle) or "not a linear kernel"
