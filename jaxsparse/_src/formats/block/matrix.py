"""The block-sparse matrix."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsparse._src.core.arguments import as_count, as_shape, as_sizes, as_values
from jaxsparse._src.core.compressed import check_lines, inverse, is_broken, lines_of, narrow
from jaxsparse._src.core.constructors import as_matrices, constructed, pattern_leaf
from jaxsparse._src.core.diagnostics import (
    describe,
    eagerly,
    first_true,
    in_matrix,
    is_traced,
)
from jaxsparse._src.core.dtypes import acc_dtype, magnitudes
from jaxsparse._src.core.grid import check_block_count, grid_of, in_blocks
from jaxsparse._src.core.indexing import scatter
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.sharding import replicate
from jaxsparse._src.formats.block.pattern import BlockPattern


class BlockSparse(SparseMatrix):
    """A matrix `[..., k, n]` that stores some blocks of a grid. Products are fast on both sides.

    Its leaves are `values[..., blocks, h, w]` by block row with int32 `indices` and `indptr`, as in SciPy's BSR,
    and the same blocks listed by column in `indices_t`, `indptr_t` and `order_t`. Blocks need not divide the matrix.
    """

    pattern: BlockPattern

    indices, indptr, indices_t, indptr_t, order_t = map(pattern_leaf, BlockPattern.index_names)

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.pattern.arguments()["block_shape"]

    @property
    def nblocks(self) -> int:
        """The capacity of each matrix, in blocks. Those past `indptr[-1]` are padding."""
        return self.pattern.nblocks

    @classmethod
    def from_dense(
        cls,
        w: ArrayLike,
        block_shape: tuple[int, int],
        nblocks: int | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> "BlockSparse":
        """Stores each block that holds a nonzero. To drop blocks, use `jaxsparse.prune`.

        Works under `jit`, `vmap` and `grad`, given `nblocks` or a concrete `mask`.

        Args:
            w: Array of shape `[..., rows, columns]`.
            block_shape: The rows and columns of a block.
            nblocks: The capacity in blocks. The default is what the fullest matrix of the batch needs.
            mask: The positions to store, in place of the nonzero ones: one flag for each entry, or for each
                block. Entries outside it are dropped.

        Raises:
            ValueError: `nblocks` is too small. If `w` is traced, that matrix's values become NaN instead.

        Examples:
            >>> import jax.numpy as jnp, jaxsparse
            >>> jaxsparse.BlockSparse.from_dense(jnp.eye(5), (2, 2))
            BlockSparse(float32[5,5], 3 blocks of 2x2)
        """
        caller = "BlockSparse.from_dense"
        block_shape = as_sizes(block_shape, "block_shape", caller, least=1)
        check_block_count(1, block_shape)
        with jax.ensure_compile_time_eval():  # so that constants are checked even inside jit
            w = replicate(as_matrices(w, caller), -2, -1)
            keep, stored = _read_mask(mask, w, block_shape)
            counts = stored.sum((-2, -1))
            if nblocks is None and is_traced(counts):
                raise TypeError(
                    f"{caller} cannot count the blocks of {describe(w)} while tracing. Pass nblocks."
                )
            fixed_capacity = nblocks is not None
            nblocks = int(counts.max(initial=0)) if nblocks is None else as_count(nblocks, "nblocks", caller)
            overfull = counts > nblocks
            if not is_traced(overfull) and overfull.any():
                batch = first_true(overfull)
                first = tuple(np.argwhere(np.asarray(stored)[batch])[nblocks].tolist())
                raise ValueError(
                    f"{caller}: nblocks is {nblocks}, but there are {int(counts[batch])} blocks{in_matrix(batch)} to "
                    f"store, and block {first} is the first with no room. To drop blocks, use jaxsparse.prune."
                )
            if is_traced(overfull) and nblocks == 0 and w.size:
                raise ValueError(
                    f"{caller}: with nblocks=0, nothing could show that a traced {describe(w)} did not fit"
                )
            pattern = BlockPattern.from_grid(stored, nblocks, w.shape[-2:], block_shape)
        values = pattern.gather(w if keep is None else jnp.where(keep, w, jnp.zeros((), w.dtype)))
        matrix = cls(values, pattern)
        if is_traced(overfull) and nblocks < stored.shape[-2] * stored.shape[-1]:
            return matrix._failed(overfull, f"{describe(w)} cannot be checked to fit {nblocks} blocks")
        return constructed(matrix, fixed_capacity)

    @classmethod
    def from_bsr(
        cls, values: ArrayLike, indices: ArrayLike, indptr: ArrayLike, shape: tuple[int, ...]
    ) -> "BlockSparse":
        """Builds a matrix from SciPy's or torch's BSR arrays. Sorts each block row, and adds up repeated blocks.

        Works under `jit`, `vmap` and `grad`. Blocks past `indptr[-1]`, and what hangs over the edge, are ignored.

        Args:
            values: Array of shape `[..., blocks, h, w]`.
            indices: Each block's column in the grid, `[..., blocks]`. Its batch dimensions start those of `values`.
            indptr: Where each block row starts, and where the last ends: `[..., block rows + 1]`.
            shape: The matrix's rows and columns, with or without the batch dimensions.

        Raises:
            ValueError: An index is out of range, or `indptr` falls or overruns. If they are traced, that matrix's
                values become NaN instead.

        Examples:
            >>> import jax.numpy as jnp, jaxsparse
            >>> jaxsparse.BlockSparse.from_bsr(jnp.ones((1, 1, 2)), [1], [0, 1], (1, 4)).to_dense().tolist()
            [[0.0, 0.0, 1.0, 1.0]]
        """
        caller = "BlockSparse.from_bsr"
        values, traced = as_values(values, caller), is_traced(indices, indptr)
        lists: list[Any] = [array if is_traced(array) else np.asarray(array) for array in (indptr, indices)]
        shape = _read_bsr(values, lists[0], lists[1], shape)
        block_shape = (values.shape[-2], values.shape[-1])
        columns = grid_of(shape, block_shape)[1]
        if not traced:
            check_lines(lists[0], lists[1], columns, ("block row", "block column"), caller)
        with eagerly(lists):
            pattern, slots, bad = _sort(*map(narrow, lists), shape, block_shape)
            if not traced:  # repeated blocks leave no padding behind
                spare = (lists[0][..., -1] - np.asarray(pattern.indptr)[..., -1]).min(initial=pattern.nblocks)
                pattern = _without_last(pattern, int(spare))
        slots = jnp.expand_dims(slots, range(slots.ndim - 1, values.ndim - 3))
        added: jax.Array = _add_into(pattern, jnp.broadcast_to(slots, values.shape[:-2]), values)
        if traced:
            if not values.size and 0 not in (*shape, *values.shape[:-3]):
                raise ValueError(
                    f"{caller}: with no values, nothing could show that a traced indptr overruns"
                )
            return cls(added, pattern)._failed(bad, "the indices of a block matrix cannot be checked")
        return constructed(cls(added, pattern), fixed_capacity=False)

    def _size(self) -> str:
        return "{} blocks of {}x{}".format(self.nblocks, *self.block_shape)


@functools.partial(jax.jit, static_argnums=1)
def nonzero_blocks(w: jax.Array, block_shape: tuple[int, int]) -> jax.Array:
    return in_blocks(magnitudes(w) != 0, block_shape).any((-3, -1))


def _read_mask(
    mask: ArrayLike | None, w: jax.Array, block_shape: tuple[int, int]
) -> tuple[jax.Array | None, jax.Array]:
    """Returns the entries to keep, if not all, and the blocks to store."""
    if mask is None:
        return None, nonzero_blocks(jax.lax.stop_gradient(w), block_shape)
    mask, grid = jnp.asarray(mask).astype(bool), (*w.shape[:-2], *grid_of(w.shape, block_shape))
    if mask.ndim >= 2 and mask.shape == w.shape[-mask.ndim :]:
        return jnp.broadcast_to(mask, w.shape), jnp.broadcast_to(nonzero_blocks(mask, block_shape), grid)
    if mask.ndim >= 2 and mask.shape == grid[-mask.ndim :]:
        return None, jnp.broadcast_to(mask, grid)
    raise ValueError(
        f"BlockSparse.from_dense: the mask {describe(mask)} must have the shape of {describe(w)}, "
        f"or of its grid, {grid}"
    )


def _read_bsr(values: jax.Array, indptr: Any, indices: Any, shape: Any) -> tuple[int, int]:
    """Checks shapes and dtypes, and returns the shape of one matrix."""
    caller = "BlockSparse.from_bsr"
    given = f"values {describe(values)}, indices {describe(indices)} and indptr {describe(indptr)}"
    if any(array.size and not jnp.issubdtype(array.dtype, jnp.integer) for array in (indices, indptr)):
        raise TypeError(f"{caller}: indices and indptr must be integers, but got {given}")
    batch = indices.shape[:-1]
    if (
        not 1 <= indices.ndim == indptr.ndim <= values.ndim - 2
        or 0 in values.shape[-2:]
        or indices.shape[-1] != values.shape[-3]
        or indptr.shape[:-1] != batch
        or any(mine not in (1, theirs) for mine, theirs in zip(batch, values.shape, strict=False))
    ):
        raise ValueError(
            f"{caller} needs values [..., blocks, h, w], indices [..., blocks] and an indptr, not {given}"
        )
    shape, block_shape = as_shape(shape, values.shape[:-3], caller), (values.shape[-2], values.shape[-1])
    check_block_count(values.shape[-3], block_shape)
    if indptr.shape[-1] != (needed := grid_of(shape, block_shape)[0] + 1):
        raise ValueError(
            f"{caller}: a matrix of shape {shape} needs {needed} entries in indptr, but got {given}"
        )
    return shape


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sort(indptr: jax.Array, indices: jax.Array, shape: tuple[int, int], block_shape: tuple[int, int]) -> Any:
    """Returns the pattern, where in it each given block goes, and whether the lists were broken."""
    if indices.ndim > 1:
        return jax.vmap(lambda *lists: _sort(*lists, shape, block_shape))(indptr, indices)
    (height, width), count = grid_of(shape, block_shape), len(indices)
    bad = is_broken(indptr, indices, width)
    # Broken lists keep every block inside the matrix, so that none is taken for padding.
    rows = jnp.minimum(lines_of(indptr, count), jnp.where(bad, max(0, height - 1), height)).astype(jnp.int32)
    columns = jnp.where(rows < height, indices.clip(0, max(0, width - 1)), 0)
    rows, columns, order = jax.lax.sort((rows, columns, jnp.arange(count, dtype=jnp.int32)), num_keys=2)
    new = ((rows != jnp.roll(rows, 1)) | (columns != jnp.roll(columns, 1))) | (jnp.arange(count) == 0)
    slots = jnp.where(rows < height, new.cumsum(dtype=jnp.int32) - 1, count)
    rows, columns = (scatter(jnp.full(count, height, jnp.int32), slots, at) for at in (rows, columns))
    return BlockPattern.from_sorted(rows, columns, shape, block_shape), slots[inverse(order)], bad


def _without_last(pattern: BlockPattern, count: int) -> BlockPattern:
    kept = {
        name: getattr(pattern, name)[..., : pattern.nblocks - count]
        for name in ("indices", "indices_t", "order_t")
    }
    return dataclasses.replace(pattern, **kept)


@jax.jit
def _add_into(pattern: BlockPattern, slots: jax.Array, values: jax.Array) -> jax.Array:
    """Adds each block into its slot. A block that is alone in its slot keeps its bits."""

    def add(pattern: BlockPattern, slots: jax.Array, values: jax.Array) -> jax.Array:
        acc = jnp.zeros(pattern.values_shape, jnp.int32 if values.dtype == bool else acc_dtype(values.dtype))
        if not acc.size:
            return acc.astype(values.dtype)
        acc = scatter(acc, slots, values.astype(acc.dtype), "add").astype(values.dtype)
        none = jnp.zeros(pattern.nblocks, jnp.int32)
        counts, source = (
            scatter(none, slots, 1, "add"),
            scatter(none, slots, jnp.arange(len(slots), dtype=jnp.int32), "max"),
        )
        return pattern.cleared(jnp.where((counts == 1)[:, None, None], values[source], acc))

    return pattern.over_batch(add, values.ndim - 3, slots, values)
