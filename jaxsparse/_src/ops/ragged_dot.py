"""The public product of rows in groups with a stack of matrices, such as the experts of a mixture."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxsparse._src.core import dtypes, ragged_products
from jaxsparse._src.core.diagnostics import describe, first_true, is_traced
from jaxsparse._src.core.dot import choose_dtypes, plan
from jaxsparse._src.core.matrix import SparseMatrix, dense_operand
from jaxsparse._src.ops.matmul import static_options
from jaxsparse._src.ops.panels import as_matrix
from jaxsparse._src.quant.ragged import ragged_operands
from jaxsparse._src.quant.scheme import scheme_of


def ragged_dot(
    x: ArrayLike,
    w: SparseMatrix,
    group_sizes: ArrayLike,
    *,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Multiplies each group of consecutive rows by its own matrix, as `jax.lax.ragged_dot` does.

    Rows past the last group give zeros, and a matrix with no rows is not read. The sizes may be traced, so they
    change with no recompiling. Works under `jit`, `vmap`, `grad` and `jvp`; only stored values get a gradient.

    Args:
        x: Array of shape `[m, k]`, whose rows are sorted by group.
        w: A stack `[groups, k, n]` in any format, which may be quantised.
        group_sizes: How many rows each matrix takes, as integers `[groups]`.
        precision: As in `matmul`, like `preferred_element_type` and `backend`.

    Raises:
        ValueError: A size is negative, or they sum to more than `m`. If they are traced, all of the result is NaN
            instead.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> w = jaxsparse.SemiSparse.from_dense(jnp.stack([jnp.eye(2), 10 * jnp.eye(2)]))
        >>> jaxsparse.ragged_dot(jnp.ones((4, 2)), w, jnp.array([1, 2])).tolist()
        [[1.0, 1.0], [10.0, 10.0], [10.0, 10.0], [0.0, 0.0]]
    """
    if not isinstance(w := as_matrix(w), SparseMatrix):
        raise TypeError(
            f"ragged_dot needs a stack of sparse matrices as w, not {describe(w)}. Use jax.lax.ragged_dot."
        )
    w._in_order()._check()
    x = dense_operand(w, x)
    if w.ndim != 3 or np.ndim(x) != 2 or x.shape[1] != w.shape[1]:
        hint = " Did you mean its transpose, .mT?" if w.ndim == 3 and np.shape(x)[1:] == w.shape[2:] else ""
        raise TypeError(f"ragged_dot takes x[m, k] and w[groups, k, n], not {describe(x)} and {w}.{hint}")
    sizes = _as_sizes(group_sizes, w.shape[0], len(x))
    y = _ragged_dot(x, w._as_saved(), sizes, **static_options(precision, preferred_element_type, backend))
    if is_traced(sizes) and not jnp.issubdtype(y.dtype, jnp.inexact):
        raise TypeError(
            f"ragged_dot cannot check traced sizes, and {y.dtype} has no NaN to mark a failure with. "
            "Pass a float as preferred_element_type."
        )
    return y


def _as_sizes(given: Any, groups: int, rows: int) -> Any:
    """Returns the sizes in int32, and checks those that can be read."""
    traced = is_traced(*jax.tree.leaves(given))
    sizes = jnp.asarray(given) if traced or isinstance(given, jax.Array) else np.asarray(given)
    if sizes.shape != (groups,) or (groups and not jnp.issubdtype(sizes.dtype, jnp.integer)):
        raise TypeError(
            f"ragged_dot: group_sizes must be {groups} integers, one for each matrix, not {describe(sizes)}"
        )
    if traced or not getattr(sizes, "is_fully_addressable", True):
        if jnp.iinfo(sizes.dtype).max > jnp.iinfo(jnp.int32).max:
            sizes = jnp.where((sizes < 0) | (sizes > rows), -1, sizes.astype(jnp.int32))
        return sizes.astype(jnp.int32)
    on_host = np.asarray(sizes)
    if (on_host < 0).any():
        (group,) = first_true(on_host < 0)
        raise ValueError(f"ragged_dot: group_sizes[{group}] is {on_host[group]}, but no size can be negative")
    if (total := sum(on_host.tolist())) > rows:
        raise ValueError(f"ragged_dot: group_sizes sum to {total}, but x has {rows} rows")
    return sizes if sizes.dtype == np.int32 else on_host.astype(np.int32)


@jax.jit(inline=True, static_argnames=("precision", "result_dtype", "backend"))
def _ragged_dot(
    x: jax.Array,
    w: Any,
    sizes: jax.Array,
    *,
    precision: Any,
    result_dtype: jnp.dtype | None,
    backend: str | None,
) -> jax.Array:
    operands = f"ragged_dot({describe(x)}, {w})"
    if scheme_of(w):
        x, values, pattern, finish = ragged_operands(x, w, sizes, backend, operands)
        dtype, result_dtype = choose_dtypes(x, x, result_dtype, operands)
    else:
        values, pattern, finish = w.values, w.pattern, None
        dtype, result_dtype = choose_dtypes(values, x, result_dtype, operands)
    if dtype in dtypes.EIGHT_BIT and result_dtype in dtypes.FLOATS:
        dtype = jnp.dtype(jnp.bfloat16)  # which holds them exactly
    if not (
        dtypes.weight_only(dtype, values.dtype)
        or (values.dtype in dtypes.FLOATS and values.dtype.itemsize < dtype.itemsize)
    ):
        values = values.astype(dtype)  # the others are widened on chip, or one matrix at a time
    wanted = dtypes.acc_dtype(result_dtype) if finish else result_dtype
    product = plan(pattern, (-1, -1), dtype, wanted, precision, backend, operands)
    y = ragged_products.matmul(x.astype(dtype), values, pattern, sizes, product, pattern.transposed)
    return (finish(y) if finish else y).astype(result_dtype)
