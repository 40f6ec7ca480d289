"""Attention under a sparse matrix, as a sampled product, a softmax and a product over CSR."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.attention import scores
from jaxsparse._src.attention.operands import Operands, Options
from jaxsparse._src.core.dtypes import acc_dtype, magnitudes
from jaxsparse._src.core.sharding import if_explicit, replicate
from jaxsparse._src.ops.matmul import matmul, sampled_matmul
from jaxsparse._src.ops.softmax import softmax


def _signs(mask: Any) -> jax.Array:
    """Returns one for each entry that a matrix allows, and zero for the others.

    A traced matrix that did not fit holds NaN, and has lost entries. That gives NaN, as a negative entry does.
    """
    values = jax.lax.stop_gradient(mask.values)
    values = values.astype(jnp.uint8) if values.dtype == bool else values
    return jnp.where(
        (values != values) | (values.real < 0), jnp.nan, (magnitudes(values) != 0).astype(jnp.float32)
    )


def rows_as_bias(mask: Any, offset: jax.Array, queries: int, keys: int) -> jax.Array:
    """Returns the rows of the queries from `offset[..., 1]` on: zero where they allow a key, and else -infinity."""
    places = offset[..., None] + jnp.expand_dims(jnp.arange(queries, dtype=jnp.int32), range(offset.ndim))
    rows = (jax.nn.one_hot(places, mask.shape[-2], dtype=jnp.float32) @ mask.with_values(_signs(mask)))[
        ..., :keys
    ]
    return jnp.where(rows == 0, -jnp.inf, 0 * rows)


@jax.jit(inline=True, static_argnums=(3, 4))
def attend(x: Operands, mask: Any, scale: Any, options: Options, with_lse: bool) -> tuple[jax.Array, Any]:
    """Returns the result and, if asked, each row's log-sum-exp as `[..., heads, queries]`."""
    dtype, wide = x.q.dtype, acc_dtype(x.q.dtype)
    by_head, settings = (
        if_explicit(replicate(x.q, -3, -1)),
        {"precision": options.precision, "backend": options.backend},
    )
    q, k, v = (
        jnp.repeat(array, x.q.shape[-2] // array.shape[-2], -2, out_sharding=by_head)
        .swapaxes(-2, -3)
        .astype(dtype if dtype.itemsize > 1 else wide)
        for array in x[:3]
    )
    (of_queries, q), (of_keys, k, v) = scores.cleaned(q), scores.cleaned(k, v)
    products = sampled_matmul(q, k.mT, mask, preferred_element_type=wide, **settings)

    def at_entries(dense: Any) -> Any:
        return (
            None
            if dense is None
            else products.pattern.gather(jnp.broadcast_to(dense, (*q.shape[:-2], *dense.shape[-2:])))
        )

    def of_heads(numbers: Any) -> Any:
        return None if numbers is None else numbers[..., None]

    signs = jnp.broadcast_to(_signs(mask), products.values.shape).astype(wide)
    needs_places = any(each is not None for each in (x.slopes, x.seeds, x.key_lengths))
    rows, columns = products.to_coo()[:2] if needs_places else (0, 0)
    allowed, bias = signs != 0, at_entries(x.bias)
    if bias is not None:
        allowed &= bias != -jnp.inf
    if x.key_lengths is not None:
        allowed &= columns < x.key_lengths[..., None]
    made = scores.modified(
        products.values, jnp.asarray(scale, wide), options.cap, of_heads(x.slopes), columns - rows, bias
    )
    made = jnp.where(
        allowed, made + 0 * signs + (at_entries(of_queries) + at_entries(of_keys.mT)).astype(wide), -jnp.inf
    )
    weights = softmax(products.with_values(made), backend=options.backend)
    kept = weights.with_values(
        scores.dropped_out(weights.values, of_heads(x.seeds), rows, columns, options.dropped)
    )
    result = matmul(kept.astype(v.dtype), v, **settings).swapaxes(-2, -3).astype(dtype)
    if not with_lse:
        return result, None
    # Each entry's score less the logarithm of its weight is the log-sum-exp, and so is their mean by those weights.
    counts = weights.values != 0
    each = jnp.where(counts, made, 0) - jnp.log(jnp.where(counts, weights.values, 1))
    return result, jnp.where(
        weights.sum(-1) == 0, -jnp.inf, weights.with_values(weights.values * each).sum(-1)
    )
