"""The dense product that some routes run on an expanded matrix."""

import math

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dtypes
from jaxsparse._src.core.kernels import Product

# XLA runs a dense product as a GEMM if both sides of its result are at least this long.
_GEMM_SIDE = 64


def dot(
    a: jax.Array,
    b: jax.Array,
    contracted: tuple[tuple[int, ...], tuple[int, ...]],
    batch_ndim: int,
    product: Product,
    platform: str | None,
    exact: bool,
) -> jax.Array:
    """Computes a `dot_general` that accumulates in at least float32, and leaves the result unrounded if `exact`."""
    acc = dtypes.acc_dtype(a.dtype)
    # XLA's int8 GPU product has given wrong answers on small shapes.
    if jnp.issubdtype(acc, jnp.integer):
        a, b = a.astype(acc), b.astype(acc)
    # A GPU's GEMM sums in float32 unasked, and rounds for free. A thin product is no GEMM: XLA rounds each term.
    sides = [
        math.prod(size for i, size in enumerate(array.shape) if i >= batch_ndim and i not in summed)
        for array, summed in zip((a, b), contracted, strict=True)
    ]
    rounded = platform == "cuda" and not exact and a.dtype == product.dtype and min(sides) >= _GEMM_SIDE
    batch = tuple(range(batch_ndim))
    return jax.lax.dot_general(
        a,
        b,
        (contracted, (batch, batch)),
        precision=product.precision,
        preferred_element_type=a.dtype if rounded else acc,
    )
