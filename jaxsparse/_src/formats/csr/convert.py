"""Conversion to CSR and CSC. The other formats convert by way of the same sorted lists of entries."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.compressed import split_lists
from jaxsparse._src.core.diagnostics import describe, eagerly, is_traced
from jaxsparse._src.core.format import wrap
from jaxsparse._src.core.indexing import scatter
from jaxsparse._src.core.matrix import Matrix, SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.formats.csr.assemble import Arrangement, Entries, arrange
from jaxsparse._src.formats.csr.matrix import Compressed
from jaxsparse._src.formats.csr.operations import computed, fitted_capacity, oriented, read_capacity
from jaxsparse._src.formats.csr.pattern import CsrPattern


@jax.jit
def entries_by_row(pattern: Pattern) -> Arrangement:
    """Sorts the entries of any pattern by row, starting from the order of `to_coo`."""
    rows, columns, live = wrap(pattern.ones(), pattern).to_coo()
    return arrange(rows, columns, live, pattern.shape, True)


@jax.jit
def entry_values(entries: Arrangement, matrix: SparseMatrix) -> jax.Array:
    return entries.store(matrix.to_coo()[2])


def with_capacity(arrangement: Arrangement, capacity: Any, name: str, things: str) -> tuple[Arrangement, Any]:
    """Resizes an arrangement, by default to what it needs. If it is traced, also flags the matrices that overflow."""
    indptr, nse = arrangement.pattern.indptr, arrangement.pattern.nse
    capacity = read_capacity(capacity, "asarray", name)
    if is_traced(indptr):
        if capacity == 0 < nse:
            raise ValueError(f"asarray: with {name}=0, nothing could show that a traced matrix did not fit")
        if capacity is None:
            return arrangement, None
        return arrangement.resized(capacity), indptr[..., -1] > capacity if capacity < nse else None
    needed = np.asarray(indptr)[..., -1]
    return arrangement.resized(fitted_capacity(needed, capacity, "asarray", name, things)), None


def unless_overfull(matrix: Matrix, overfull: Any) -> Matrix:
    if overfull is None:
        return matrix
    return matrix._failed(overfull, f"{describe(matrix.values)} cannot be checked to hold the matrix")


@jax.jit(static_argnums=2)
def scatter_entries(values: jax.Array, places: tuple[jax.Array, ...], shape: tuple[int, ...]) -> jax.Array:
    """Scatters `values[..., entries]` into zeros of `[..., *shape]`. Places must differ, or lie past the end."""
    if values.ndim > 1:
        shared = places[0].shape[:-1][:1] in ((), (1,))
        places = tuple(at[0] if shared and at.ndim > 1 else at for at in places)
        return jax.vmap(lambda *arrays: scatter_entries(*arrays, shape), (0, None if shared else 0))(
            values, places
        )
    return scatter(jnp.zeros(shape, values.dtype), places, values, unique_indices=True)


def to_csr(matrix: SparseMatrix, nse: int | None = None) -> Compressed:
    if not isinstance(matrix, Compressed):
        with eagerly(matrix.pattern):
            entries, overfull = with_capacity(entries_by_row(matrix.pattern), nse, "nse", "entries")
        return unless_overfull(wrap(entry_values(entries, matrix), entries.pattern), overfull)
    if nse is not None:
        return computed(
            lambda own: Entries.of(own).assembled(own.pattern.shape, False, add_repeats=True),
            [matrix],
            "asarray",
            nse,
        )
    return (
        computed(lambda own: oriented(own, False), [matrix], "asarray", matrix.nse)
        if matrix.pattern.transposed
        else matrix
    )


def to_csc(matrix: SparseMatrix, nse: int | None = None) -> Compressed:
    return to_csr(matrix.mT, nse).mT


def panels(values: jax.Array, pattern: CsrPattern, count: int, axis: int) -> Compressed:
    values, rows, columns, shape = split_lists(values, pattern, (1, 1), count, axis)
    indptr = np.stack([np.searchsorted(line, np.arange(shape[0] + 1)) for line in rows]).astype(np.int32)
    parts = CsrPattern(indices=jnp.asarray(columns), indptr=jnp.asarray(indptr), columns=shape[1])
    return wrap(values, parts.with_transpose() if pattern.has_transpose else parts)
