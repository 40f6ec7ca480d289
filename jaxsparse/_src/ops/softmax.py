"""The public softmax."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.arguments import is_transposed
from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.dot import check_backend
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.formats.csr import rowwise


def softmax(s: SparseMatrix, axis: int = -1, *, backend: str | None = None) -> Any:
    """Computes the softmax of each row's stored entries, at the same pattern. Entries that are not stored stay zero.

    An entry of -inf gets zero, and so does all of a row that holds nothing else. Works under `jit`, `vmap`, `grad`
    and `jvp`, and keeps only its result for the backward pass.

    Args:
        s: A real matrix of any format. Integers give float32.
        axis: -2 for the softmax of each column.
        backend: As in `matmul`.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> s = jaxsparse.CSR.from_dense(jnp.array([[7.0, 0.0, 7.0], [0.0, 0.0, 0.0]]))
        >>> jaxsparse.softmax(s).to_dense().tolist()
        [[0.5, 0.0, 0.5], [0.0, 0.0, 0.0]]
    """
    if not isinstance(s, SparseMatrix):
        raise TypeError(f"softmax needs a sparse matrix, not {describe(s)}. Use jax.nn.softmax.")
    s = s._plain()
    s._check()
    if jnp.issubdtype(s.dtype, jnp.complexfloating):
        raise TypeError(f"softmax needs real values, not {s}")
    check_backend(backend)
    pattern = s.pattern if is_transposed(axis, s, "softmax") else s.pattern.flipped()
    return s.with_values(_softmax(s.values, pattern, backend))


@functools.partial(jax.jit, inline=True, static_argnums=2)
def _softmax(values: jax.Array, pattern: Pattern, backend: str | None) -> jax.Array:
    dtype = values.dtype if jnp.issubdtype(values.dtype, jnp.floating) else jnp.dtype(jnp.float32)
    if 0 in (*values.shape, *pattern.shape):
        return jnp.zeros(values.shape, dtype)
    wide = values.astype(dtype if dtype.itemsize > 1 else jnp.float32)  # some 8-bit floats have no -inf
    return pattern.along_rows(functools.partial(rowwise.softmax, backend=backend), wide).astype(dtype)
