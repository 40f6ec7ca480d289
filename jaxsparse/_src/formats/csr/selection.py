"""Rows, columns, single entries and triangles of CSR and CSC matrices."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.compressed import check_count, lines_of, search, take
from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.format import Matrix, wrap
from jaxsparse._src.core.indexing import zero_unless
from jaxsparse._src.core.residence import host_or_jit, namespace, on_host
from jaxsparse._src.core.subscripts import Pick, is_whole
from jaxsparse._src.formats.csr import host_algebra
from jaxsparse._src.formats.csr.assemble import Entries
from jaxsparse._src.formats.csr.operations import computed, oriented
from jaxsparse._src.formats.csr.pattern import CsrPattern


def select(matrix: Matrix, rows: Pick, columns: Pick) -> Any:
    """Indexes the last two axes as NumPy does. The result is dense unless it is a matrix."""
    shapes = [None if isinstance(pick, range) else pick.shape for pick in (rows, columns)]
    outer = (
        None not in shapes and rows.shape[1:] == (1,) and columns.shape[:-1] in ((), (1,)) and columns.ndim
    )
    if None not in shapes and not outer:
        try:
            jnp.broadcast_shapes(rows.shape, columns.shape)
        except ValueError:
            raise IndexError(f"indices of shapes {rows.shape} and {columns.shape} do not broadcast") from None
        matrix._check()
        return _at_positions(matrix, rows, columns)
    if not outer and any(len(shape or ()) > 1 for shape in shapes):
        raise IndexError(f"beside a slice, {matrix} takes a list of indices, and no array of more dimensions")
    # The lines go first, which is cheap, and leaves less for the other axis.
    for axis in (-1, -2) if matrix.pattern.transposed else (-2, -1):
        pick = (rows, columns)[axis]
        if not is_whole(pick, matrix.shape[axis]):
            matrix = along(matrix, pick if isinstance(pick, range) else pick.reshape(-1), axis)
    return matrix.to_dense().squeeze(shapes.index(()) - 2) if () in shapes else matrix


def along(matrix: Matrix, pick: Pick, axis: int, nse: Any = None) -> Matrix:
    """Takes a range or a list of rows, for the axis -2, or of columns."""

    def pick_from(matrix: Matrix) -> Matrix:
        by_column = matrix.pattern.transposed
        if isinstance(pick, range) and by_column != (axis == -1):
            return _slice_across(matrix, pick, axis)
        picked = (
            np.arange(pick.start, pick.stop, pick.step, dtype=np.int32) if isinstance(pick, range) else pick
        )
        taken = _take_lines(oriented(matrix, axis == -1), picked, nse)
        if by_column == (axis == -1) or on_host(taken.pattern):
            return oriented(taken, by_column)
        result, overflows = oriented(taken, by_column), taken.indptr[..., -1] > taken.nse
        return result._failed(overflows, f"{taken} cannot be checked to hold its entries")

    return computed(pick_from, [matrix], "take", nse)


def triangle(matrix: Matrix, k: int, lower: bool) -> Matrix:
    k = min(max(k, -matrix.shape[-2]), matrix.shape[-1])

    def keep(matrix: Matrix) -> Matrix:
        entries = Entries.of(matrix)
        offsets = entries.columns - entries.rows
        return entries.only(offsets <= k if lower else offsets >= k).assembled(
            matrix.pattern.shape, matrix.pattern.transposed
        )

    return computed(keep, [matrix], "tril" if lower else "triu")


def _slice_across(matrix: Matrix, pick: range, axis: int) -> Matrix:
    entries, shape = Entries.of(matrix), list(matrix.pattern.shape)
    start, step = pick.start if pick else 0, pick.step if len(pick) > 1 else 1
    place, rest = divmod(entries[axis + 2] - start, step)
    shape[axis] = len(pick)
    entries = entries._replace(**{Entries._fields[axis + 2]: place})
    kept = entries.only((rest == 0) & (place >= 0) & (place < len(pick)))
    return kept.assembled((shape[0], shape[1]), matrix.pattern.transposed)


def _take_lines(matrix: Matrix, picked: Any, nse: int | None) -> Matrix:
    xp, pattern = namespace(matrix.pattern, picked), matrix.pattern
    starts = take(pattern.indptr, picked)
    lengths = take(pattern.indptr[..., 1:], picked) - starts
    if xp is np:
        check_count(nse := int(lengths.sum(-1, dtype=np.int64).max(initial=0)))
        indptr: Any = np.zeros((*lengths.shape[:-1], len(picked) + 1), np.int32)
        lengths.cumsum(-1, out=indptr[..., 1:])
        if host_algebra.takes(matrix):
            return host_algebra.take_lines(matrix, picked, indptr)
    else:
        nse = _bound(matrix, picked) if nse is None else nse
        ends = jnp.cumulative_sum(lengths.astype(jnp.uint32), axis=-1, include_initial=True)
        # A sum can wrap only after one has passed the capacity.
        indptr = jax.lax.cummax(jnp.minimum(ends, min(nse + 1, 2**31 - 1)), ends.ndim - 1).astype(jnp.int32)
    return _copy_lines(matrix, starts, indptr, nse)


def _bound(matrix: Matrix, picked: Any) -> int:
    if on_host(picked) or len(picked) < 2:
        most = int(np.unique_counts(picked).counts.max(initial=0)) if on_host(picked) else len(picked)
        check_count(most * matrix.nse)
        return most * matrix.nse
    raise TypeError(
        f"cannot count the entries that traced indices pick from {matrix}. "
        "Use jaxsparse.take(a, indices, axis, nse=...), or give constant indices as a list or a NumPy array."
    )


def _copy_lines(matrix: Matrix, starts: Any, indptr: Any, nse: int) -> Matrix:
    pattern, sources = _sources(matrix.pattern, starts, indptr, nse)
    return wrap(pattern.cleared(take(matrix.values, sources)), pattern)


@host_or_jit(3)
def _sources(pattern: CsrPattern, starts: Any, indptr: Any, nse: int) -> tuple[CsrPattern, Any]:
    """Returns the new pattern, and the old entry that each new one is."""
    lines = lines_of(indptr, nse)
    sources = take(starts - indptr[..., :-1], lines) + namespace(indptr).arange(nse, dtype=np.int32)
    indices = zero_unless(lines < starts.shape[-1], take(pattern.indices, sources))
    return CsrPattern(
        indices=indices, indptr=indptr, columns=pattern.columns, transposed=pattern.transposed
    ), sources


@jax.jit
def _at_positions(matrix: Matrix, rows: jax.Array, columns: jax.Array) -> jax.Array:
    rows, columns = jnp.broadcast_arrays(rows, columns)[:: -1 if matrix.pattern.transposed else 1]
    found = jnp.zeros((*matrix.shape[:-2], rows.size), matrix.dtype)
    if matrix.nse and found.size:
        look_up = functools.partial(_look_up, rows.ravel(), columns.ravel())
        found = matrix.pattern.over_batch(look_up, matrix.ndim - 2, matrix.values)
    return spoil(found, matrix.pattern.broken()).reshape(*matrix.shape[:-2], *rows.shape)


def _look_up(rows: jax.Array, columns: jax.Array, pattern: CsrPattern, values: jax.Array) -> jax.Array:
    place, found = search(pattern, rows, columns)
    repeats = found & (search(pattern, rows, columns + 1)[0] > place + 1)
    picked = jax.lax.cond(
        repeats.any(), lambda: take(pattern.totalled(values), place), lambda: take(values, place)
    )
    return zero_unless(found, picked)
