"""Conversion between formats, by way of lists of entries."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.block.matrix import BlockSparse
from jaxsparse._src.block.pattern import BlockPattern, check_size, grid_of
from jaxsparse._src.core.arguments import as_count, as_sizes
from jaxsparse._src.core.compressed import check_count, inverse, lines_of, take
from jaxsparse._src.core.diagnostics import (
    describe,
    eagerly,
    first_true,
    in_matrix,
    is_traced,
    poison_matrices,
)
from jaxsparse._src.core.dtypes import magnitudes
from jaxsparse._src.core.matrix import DENSE, SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.csr.assemble import Arrangement, arrange
from jaxsparse._src.csr.matrix import CSC, CSR, Compressed
from jaxsparse._src.csr.pattern import CsrPattern
from jaxsparse._src.ops.foreign import from_foreign
from jaxsparse._src.ops.quantized import Quantized
from jaxsparse._src.semi import layout
from jaxsparse._src.semi.matrix import SemiSparse, checked_groups, is_transposed, poison_groups
from jaxsparse._src.semi.pattern import SemiPattern


def asarray(obj: Any, format: str | None = None, **options: Any) -> Any:
    """A dense array, a SciPy matrix of any format, a BCOO, a BCSR or one of ours, in one of our formats.

    It drops no value, and expands no sparse matrix. Stored zeros stay stored, where 2:4 has room for them. A
    `Quantized` stays quantised. Under `jit`, pass the size that the format's `from_dense` would need.

    Args:
        obj: A matrix, or a batch of them.
        format: `"2:4"`, `"block"`, `"csr"` or `"csc"`. By default ours keep theirs, SciPy's CSC and BSR become
            `CSC` and `BlockSparse`, and the rest `CSR`.
        **options: Those of the format's `from_dense`: `axis`; `block_shape` and `nblocks`; or `nse`.
            A dense array also takes `mask`.

    Raises:
        ValueError: The matrix does not fit. If it is traced, its values become NaN instead.

    Example:
        >>> import scipy.sparse, jaxsparse
        >>> jaxsparse.asarray(scipy.sparse.eye_array(4, dtype="float32"), "block", block_shape=(2, 2))
        BlockSparse(float32[4,4], 2 blocks of 2x2)
    """
    if format not in (None, *_FORMATS):
        raise ValueError(f"asarray: format must be one of {', '.join(map(repr, _FORMATS))}, not {format!r}")
    if isinstance(obj, Quantized):
        return obj.with_matrix(asarray(obj.matrix, format, **options))
    with eagerly(obj):
        matrix = obj if isinstance(obj, SparseMatrix) else from_foreign(obj)
    if matrix is None and not isinstance(obj, (*DENSE, list, tuple)):
        raise TypeError(
            f"asarray takes an array, a SciPy matrix, a BCOO, a BCSR or one of ours, not a {type(obj).__name__}"
        )
    format = format or next((name for name, to in _FORMATS.items() if isinstance(matrix, to.cls)), "csr")
    target = _FORMATS[format]
    if unknown := options.keys() - {*target.options, *["mask"] * (matrix is None)}:
        raise TypeError(f"asarray: {format!r} takes {' and '.join(target.options)} here, not {min(unknown)}")
    if format == "block" and "block_shape" not in options and not isinstance(matrix, BlockSparse):
        raise TypeError("asarray: 'block' needs block_shape=")
    if matrix is None:
        return target.cls.from_dense(obj, **options)
    matrix.__post_init__()
    return matrix if isinstance(matrix, target.cls) and not options else target.convert(matrix, **options)


@jax.jit
def _by_row(pattern: Pattern) -> Arrangement:
    """Of the entries in the order of `to_coo`."""
    rows, columns, live = pattern.ones().to_coo()
    return arrange(rows, columns, live, pattern.shape, True)


@jax.jit
def _values(entries: Arrangement, matrix: SparseMatrix) -> jax.Array:
    return entries.store(matrix.to_coo()[2])


def _fitted(arrangement: Arrangement, room: Any, name: str, things: str) -> tuple[Arrangement, Any]:
    """With that room, or with what it needs; and if that cannot be checked, whether each matrix overflows."""
    indptr, nse = arrangement.pattern.indptr, arrangement.pattern.nse
    if room is not None:
        check_count(room := as_count(room, name, "asarray"))
    if is_traced(indptr):
        if room == 0 < nse:
            raise ValueError(f"asarray: with {name}=0, nothing could show that a traced matrix did not fit")
        if room is None:
            return arrangement, None
        return arrangement.resized(room), indptr[..., -1] > room if room < nse else None
    needed = np.asarray(indptr)[..., -1]
    if room is not None and (needed > room).any():
        batch = first_true(needed > room)
        raise ValueError(
            f"asarray: {name} is {room}, but there are {needed[batch]} {things}{in_matrix(batch)} to store"
        )
    return arrangement.resized(int(needed.max(initial=0)) if room is None else room), None


def _poisoned(values: jax.Array, overfull: Any) -> jax.Array:
    if overfull is None:
        return values
    return poison_matrices(values, overfull, f"{describe(values)} cannot be checked to hold the matrix")


def _to_csr(matrix: SparseMatrix, nse: int | None = None) -> Compressed:
    if isinstance(matrix, Compressed) and nse is None:
        return matrix.pattern.switched(matrix.values) if matrix.pattern.transposed else matrix
    with eagerly(matrix.pattern):
        entries, overfull = _fitted(_by_row(matrix.pattern), nse, "nse", "entries")
    return entries.pattern.holding(_poisoned(_values(entries, matrix), overfull))


def _to_csc(matrix: SparseMatrix, nse: int | None = None) -> Compressed:
    return _to_csr(matrix.mT, nse).mT


def _to_block(matrix: Any, block_shape: Any = None, nblocks: int | None = None) -> BlockSparse:
    sides = as_sizes(matrix.block_shape if block_shape is None else block_shape, "block_shape", "asarray", 1)
    with eagerly(matrix.pattern):
        entries = _by_row(matrix.pattern)
        if nblocks is None and is_traced(entries.order):
            raise TypeError(f"asarray cannot count the blocks of {matrix} while tracing. Pass nblocks.")
        blocks, overfull = _fitted(_by_block(entries.pattern, sides), nblocks, "nblocks", "blocks")
        check_size(blocks.pattern.nse, sides)
        pattern, places = _block_places(entries.pattern, blocks, sides)
    values = _scatter(_values(entries, matrix), places, pattern.values_shape)
    return BlockSparse(_poisoned(values, overfull), pattern)


@jax.jit(static_argnums=1)
def _by_block(pattern: CsrPattern, sides: tuple[int, int]) -> Arrangement:
    """Its pattern is that of the grid."""
    rows, columns = pattern.places()
    live, grid = rows < pattern.shape[0], grid_of(pattern.shape, sides)
    return arrange(rows // sides[0], columns // sides[1], live, grid, True)


@jax.jit(static_argnums=2)
def _block_places(pattern: CsrPattern, blocks: Any, sides: tuple[int, int]) -> tuple[BlockPattern, Any]:
    (rows, columns), (block_rows, block_columns) = pattern.places(), blocks.pattern.places()
    slots = take(lines_of(blocks.starts, pattern.nse), inverse(blocks.order))
    places = slots, rows % sides[0], columns % sides[1]
    return BlockPattern.from_sorted(block_rows, block_columns, pattern.shape, sides), places


def _to_semi(matrix: SparseMatrix, axis: int = -2) -> SemiSparse:
    transposed = is_transposed(axis, matrix, "asarray")
    with eagerly(matrix):
        result, nonzero = _in_groups(matrix.mT if transposed else matrix)
        result = poison_groups(result, checked_groups(nonzero, transposed, masked=False, caller="asarray"))
    return result.mT if transposed else result


@jax.jit
def _in_groups(matrix: SparseMatrix) -> tuple[SemiSparse, jax.Array]:
    """And where its nonzeros lie. They come first in each group, and then stored zeros."""
    entries = _by_row(matrix.pattern)
    values = _values(entries, matrix)
    rows, columns = entries.pattern.broadcast_to(values.shape[:-1]).places()
    nonzero = magnitudes(jax.lax.stop_gradient(values)) != 0
    ranks = _scatter(1 + nonzero.astype(jnp.uint8), (rows, columns), matrix.pattern.shape)
    pattern = SemiPattern.from_scores(ranks)
    places = layout.slots(pattern.meta, rows, columns), columns
    return SemiSparse(_scatter(values, places, pattern.values_shape), pattern), ranks == 2


@jax.jit(static_argnums=2)
def _scatter(values: jax.Array, places: tuple[jax.Array, ...], shape: tuple[int, ...]) -> jax.Array:
    """Zeros of `[..., *shape]`, but for `values[..., entries]`. Places differ, or lie past the end."""
    if values.ndim > 1:
        shared = places[0].shape[:-1][:1] in ((), (1,))
        places = tuple(at[0] if shared and at.ndim > 1 else at for at in places)
        return jax.vmap(lambda *arrays: _scatter(*arrays, shape), (0, None if shared else 0))(values, places)
    zeros = jnp.zeros(shape, values.dtype)
    return zeros.at[places].set(values, mode="drop", unique_indices=True) if zeros.size else zeros


@dataclasses.dataclass(frozen=True)
class _Format:
    cls: Any
    convert: Callable[..., SparseMatrix]
    options: tuple[str, ...]


_FORMATS = {
    "2:4": _Format(SemiSparse, _to_semi, ("axis",)),
    "block": _Format(BlockSparse, _to_block, ("block_shape", "nblocks")),
    "csr": _Format(CSR, _to_csr, ("nse",)),
    "csc": _Format(CSC, _to_csc, ("nse",)),
}
