"""Conversion to SciPy's and JAX's own sparse matrices."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.dtypes import acc_dtype
from jaxsparse._src.core.format import FORMATS, Matrix, wrap


def to_scipy(matrix: Matrix) -> scipy.sparse.csr_array:
    if matrix.ndim > 2:
        raise ValueError(f"to_scipy takes a single matrix, not the batch {matrix}")
    *lists, live = map(np.asarray, matrix.to_coo(return_mask=True))
    rows, columns, values = (array[live] for array in lists)
    if jnp.issubdtype(matrix.dtype, jnp.floating):
        values = values.astype(acc_dtype(matrix.dtype))
    return scipy.sparse.csr_array((values, (rows, columns)), shape=matrix.shape)


def to_bcoo(matrix: Matrix) -> Any:
    from jax.experimental import sparse  # which takes long to import

    matrix = matrix._plain()
    rows, columns, values = matrix.to_coo()
    live = wrap(jnp.ones(matrix.values.shape, jnp.float32), matrix.pattern).to_coo()[2] != 0
    indices = jnp.where(
        live[..., None], jnp.stack([rows, columns], -1), jnp.array(matrix.shape[-2:], jnp.int32)
    )
    return sparse.BCOO((values, indices), shape=matrix.shape)


def to_bcsr(matrix: Matrix) -> Any:
    from jax.experimental import sparse

    matrix._check()
    convert: Any = FORMATS["csr"].variants["csr"].convert
    by_row = convert(matrix._plain())
    pattern = by_row.pattern.bare().broadcast_to(matrix.shape[:-2])
    values = spoil(pattern.cleared(jnp.asarray(by_row.values)), matrix.pattern.broken())
    indices = jnp.where(pattern.live(values.ndim), pattern.indices, pattern.columns)
    return sparse.BCSR((values, indices, jnp.maximum(pattern.indptr, 0)), shape=matrix.shape)
