"""Conversion to blocks, from matrices of any format."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.arguments import as_sizes
from jaxsparse._src.core.compressed import find, inverse, lines_of, split_lists, take
from jaxsparse._src.core.diagnostics import eagerly, is_traced
from jaxsparse._src.core.grid import check_block_count, grid_of
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.formats.block.matrix import BlockSparse
from jaxsparse._src.formats.block.pattern import BlockPattern
from jaxsparse._src.formats.csr.assemble import Arrangement, arrange
from jaxsparse._src.formats.csr.convert import (
    entries_by_row,
    entry_values,
    scatter_entries,
    unless_overfull,
    with_capacity,
)
from jaxsparse._src.formats.csr.pattern import CsrPattern


def to_block(matrix: Any, block_shape: Any = None, nblocks: int | None = None) -> BlockSparse:
    sides = as_sizes(matrix.block_shape if block_shape is None else block_shape, "block_shape", "asarray", 1)
    with eagerly(matrix.pattern):
        entries = entries_by_row(matrix.pattern)
        if nblocks is None and is_traced(entries.order):
            raise TypeError(f"asarray cannot count the blocks of {matrix} while tracing. Pass nblocks.")
        blocks, overfull = with_capacity(_by_block(entries.pattern, sides), nblocks, "nblocks", "blocks")
        check_block_count(blocks.pattern.nse, sides)
        pattern, places = _block_places(entries.pattern, blocks, sides)
    values = scatter_entries(entry_values(entries, matrix), places, pattern.values_shape)
    return unless_overfull(BlockSparse(values, pattern), overfull)


@jax.jit(static_argnums=1)
def _by_block(pattern: CsrPattern, sides: tuple[int, int]) -> Arrangement:
    """Groups the entries by block. The result's pattern is that of the grid of blocks."""
    rows, columns = pattern.places()
    live, grid = rows < pattern.shape[0], grid_of(pattern.shape, sides)
    return arrange(rows // sides[0], columns // sides[1], live, grid, True)


@jax.jit(static_argnums=2)
def _block_places(pattern: CsrPattern, blocks: Any, sides: tuple[int, int]) -> tuple[BlockPattern, Any]:
    (rows, columns), (block_rows, block_columns) = pattern.places(), blocks.pattern.places()
    slots = take(lines_of(blocks.starts, pattern.nse), inverse(blocks.order))
    places = slots, rows % sides[0], columns % sides[1]
    return BlockPattern.from_sorted(block_rows, block_columns, pattern.shape, sides), places


def compress_like(dense: jax.Array, pattern: BlockPattern) -> BlockSparse:
    if pattern.transposed:
        return BlockSparse.from_dense(dense.mT, pattern.block_shape, pattern.nblocks).mT
    return BlockSparse.from_dense(dense, pattern.block_shape, pattern.nblocks)


def common_options(patterns: Sequence[Pattern]) -> dict[str, Any] | None:
    """Chooses the largest blocks that divide those of every matrix, if all are block matrices."""
    if not all(isinstance(pattern, BlockPattern) for pattern in patterns):
        return None
    sides = zip(*(pattern.arguments()["block_shape"] for pattern in patterns), strict=True)
    return {"format": "block", "block_shape": tuple(math.gcd(*side) for side in sides)}


def look_up(matrix: SparseMatrix, at: BlockPattern) -> jax.Array | None:
    """Looks blocks up whole, if the matrix stores blocks of the same shape and the same way round."""
    own = matrix.pattern
    if not isinstance(own, BlockPattern) or own.transposed or own.block_shape != at.block_shape:
        return None
    return at.cleared(find(own.cleared(matrix.values), own, *at.places()))


def panels(values: jax.Array, pattern: BlockPattern, count: int, axis: int) -> BlockSparse:
    values, rows, columns, shape = split_lists(values, pattern, pattern.block_shape, count, axis)
    return BlockSparse(
        values, BlockPattern.from_sorted(jnp.asarray(rows), jnp.asarray(columns), shape, pattern.block_shape)
    )
