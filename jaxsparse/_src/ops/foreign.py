"""SciPy's and JAX's own sparse matrices, in whichever of our formats is nearest."""

import sys
from typing import Any

import scipy.sparse

from jaxsparse._src.core.compressed import take
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.residence import fetched, namespace
from jaxsparse._src.formats.block.matrix import BlockSparse
from jaxsparse._src.formats.csr.matrix import CSC, CSR


def from_foreign(obj: Any) -> SparseMatrix | None:
    """Converts a matrix of SciPy's or of `jax.experimental.sparse`, and returns None for anything else."""
    theirs = sys.modules.get("jax.experimental.sparse")  # whoever holds one of its matrices has imported it
    in_jax = theirs is not None and isinstance(obj, theirs.JAXSparse)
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


def _from_jax(obj: Any, theirs: Any) -> SparseMatrix:
    """The batch dimensions of a BCOO or a BCSR may broadcast, and a BCOO pads with indices past the end."""
    if isinstance(obj, theirs.COO):
        return CSR.from_coo(obj.row, obj.col, obj.data, obj.shape)
    if isinstance(obj, theirs.CSR | theirs.CSC):
        return (CSR if isinstance(obj, theirs.CSR) else CSC).from_arrays(
            obj.data, obj.indices, obj.indptr, obj.shape
        )
    if isinstance(obj, theirs.BCSR) and obj.n_dense:
        obj = obj.to_bcoo()
    if isinstance(obj, theirs.BCOO) and (obj.n_sparse != 2 or obj.n_dense):
        obj = obj.update_layout(n_batch=obj.ndim - 2, n_dense=0, on_inefficient=None)
    *batch, height, width = obj.shape

    def spread(array: Any) -> Any:
        return namespace(array).broadcast_to(array, (*batch, array.shape[-1]))

    values, indices = spread(fetched(obj.data)), fetched(obj.indices)
    if isinstance(obj, theirs.BCSR):
        return CSR.from_arrays(values, spread(indices), spread(fetched(obj.indptr)), obj.shape)
    rows, columns = indices[..., 0], indices[..., 1]
    live = (rows < height) & (columns < width)
    order = namespace(live).argsort(~live, stable=True)
    rows, columns, values = (take(array, order) for array in (rows, columns, values))
    return CSR.from_coo(rows, columns, values, obj.shape, count=live.sum(-1))
