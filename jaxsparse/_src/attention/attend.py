"""The public attention: its checks, and its two routes."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsparse._src.attention import fused
from jaxsparse._src.attention.mask import AttentionMask, broadcasts
from jaxsparse._src.core.diagnostics import describe, eagerly
from jaxsparse._src.core.dot import check_backend
from jaxsparse._src.core.dtypes import acc_dtype, magnitudes
from jaxsparse._src.core.matrix import DENSE, SparseMatrix
from jaxsparse._src.core.sharding import if_explicit, replicate
from jaxsparse._src.ops.convert import asarray
from jaxsparse._src.ops.matmul import matmul, sampled_matmul
from jaxsparse._src.ops.softmax import softmax

Mask = AttentionMask | SparseMatrix


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: Mask,
    *,
    scale: ArrayLike | None = None,
    precision: Any = None,
    backend: str | None = None,
) -> jax.Array:
    """Computes `jax.nn.dot_product_attention` with this mask, at a cost that follows the entries that it allows.

    A query that may see nothing gives zeros, and zero gradients.

    Args:
        q: `[..., queries, heads, head_dim]`.
        k: `[..., keys, key_heads, head_dim]`. Each key head serves `heads // key_heads` consecutive heads.
        v: Shaped like `k`, but its `head_dim` may differ.
        mask: `[..., queries, keys]`, whose other dimensions broadcast to `[..., heads]`. An `AttentionMask` runs fused,
            under `jit`, `vmap` and `grad`. A sparse matrix allows its nonzeros, and takes every transform.
        scale: Multiplies the scores. The default is `1 / sqrt(head_dim)`.
        precision: As in `matmul`, like `backend`.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> q = k = jnp.zeros((3, 1, 1))
        >>> v = jnp.array([2.0, 4.0, 9.0]).reshape(3, 1, 1)
        >>> jaxsparse.attention(q, k, v, jaxsparse.AttentionMask.causal((3, 3))).ravel().tolist()
        [2.0, 3.0, 5.0]
    """
    return attend(q, k, v, mask, None, scale, precision, backend)


def attend(
    q: Any,
    k: Any,
    v: Any,
    mask: Mask,
    also: jax.Array | None,
    scale: Any,
    precision: Any,
    backend: str | None,
) -> jax.Array:
    """Computes attention. `also` is a second, dense mask, which broadcasts to `[..., heads, queries, keys]`."""
    q, k, v = _checked(q, k, v, mask)
    check_backend(backend)
    if scale is None:
        scale = 1 / math.sqrt(max(1, q.shape[-1]))
    elif jnp.shape(scale) != () or jnp.iscomplexobj(scale):
        raise TypeError(f"attention: scale must be one real number, not {describe(jnp.asarray(scale))}")
    if 0 in (*q.shape[:-1], *v.shape):
        return jnp.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)
    if q.shape[-1] == 0:
        q, k = (jnp.zeros((*array.shape[:-1], 1), q.dtype) for array in (q, k))
    precision = tuple(precision) if isinstance(precision, list) else precision
    precision = jax.default_matmul_precision.value if precision is None else precision
    if isinstance(mask, SparseMatrix):
        with eagerly(mask):
            mask = asarray(mask._plain(), "csr")
        return _by_entries(q, k, v, mask, also, scale, precision, backend)
    if also is not None:
        with eagerly(also):
            mask &= AttentionMask.from_dense(jnp.broadcast_to(also, also.shape[:-2] + mask.sides))
    if not (isinstance(scale, numbers.Real) and 1e-30 < float(scale) < 1e30):
        wide = acc_dtype(q.dtype)
        q, scale = (q.astype(wide) * jnp.asarray(scale, wide)).astype(q.dtype), 1
    return _by_tiles(q, k, v, mask, fused.Options(float(scale), precision, backend))


def _checked(q: Any, k: Any, v: Any, mask: Any) -> list[jax.Array]:
    if not all(isinstance(array, DENSE) for array in (q, k, v)):
        raise TypeError(
            f"attention: q, k and v must be arrays, not {', '.join(type(x).__name__ for x in (q, k, v))}"
        )
    got = f"Got q {describe(q)}, k {describe(k)} and v {describe(v)}."
    if not all(jnp.issubdtype(array.dtype, jnp.floating) for array in (q, k, v)):
        raise TypeError(f"attention: q, k and v must be real floats. {got}")
    if min(q.ndim, k.ndim) < 3 or (q.shape[:-3], q.shape[-1], k.shape[:-1]) != (
        k.shape[:-3],
        k.shape[-1],
        v.shape[:-1],
    ):
        raise ValueError(
            "attention: q, k and v must be [..., tokens, heads, head_dim] with one batch shape, q and k of one "
            f"head_dim, and k and v of the same tokens and heads. {got}"
        )
    if q.shape[-2] and (k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]):
        raise ValueError(f"attention: the heads of q must be a multiple of those of k. {got}")
    if not isinstance(mask, Mask):
        raise TypeError(
            f"attention: the mask must be an AttentionMask or a sparse matrix, not {describe(mask)}. "
            "AttentionMask.from_dense makes one of an array."
        )
    wanted = (*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3])
    if mask.shape[-2:] != wanted[-2:] or not broadcasts(mask.shape, wanted):
        raise ValueError(
            f"attention: the mask has shape {mask.shape}, but must end in {wanted[-2:]} and broadcast to "
            f"[..., heads, queries, keys] = {wanted}. {got}"
        )
    dtype = jnp.result_type(q, k, v)
    return [jnp.asarray(array, dtype) for array in (q, k, v)]


@jax.jit(inline=True, static_argnums=4)
def _by_tiles(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask, options: fused.Options
) -> jax.Array:
    new = range(q.ndim - len(mask.shape))
    codes, bits = (jnp.expand_dims(leaf, new) for leaf in mask.leaves())
    return fused.attend(q, k, v, codes, bits, options)


@jax.jit(inline=True, static_argnums=(6, 7))
def _by_entries(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Any,
    also: Any,
    scale: Any,
    precision: Any,
    backend: str | None,
) -> jax.Array:
    dtype, wide = q.dtype, acc_dtype(q.dtype)
    by_head = if_explicit(replicate(q, -3, -1))
    q, k, v = (
        jnp.repeat(array, q.shape[-2] // array.shape[-2], -2, out_sharding=by_head)
        .swapaxes(-2, -3)
        .astype(dtype if dtype.itemsize > 1 else wide)
        for array in (q, k, v)
    )
    scores = sampled_matmul(q, k.mT, mask, precision=precision, preferred_element_type=wide, backend=backend)
    values = jnp.broadcast_to(jax.lax.stop_gradient(mask.values), scores.values.shape)
    allowed = magnitudes(values.astype(jnp.uint8) if values.dtype == bool else values) != 0
    if also is not None:
        allowed &= scores.pattern.gather(jnp.broadcast_to(also != 0, (*q.shape[:-2], *also.shape[-2:])))
    scaled = jnp.where(allowed, scores.values * jnp.asarray(scale, wide), -jnp.inf)
    # A traced matrix that did not fit holds NaN, and has lost entries.
    scaled *= jnp.where(values != values, jnp.nan, 1).astype(wide)
    weights = softmax(scores.with_values(scaled), backend=backend).astype(v.dtype)
    return matmul(weights, v, precision=precision, backend=backend).swapaxes(-2, -3).astype(dtype)
