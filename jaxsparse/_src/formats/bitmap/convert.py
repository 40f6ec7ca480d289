"""Conversion to a bitmap, from matrices of any format."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxsparse._src.core.arguments import is_transposed
from jaxsparse._src.core.diagnostics import eagerly, is_traced
from jaxsparse._src.core.grid import in_parts
from jaxsparse._src.core.indexing import scatter
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.formats.bitmap import layout
from jaxsparse._src.formats.bitmap.matrix import Bitmap, checked, fitted
from jaxsparse._src.formats.bitmap.pattern import BitmapPattern
from jaxsparse._src.formats.csr.convert import entries_by_row, entry_values, scatter_entries
from jaxsparse._src.formats.csr.pattern import CsrPattern


def to_bitmap(matrix: SparseMatrix, nse: int | None = None, axis: int | None = None) -> Bitmap:
    """A `Bitmap` keeps its orientation unless it is given an axis, and the other formats get that of a kernel."""
    if axis is None:
        axis = -1 if isinstance(matrix, Bitmap) and matrix.pattern.transposed else -2
    if is_transposed(axis, matrix, "asarray"):
        return to_bitmap(matrix.mT, nse, -2).mT
    with eagerly(matrix.pattern):
        entries = entries_by_row(matrix.pattern)
        bits, slots = _bits_and_slots(entries.pattern)
        capacity = max(1, matrix.nse) if nse is None and is_traced(bits) else nse
        pattern = fitted(bits, matrix.shape[-2], capacity, "asarray")
    values = scatter_entries(entry_values(entries, matrix), (slots,), pattern.values_shape)
    return checked(Bitmap(values, pattern), matrix.nse, fixed_capacity=nse is not None)


@jax.jit
def _bits_and_slots(entries: CsrPattern) -> tuple[jax.Array, jax.Array]:
    """Returns the bits of entries that do not repeat, and the place of each among the values."""
    if entries.batch_shape:
        return jax.vmap(_bits_and_slots)(entries)
    (rows, columns), (k, n) = entries.places(), entries.shape
    bit = (1 << rows % layout.WORD).astype(jnp.uint16)
    bits = scatter(jnp.zeros((layout.words(k), n), jnp.uint16), (rows // layout.WORD, columns), bit, "add")
    slots = layout.slots(bits, rows, columns) if bits.size else rows
    return bits, jnp.where(rows < k, slots, -1)


def compress_like(dense: jax.Array, pattern: BitmapPattern) -> Bitmap:
    return Bitmap.from_dense(dense, pattern.nse, -1 if pattern.transposed else -2)


def common_options(patterns: Sequence[Pattern]) -> dict[str, str] | None:
    """Chooses a bitmap if any matrix is one, since that one has too many entries for CSC to pay."""
    return {"format": "bitmap"} if any(isinstance(pattern, BitmapPattern) for pattern in patterns) else None


def panels(values: jax.Array, pattern: BitmapPattern, count: int, axis: int) -> Bitmap:
    def parts(dense: jax.Array) -> jax.Array:
        return in_parts(dense, count, axis - 2)

    return Bitmap.from_dense(
        parts(pattern.expand(jnp.asarray(values))), mask=parts(pattern.expand(pattern.ones()))
    )
