"""The public products."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.epilogue import ACTIVATIONS
from jaxsparse._src.core.format import wrap
from jaxsparse._src.core.matrix import DENSE, SPARSE_PRODUCT, SparseMatrix, dense_operand
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.sample import sample
from jaxsparse._src.core.validity import ensure_valid
from jaxsparse._src.formats.csr.product import multiply
from jaxsparse._src.ops.panels import as_matrix


def matmul(
    a: SparseMatrix | ArrayLike,
    b: SparseMatrix | ArrayLike,
    *,
    bias: ArrayLike | None = None,
    activation: str | None = None,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    backend: str | None = None,
    nse: int | None = None,
) -> Any:
    """Computes `activation(a @ b + bias)`, where one of `a` and `b` is sparse (SpMM).

    If both are `CSR` or `CSC`, so is the result (SpGEMM), and there is no bias, activation or backend.

    Vectors, broadcasting and promotion follow `jnp.matmul`, but int8 operands give int32. Sums are kept in at
    least float32. Works under `jit`, `vmap`, `grad` and `jvp`; only stored values get a gradient.

    Args:
        a: The left operand.
        b: The right operand.
        bias: Broadcasts to the result, whose dtype it does not change. One number per output feature is
            added inside the kernel.
        activation: `"relu"`, `"gelu"` (the tanh form, as in JAX), `"gelu_exact"` or `"silu"`.
        precision: As in `jnp.matmul`. Our kernels use every bit of their operands, and only the default
            lets fp8 times fp8 keep shorter sums.
        preferred_element_type: The result's dtype.
        backend: None for the fastest; `"xla"` for the reference; `"native"` for our kernels or an error;
            `"portable"` for those of them that need no more than sm_80 or a baseline CPU.
        nse: The capacity of a sparse result, which traced patterns need. If it is too small, concrete ones raise
            `ValueError`, and traced ones give NaN.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> w = jaxsparse.SemiSparse.from_dense(jnp.eye(2))
        >>> jaxsparse.matmul(jnp.array([1.0, -3.0]), w, bias=jnp.ones(2), activation="relu").tolist()
        [2.0, 0.0]
    """
    a, b = as_matrix(a), as_matrix(b)
    if isinstance(a, SparseMatrix) and isinstance(b, SparseMatrix):
        if bias is not None or activation or backend:
            raise TypeError(f"{SPARSE_PRODUCT} takes no bias, activation or backend")
        dtype = static_options(precision, preferred_element_type, None)["result_dtype"]
        return multiply(a._algebra(SPARSE_PRODUCT), b._algebra(SPARSE_PRODUCT), nse, dtype)
    if nse is not None:
        raise TypeError(f"matmul takes nse only for {SPARSE_PRODUCT}")
    if isinstance(a, SparseMatrix):
        matrix, x = a, dense_operand(a, b)
    elif isinstance(b, SparseMatrix):
        matrix, x = b, dense_operand(b, a)
    else:
        raise TypeError(
            f"matmul needs one sparse operand, but got {describe(a)} and {describe(b)}. Use jnp.matmul."
        )
    if activation not in tuple(ACTIVATIONS):
        raise ValueError(f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}, not {activation!r}")
    return matrix._dot(
        x,
        None if bias is None else jnp.asarray(bias),
        sparse_first=matrix is a,
        activation=activation,
        **static_options(precision, preferred_element_type, backend),
    )


def sampled_matmul(
    a: ArrayLike,
    b: ArrayLike,
    pattern: SparseMatrix | Pattern,
    *,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    backend: str | None = None,
) -> SparseMatrix:
    """Computes the entries of `a @ b` at a pattern (SDDMM). Works under `jit`, `vmap`, `grad` and `jvp`.

    Args:
        a: Array of shape `[..., rows, inner]`.
        b: Array of shape `[..., inner, columns]`.
        pattern: A matrix, whose values are ignored and whose batch dimensions broadcast as in `jnp.matmul`;
            or a `matrix.pattern`, whose batch dimensions start those of the result.
        precision: As in `matmul`, like `preferred_element_type` and `backend`.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> diagonal = jaxsparse.BlockSparse.from_dense(jnp.eye(2), (1, 1))
        >>> jaxsparse.sampled_matmul(jnp.ones((2, 3)), jnp.ones((3, 2)), diagonal).to_dense().tolist()
        [[3.0, 0.0], [0.0, 3.0]]
    """
    if not isinstance(pattern, SparseMatrix | Pattern):
        raise TypeError(f"sampled_matmul needs a sparse matrix or its pattern, not {describe(pattern)}")
    for operand in a, b:
        if not isinstance(operand, DENSE):
            raise TypeError(f"sampled_matmul multiplies JAX or NumPy arrays, not a {type(operand).__name__}")
    if isinstance(pattern, SparseMatrix):
        least, pattern = pattern.shape[:-2], pattern.pattern
    else:
        least = (*pattern.batch_shape, *[1] * (max(jnp.ndim(a), jnp.ndim(b)) - 2 - len(pattern.batch_shape)))
    ensure_valid(pattern, a, b)
    values = sample(a, b, pattern, least=least, **static_options(precision, preferred_element_type, backend))
    new = values.ndim - pattern.values_ndim - len(least) if pattern.batch_shape else 0
    with jax.ensure_compile_time_eval():  # so that a constant pattern stays one
        return wrap(
            values, pattern.map_index(lambda leaf: jnp.expand_dims(leaf, range(new))) if new else pattern
        )


def static_options(precision: Any, result_dtype: DTypeLike | None, backend: str | None) -> dict[str, Any]:
    """Returns the options in forms that can be hashed."""
    return {
        "precision": tuple(precision) if isinstance(precision, list) else precision,
        "result_dtype": None if result_dtype is None else jax.dtypes.canonicalize_dtype(result_dtype),
        "backend": backend,
    }
