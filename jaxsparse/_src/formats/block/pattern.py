"""The block pattern. A grid of blocks covers the matrix, and those that are stored are listed both ways:

    . a . b      values   a b c d ?      indptr     0 2 2 4      the blocks of each block row
    . . . .      indices  1 3 0 1 0      indptr_t   0 1 3 3 4    and of each block column
    c d . .                              indices_t  2 0 2 0 0    their block rows
                                         order_t    2 0 3 1 4    where in values they lie

Blocks past `indptr[-1]` are padding, and so is the part of a block that hangs over the edge of the matrix.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core import compressed
from jaxsparse._src.core.compressed import check_lines, lines_of
from jaxsparse._src.core.diagnostics import in_matrix, spoil
from jaxsparse._src.core.grid import check_block_count, grid_of, in_blocks
from jaxsparse._src.core.indexing import clipped, scatter, take_or_fill, unfolded
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.ranking import highest


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BlockPattern(Pattern):
    """Which blocks of a grid are stored; this module's docstring draws it."""

    indices: jax.Array
    indptr: jax.Array
    indices_t: jax.Array
    indptr_t: jax.Array
    order_t: jax.Array
    block_shape: tuple[int, int]  # as stored
    pad: tuple[int, int]  # the rows and columns by which the grid overhangs

    format = "block"
    index_names = ("indices", "indptr", "indices_t", "indptr_t", "order_t")
    values_ndim = 3

    @classmethod
    def from_sorted(
        cls, rows: jax.Array, columns: jax.Array, shape: tuple[int, ...], block_shape: tuple[int, int]
    ) -> Self:
        """Builds a pattern from blocks in the order of storage. Padding has the row after the last."""
        if rows.ndim > 1:
            return jax.vmap(lambda at: cls.from_sorted(at[0], at[1], shape, block_shape))((rows, columns))
        height, width = grid_of(shape, block_shape)
        live = rows < height
        keys, order = jax.lax.sort_key_val(
            jnp.where(live, columns, width), jnp.arange(len(rows), dtype=jnp.int32)
        )

        def starts(lines: jax.Array, count: int) -> jax.Array:
            return scatter(jnp.zeros(count + 1, jnp.int32), lines + 1, 1, "add").cumsum(dtype=jnp.int32)

        return cls(
            indices=jnp.where(live, columns, 0),
            indptr=starts(rows, height),
            indices_t=jnp.where(live, rows[order], 0),
            indptr_t=starts(keys, width),
            order_t=order,
            block_shape=block_shape,
            pad=(-shape[0] % block_shape[0], -shape[1] % block_shape[1]),
        )

    @classmethod
    def from_grid(
        cls, stored: jax.Array, nblocks: int, shape: tuple[int, ...], block_shape: tuple[int, int]
    ) -> Self:
        """Builds the pattern of the first `nblocks` blocks that are True in `stored[..., rows, columns]`."""
        check_block_count(nblocks, block_shape)
        return _from_grid(stored, nblocks, shape, block_shape)

    @classmethod
    def from_scores(
        cls, scores: jax.Array, nblocks: int, shape: tuple[int, ...], block_shape: tuple[int, int]
    ) -> Self:
        """Keeps the blocks with the highest `scores[..., rows, columns]`.

        NaN is highest, and the earlier wins a tie.
        """
        return cls.from_grid(highest(scores, nblocks), nblocks, shape, block_shape)

    @property
    def nblocks(self) -> int:
        return self.indices.shape[-1]

    @property
    def grid(self) -> tuple[int, int]:
        return self.indptr.shape[-1] - 1, self.indptr_t.shape[-1] - 1

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.indices.shape[:-1]

    @property
    def stored_shape(self) -> tuple[int, int]:
        (rows, columns), (h, w) = self.grid, self.block_shape
        return rows * h - self.pad[0], columns * w - self.pad[1]

    @property
    def values_shape(self) -> tuple[int, ...]:
        return self.nblocks, *self.block_shape

    @property
    def nse(self) -> int:
        return math.prod(self.values_shape)

    @property
    def density(self) -> float:
        return min(1.0, self.nblocks / max(1, math.prod(self.grid)))

    def problem(self) -> str | None:
        if problem := compressed.leaf_problem(self):
            return problem
        return "indptr and indptr_t are too short" if min(self.stored_shape) < 0 else None

    def broken(self) -> jax.Array:
        by_row = compressed.is_broken(self.indptr, self.indices, self.grid[1])
        return by_row | compressed.is_broken(self.indptr_t, self.indices_t, self.grid[0])

    def marked(self, bad: jax.Array) -> Self:
        return compressed.marked(self, bad)

    def unmarked(self) -> Self:
        return compressed.unmarked(self)

    def validate_indices(self) -> None:
        names, context = (
            ("block row", "block column")[:: -1 if self.transposed else 1],
            "the block pattern is corrupt",
        )
        check_lines(np.asarray(self.indptr), np.asarray(self.indices), self.grid[1], names, context, rise=1)
        compressed.check_transpose(self, context)

    def live(self, ndim: int) -> jax.Array:
        index = jnp.arange(self.nblocks, dtype=jnp.int32).reshape(*[1] * len(self.batch_shape), self.nblocks)
        indptr, indices = unfolded(self.indptr), unfolded(self.indices)
        live = (index < indptr[..., -1:])[..., None, None]
        at_edge = index >= indptr[..., -2:-1] if self.pad[0] else None, indices == self.grid[1] - 1
        for axis, (edge, side, pad) in enumerate(zip(at_edge, self.block_shape, self.pad, strict=True)):
            if edge is not None and pad:
                inside = jnp.expand_dims(
                    jnp.arange(side) < side - pad, (*range(index.ndim), index.ndim + 1 - axis)
                )
                live = live & (inside | ~edge[..., None, None])
        return jnp.expand_dims(live, range(index.ndim - 1, ndim - 3))

    def places(self) -> tuple[jax.Array, jax.Array]:
        """Returns each block's row and column in the grid. Padding lies past the end of both."""
        rows = lines_of(self.indptr, self.nblocks)
        return rows, jnp.where(rows < self.grid[0], self.indices, self.grid[1])

    @jax.jit
    def expand(self, values: jax.Array) -> jax.Array:
        k, n = self.stored_shape

        def expand(pattern: BlockPattern, values: jax.Array) -> jax.Array:
            numbers = jnp.arange(self.nblocks, dtype=jnp.int32)
            table = scatter(jnp.full(self.grid, self.nblocks, jnp.int32), pattern.places(), numbers)
            blocks = take_or_fill(values, table, 0)
            return jax.lax.collapse(jax.lax.collapse(blocks.swapaxes(1, 2), 2), 0, 2)[:k, :n]

        if 0 in (self.nblocks, k, n):
            return spoil(jnp.zeros((*values.shape[:-3], k, n), values.dtype), self.broken())
        return spoil(self.over_batch(expand, values.ndim - 3, values), self.broken())

    @jax.jit
    def gather(self, dense: jax.Array) -> jax.Array:
        whole = [size > 1 for size in dense.shape[-2:]]
        h, w = (side if kept else 1 for side, kept in zip(self.block_shape, whole, strict=True))

        def gather(pattern: BlockPattern, dense: jax.Array) -> jax.Array:
            rows, columns = map(clipped, pattern.places(), grid_of(dense.shape, (h, w)))
            blocks = in_blocks(dense, (h, w))[rows, :, columns]
            return spoil(pattern.cleared(jnp.broadcast_to(blocks, self.values_shape)), pattern.broken())

        if 0 in (self.nblocks, *self.stored_shape):
            return jnp.zeros((*dense.shape[:-2], *self.values_shape), dense.dtype)
        return self.over_batch(gather, dense.ndim - 2, dense)

    @jax.jit
    def entries(self, values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        def entries(pattern: BlockPattern, values: jax.Array) -> tuple[jax.Array, ...]:
            positions = []
            for axis, at in enumerate(pattern.places()):
                at = jnp.where(at < self.grid[axis], at, at[:1])  # padding repeats the first block
                within = jax.lax.broadcasted_iota(jnp.int32, values.shape, 1 + axis)
                last = max(0, self.stored_shape[axis] - 1)
                positions.append(jnp.minimum(at[:, None, None] * self.block_shape[axis] + within, last))
            return tuple(
                array.ravel() for array in (*positions, spoil(pattern.cleared(values), pattern.broken()))
            )

        return self.over_batch(entries, values.ndim - 3, values)

    def largest(self, sizes: jax.Array, axis: int) -> jax.Array:
        kept = axis + 3 & 1  # the axis of the matrix that remains

        def largest(pattern: BlockPattern, sizes: jax.Array) -> jax.Array:
            lines = jnp.zeros((self.grid[kept], self.block_shape[kept]), sizes.dtype)
            lines = scatter(lines, pattern.places()[kept], sizes.max(axis), "max")
            return jnp.expand_dims(lines.ravel()[: self.stored_shape[kept]], axis)

        return self.over_batch(largest, sizes.ndim - 3, sizes)

    def along_rows(self, fn: Callable[[jax.Array, jax.Array], jax.Array], values: jax.Array) -> jax.Array:
        """Applies `fn` to lists that each hold the i-th rows of all blocks, divided by `indptr` as blocks are."""
        if self.transposed:
            (values, upright), order = self.for_layers(values), compressed.inverse(self.order_t)
            return self._reordered(upright.along_rows(fn, values), order)
        *batch, blocks, h, w = values.shape
        lists = (
            jnp.where(self.live(values.ndim), values, -jnp.inf)
            .swapaxes(-3, -2)
            .reshape(*batch, h, blocks * w)
        )
        results = fn(lists, self.indptr * w).reshape(*batch, h, blocks, w).swapaxes(-3, -2)
        return spoil(self.cleared(results), self.broken())

    def arguments(self) -> dict[str, Any]:
        return {"block_shape": self.block_shape[:: -1 if self.transposed else 1], "nblocks": self.nblocks}

    def padded(self, values: jax.Array, values_shape: tuple[int, ...]) -> tuple[jax.Array, Self]:
        def lengthen(array: jax.Array, axis: int) -> jax.Array:
            widths = [(0, 0)] * array.ndim
            widths[axis] = (0, values_shape[0] - self.nblocks)
            return jnp.pad(array, widths)

        with jax.ensure_compile_time_eval():
            indices, indices_t, order = (
                lengthen(leaf, -1) for leaf in (self.indices, self.indices_t, self.order_t)
            )
            index = jax.lax.broadcasted_iota(jnp.int32, order.shape, order.ndim - 1)
            order = jnp.where(index < self.nblocks, order, index)
        return lengthen(values, -3), dataclasses.replace(
            self, indices=indices, indices_t=indices_t, order_t=order
        )

    def for_layers(self, values: jax.Array) -> tuple[jax.Array, "BlockPattern"]:
        if not self.transposed:
            return values, self
        pattern = BlockPattern(
            indices=self.indices_t,
            indptr=self.indptr_t,
            indices_t=self.indices,
            indptr_t=self.indptr,
            order_t=compressed.inverse(jnp.asarray(self.order_t)),
            block_shape=self.block_shape[::-1],
            pad=self.pad[::-1],
        )
        return self._reordered(values, self.order_t), pattern

    def _reordered(self, values: jax.Array, order: jax.Array) -> jax.Array:
        """Returns the blocks in that order, each one transposed."""
        at = compressed.spread_over(clipped(unfolded(order), self.nblocks), values.ndim - 2)[..., None, None]
        return jnp.take_along_axis(values, at, axis=-3, mode="clip").mT

    def locate(self, leaf: str, index: tuple[int, ...], other: Self) -> str:
        batch = index[:-1]

        def blocks(pattern: BlockPattern) -> set[tuple[int, ...]]:
            return set(
                compressed.listed(np.asarray(pattern.indptr)[batch], np.asarray(pattern.indices)[batch])
            )

        if changed := blocks(self) ^ blocks(other):
            return f"block {min(changed)[:: -1 if self.transposed else 1]}{in_matrix(batch)}"
        return f"{leaf}[{index[-1]}]{in_matrix(batch)}"


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _from_grid(stored: jax.Array, nblocks: int, shape: tuple[int, ...], block_shape: tuple[int, int]) -> Any:
    if stored.ndim > 2:
        return jax.vmap(lambda stored: _from_grid(stored, nblocks, shape, block_shape))(stored)
    if stored.size == 0 or nblocks == 0:
        rows = columns = jnp.full(nblocks, stored.shape[0])
    else:
        slots = jnp.where(stored.ravel(), stored.ravel().cumsum(dtype=jnp.int32) - 1, nblocks)
        numbers = jnp.arange(stored.size, dtype=jnp.int32)
        rows, columns = divmod(
            scatter(jnp.full(nblocks, stored.size, jnp.int32), slots, numbers), stored.shape[1]
        )
    return BlockPattern.from_sorted(rows.astype(jnp.int32), columns.astype(jnp.int32), shape, block_shape)
