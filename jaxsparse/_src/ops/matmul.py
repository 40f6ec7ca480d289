"""The public product."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.dot import BACKENDS, dot
from jaxsparse._src.core.epilogue import ACTIVATIONS
from jaxsparse._src.core.matrix import SparseMatrix, dense_operand


def matmul(
    a: SparseMatrix | ArrayLike,
    b: SparseMatrix | ArrayLike,
    *,
    bias: ArrayLike | None = None,
    activation: str | None = None,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`activation(a @ b + bias)`, where one of `a` and `b` is sparse.

    Vectors, broadcasting and promotion follow `jnp.matmul`, but int8 operands give int32. Sums are kept in at
    least float32. Works under `jit`, `vmap`, `grad` and `jvp`; only stored values get a gradient.

    Args:
        a: The left operand.
        b: The right operand.
        bias: Broadcasts to the result, whose dtype it does not change. One number per output feature is
            added inside the kernel.
        activation: `"relu"`, `"gelu"` (the tanh form, as in JAX), `"gelu_exact"` or `"silu"`.
        precision: As in `jnp.matmul`. Our kernels always use every bit of their operands.
        preferred_element_type: The result's dtype.
        backend: None for the fastest; `"xla"` for the reference; `"native"` for our kernels or an error;
            `"portable"` for those of them that need no more than sm_80 or a baseline CPU.

    Example:
        >>> import jax.numpy as jnp, jaxsparse
        >>> w = jaxsparse.SemiSparse.from_dense(jnp.eye(2))
        >>> jaxsparse.matmul(jnp.array([1.0, -3.0]), w, bias=jnp.ones(2), activation="relu").tolist()
        [2.0, 0.0]
    """
    if isinstance(a, SparseMatrix):
        matrix, x = a, dense_operand(a, b)
    elif isinstance(b, SparseMatrix):
        matrix, x = b, dense_operand(b, a)
    else:
        raise TypeError(
            f"matmul needs one sparse operand, but got {describe(a)} and {describe(b)}. Use jnp.matmul."
        )
    for name, value, choices in (
        ("activation", activation, tuple(ACTIVATIONS)),
        ("backend", backend, BACKENDS),
    ):
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    result_dtype = preferred_element_type
    return dot(
        matrix,
        x,
        None if bias is None else jnp.asarray(bias),
        sparse_first=matrix is a,
        activation=activation,
        precision=tuple(precision) if isinstance(precision, list) else precision,
        result_dtype=None if result_dtype is None else jax.dtypes.canonicalize_dtype(result_dtype),
        backend=backend,
    )
