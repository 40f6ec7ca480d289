"""SciPy's and JAX's own sparse matrices, in whichever of our formats is nearest."""

import sys
from typing import Any

import jax.numpy as jnp
import scipy.sparse

from jaxsparse._src.core.compressed import take
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.formats.block.matrix import BlockSparse
from jaxsparse._src.formats.csr.matrix import CSC, CSR


def from_foreign(obj: Any) -> SparseMatrix | None:
    """Converts a SciPy matrix, a BCOO or a BCSR, and returns None for anything else."""
    theirs = sys.modules.get("jax.experimental.sparse")  # whoever holds one of its matrices has imported it
    in_jax = theirs is not None and isinstance(obj, theirs.BCOO | theirs.BCSR)
    if not in_jax and not scipy.sparse.issparse(obj):
        return None
    if obj.ndim < 2 or (obj.ndim > 2 and not in_jax):
        raise ValueError(f"asarray needs a matrix, not a {type(obj).__name__} of shape {obj.shape}")
    return _from_jax(obj, theirs) if in_jax else _from_scipy(obj)


def _from_scipy(obj: Any) -> SparseMatrix:
    compressed: dict[str, Any] = {"csr": CSR.from_arrays, "csc": CSC.from_arrays, "bsr": BlockSparse.from_bsr}
    if obj.format in compressed:
        return compressed[obj.format](obj.data, obj.indices, obj.indptr, obj.shape)
    obj = obj.tocoo()
    return CSR.from_coo(obj.row, obj.col, obj.data, obj.shape)


def _from_jax(obj: Any, theirs: Any) -> CSR:
    """Converts a BCOO or a BCSR. Their batch dimensions may broadcast, and a BCOO pads with indices past the end."""
    if isinstance(obj, theirs.BCSR) and obj.n_dense:
        obj = obj.to_bcoo()
    if isinstance(obj, theirs.BCOO):
        obj = obj.update_layout(n_batch=obj.ndim - 2, n_dense=0, on_inefficient=None)
    *batch, height, width = obj.shape
    values = jnp.broadcast_to(obj.data, (*batch, obj.nse))
    if isinstance(obj, theirs.BCSR):
        indices, indptr = (
            jnp.broadcast_to(index, (*batch, index.shape[-1])) for index in (obj.indices, obj.indptr)
        )
        return CSR.from_arrays(values, indices, indptr, obj.shape)
    rows, columns = jnp.unstack(obj.indices, axis=-1)
    live = (rows < height) & (columns < width)
    order = jnp.argsort(~live, stable=True)
    rows, columns, values = (take(array, order) for array in (rows, columns, values))
    return CSR.from_coo(rows, columns, values, obj.shape, count=live.sum(-1))
