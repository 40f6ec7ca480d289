"""Translates `jnp.matmul`'s conventions to those of the sampled product (SDDMM)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core import products
from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.dot import choose_dtypes, plan
from jaxsparse._src.core.pattern import Pattern


@functools.partial(jax.jit, inline=True, static_argnames=("least", "precision", "result_dtype", "backend"))
def sample(
    a: jax.Array,
    b: jax.Array,
    pattern: Pattern,
    *,
    least: tuple[int, ...],
    precision: Any,
    result_dtype: jnp.dtype | None,
    backend: str | None,
) -> jax.Array:
    """Returns the values of `a @ b` at the pattern. Their batch covers `least`, which the pattern's starts."""
    operands = f"{describe(a)} @ {describe(b)} at {pattern}"
    if problem := pattern.problem():
        raise TypeError(f"cannot compute {operands}: {problem}")
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2] or (a.shape[-2], b.shape[-1]) != pattern.shape:
        rows, columns = pattern.shape
        raise TypeError(f"cannot compute {operands}: it needs [..., {rows}, depth] @ [..., depth, {columns}]")
    try:
        batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2], least)
    except (TypeError, ValueError):
        raise ValueError(f"cannot compute {operands}: their batch dimensions do not broadcast") from None
    new = range(len(batch) - len(least) if pattern.batch_shape else 0)
    index = [jnp.expand_dims(leaf, new) for leaf in jax.tree.leaves(pattern)]
    dtype, result_dtype = choose_dtypes(a, b, result_dtype, operands)
    a, b = (jnp.broadcast_to(array.astype(dtype), (*batch, *array.shape[-2:])) for array in (a, b))
    (a, b), axes = ((b, a), (-1, -2)) if pattern.transposed else ((a, b), (-2, -1))
    product = plan(pattern, axes, dtype, result_dtype, precision, backend, operands)
    return products.sampled(a, b, index, product, len(batch)).astype(result_dtype)
