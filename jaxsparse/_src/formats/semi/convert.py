"""Conversion to 2:4, from matrices of any format."""

import jax
import jax.numpy as jnp

from jaxsparse._src.core.arguments import is_transposed
from jaxsparse._src.core.diagnostics import eagerly
from jaxsparse._src.core.dtypes import magnitudes
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.formats.csr.convert import entries_by_row, entry_values, scatter_entries
from jaxsparse._src.formats.semi import layout
from jaxsparse._src.formats.semi.matrix import SemiSparse, checked_groups, poison_groups
from jaxsparse._src.formats.semi.pattern import SemiPattern


def to_semi(matrix: SparseMatrix, axis: int = -2) -> SemiSparse:
    transposed = is_transposed(axis, matrix, "asarray")
    with eagerly(matrix):
        result, nonzero = _in_groups(matrix.mT if transposed else matrix)
        result = poison_groups(result, checked_groups(nonzero, transposed, masked=False, caller="asarray"))
    return result.mT if transposed else result


@jax.jit
def _in_groups(matrix: SparseMatrix) -> tuple[SemiSparse, jax.Array]:
    """Returns the 2:4 matrix and a mask of its nonzeros. Each group keeps its nonzeros first, and then stored zeros."""
    entries = entries_by_row(matrix.pattern)
    values = entry_values(entries, matrix)
    rows, columns = entries.pattern.broadcast_to(values.shape[:-1]).places()
    nonzero = magnitudes(jax.lax.stop_gradient(values)) != 0
    ranks = scatter_entries(1 + nonzero.astype(jnp.uint8), (rows, columns), matrix.pattern.shape)
    pattern = SemiPattern.from_scores(ranks)
    places = layout.slots(pattern.meta, rows, columns), columns
    return SemiSparse(scatter_entries(values, places, pattern.values_shape), pattern), ranks == 2
