"""The public aggregation of each row's neighbours, as graph networks do it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsparse._src.core.compressed import spread_over
from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.dot import check_backend, choose_dtypes, dot, name_product, result_shape
from jaxsparse._src.core.dtypes import acc_dtype
from jaxsparse._src.core.matrix import SparseMatrix, dense_operand
from jaxsparse._src.core.validity import ensure_valid
from jaxsparse._src.formats.csr.extremes import extremes
from jaxsparse._src.formats.csr.operations import oriented
from jaxsparse._src.ops.algebra import algebra_operand

_REDUCTIONS = ("sum", "mean", "max", "min")


def aggregate(a: SparseMatrix, x: ArrayLike, reduce: str = "sum", *, backend: str | None = None) -> jax.Array:
    """Reduces `a[i, j] * x[j]` over the stored entries of each row. A row that has none gives zeros.

    Shapes and dtypes follow `a @ x`, which is the sum. Works under `jit`, `vmap`, `grad` and `jvp`, and makes no array
    of entries times features. Where terms tie for a maximum or minimum, the first in its row gets the derivative.

    Args:
        a: A `CSR`, or a `CSC`, which takes a sort at each call. Edges that repeat each count.
        x: Array of shape `[..., columns, features]`, or a vector.
        reduce: `"sum"`, `"mean"`, `"max"` or `"min"`.
        backend: As in `matmul`.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> graph = jaxsparse.CSR.from_coo([0, 0, 2], [1, 2, 0], 1.0, (3, 3))
        >>> jaxsparse.aggregate(graph, jnp.array([-5.0, 2.0, 7.0]), "max").tolist()
        [7.0, 0.0, -5.0]
    """
    a = algebra_operand(a, "aggregate")
    if reduce not in _REDUCTIONS:
        raise ValueError(
            f"aggregate: reduce must be one of {', '.join(map(repr, _REDUCTIONS))}, not {reduce!r}"
        )
    check_backend(backend)
    a.__post_init__()
    ensure_valid(a.pattern, a.dtype, dense_operand(a, x))
    return _aggregate(a, x, reduce, backend)


@jax.jit(inline=True, static_argnums=(2, 3))
def _aggregate(a: Any, x: jax.Array, reduce: str, backend: str | None) -> jax.Array:
    if reduce == "sum":
        return dot(a.values, a.pattern, x, sparse_first=True, backend=backend)
    name = name_product(a, x, True)
    shape, (_, dtype) = (
        result_shape(a.values, a.pattern, x, True, name),
        choose_dtypes(a.values, x, None, name),
    )
    if reduce == "mean":
        dtype = jax.eval_shape(jnp.mean, jax.ShapeDtypeStruct((1,), dtype)).dtype
        sums = dot(a.values, a.pattern, x, sparse_first=True, result_dtype=acc_dtype(dtype), backend=backend)
        counts = spread_over(jnp.diff(oriented(a, False).indptr), a.ndim - 1).clip(1).astype(sums.dtype)
        counts = counts if x.ndim == 1 else counts[..., None]
        return (sums / jnp.expand_dims(counts, range(sums.ndim - counts.ndim))).astype(dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"aggregate: {reduce} needs real terms, but {name} gives {dtype}")
    if backend in ("native", "portable") and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"aggregate: backend={backend!r} has no kernel for {dtype}")
    batch = shape[: -min(2, x.ndim)]
    a, x = oriented(a, False)._broadcast(batch), x[:, None] if x.ndim == 1 else x
    if 0 in (a.nse, *a.shape, *x.shape):
        return spoil(jnp.zeros(shape, dtype), a.pattern.broken())
    x = jnp.broadcast_to(x.astype(acc_dtype(dtype)), (*batch, *x.shape[-2:]))
    return extremes(a.values.astype(x.dtype), a.pattern, x, reduce, backend).astype(dtype).reshape(shape)
