"""The dense product that some routes run on an expanded matrix."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dtypes
from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.epilogue import EpilogueArgs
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


def matmul(
    x: jax.Array,
    values: jax.Array,
    expand: Callable[[jax.Array], jax.Array],
    broken: Callable[[], jax.Array],
    epilogue_args: EpilogueArgs,
    product: Product,
    platform: str | None,
    transposed: bool,
) -> jax.Array:
    """Multiplies x, whose features are last, by the expanded values or their transpose, and applies the epilogue."""
    if x.dtype == jnp.float8_e4m3fn:
        x = x.astype(jnp.bfloat16)  # which keeps XLA's sums in float32
    dense = expand(values.astype(x.dtype))
    contracted = (x.ndim - 1,), (dense.ndim - 1 if transposed else dense.ndim - 2,)
    exact = bool(epilogue_args.present()) or product.activation is not None
    y = dot(x, dense, contracted, dense.ndim - 2, product, platform, exact)
    if jnp.issubdtype(y.dtype, jnp.integer):  # so the expanded matrix had no NaN to show a broken pattern
        y = spoil(epilogue_args.as_floats(y, product.dtype), broken())
    return epilogue_args.finish(y, -1, product.activation, product.dtype)


def outer(a: jax.Array, b: jax.Array, batch_ndim: int, product: Product, platform: str | None) -> jax.Array:
    """Computes all of `a.T @ b`, from which a sampled product then gathers."""
    a, b = jnp.moveaxis(a, product.axes[0], -1), jnp.moveaxis(b, product.axes[1], -1)
    tokens = tuple(range(batch_ndim, a.ndim - 1))
    return dot(a, b, (tokens, tokens), batch_ndim, product, platform, exact=False).astype(product.dtype)
