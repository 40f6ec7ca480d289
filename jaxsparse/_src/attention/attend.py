"""The public attention, and its two routes."""

import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsparse._src.attention import checks, entries, fused
from jaxsparse._src.attention.checks import Mask
from jaxsparse._src.attention.operands import Operands, Options
from jaxsparse._src.core.diagnostics import describe, eagerly
from jaxsparse._src.core.dot import check_backend
from jaxsparse._src.core.dtypes import acc_dtype
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.ops.convert import asarray


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: Mask,
    *,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    query_offset: ArrayLike | None = None,
    key_lengths: ArrayLike | None = None,
    return_residual: bool = False,
    precision: Any = None,
    backend: str | None = None,
) -> Any:
    """Computes `jax.nn.dot_product_attention` with this mask, at a cost that follows the entries that it allows.

    Scores are scaled, then capped, then biased, then masked. A query that may see nothing gives zeros, and zero
    gradients. Whatever a masked key or value holds, it reaches no result. Works under every transformation.

    Args:
        q: `[..., queries, heads, head_dim]`.
        k: `[..., keys, key_heads, head_dim]`. Each key head serves `heads // key_heads` consecutive heads.
        v: Shaped like `k`, but its `head_dim` may differ.
        mask: `[..., queries, keys]`, whose other dimensions broadcast to `[..., heads]`. An `AttentionMask` runs fused.
            A sparse matrix allows its nonzeros, none of which may be negative.
        scale: Multiplies the scores. The default is `1 / sqrt(head_dim)`.
        bias: Is added to the scores, and broadcasts to `[..., heads, queries, keys]`. Minus infinity masks.
        alibi_slopes: `[heads]`. Adds `-slope * abs(i - j)` to the score of query `i` and key `j`.
        logits_soft_cap: Turns a score `s` into `cap * tanh(s / cap)`.
        sinks: `[heads]`. One more logit in each softmax, which has no value.
        dropout_rate: The share of the weights that are dropped. The others are scaled up to match.
        dropout_key: A random key. The same one drops the same weights, on every device and backend.
        query_offset: A scalar, or one for each batch item, which may be traced. Query `i` is then row `offset + i` of
            a mask for the whole sequence, which may have more keys too.
        key_lengths: A scalar, or one for each batch item. Keys from there on are masked.
        return_residual: Whether to also return each row's log-sum-exp, sink included, as `[..., queries, heads]` in at
            least float32. It is differentiable, and minus infinity for an empty row.
        precision: As in `matmul`, like `backend`.

    Raises:
        ValueError: Among others, `query_offset` puts a query outside the mask. If it is traced, that item gives NaN.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> q = k = jnp.zeros((3, 1, 1))
        >>> v, mask = jnp.array([2.0, 4.0, 9.0]).reshape(3, 1, 1), jaxsparse.AttentionMask.causal((3, 3))
        >>> jaxsparse.attention(q, k, v, mask).ravel().tolist()
        [2.0, 3.0, 5.0]
        >>> jaxsparse.attention(q[:1], k, v, mask, query_offset=1).ravel().tolist()
        [3.0]
    """
    q, k, v = checks.dense_operands(q, k, v)
    *batch, queries, heads, features = q.shape
    planes, wide, keys = (*batch, heads), acc_dtype(q.dtype), k.shape[-3]
    checks.check_mask(mask, (*planes, queries, keys), query_offset is not None)
    check_backend(backend)
    if scale is None:
        scale = 1 / math.sqrt(max(1, features))
    elif jnp.shape(scale) != () or jnp.iscomplexobj(scale):
        raise TypeError(f"attention: scale must be one real number, not {describe(jnp.asarray(scale))}")
    precision = tuple(precision) if isinstance(precision, list) else precision
    precision = jax.default_matmul_precision.value if precision is None else precision
    dropped = checks.dropped_share(dropout_rate, dropout_key)
    options = Options(1, checks.soft_cap(logits_soft_cap), dropped, mask.shape[-2], precision, backend)
    if features == 0:
        q, k = (jnp.zeros((*array.shape[:-1], 1), q.dtype) for array in (q, k))
    x = Operands(
        q,
        k,
        v if v.shape[-1] else jnp.zeros((*v.shape[:-1], 1), v.dtype),
        offset=checks.places(query_offset, "query_offset", planes[:-1], options.length - queries),
        key_lengths=checks.places(key_lengths, "key_lengths", planes[:-1], keys),
        bias=checks.floats(bias, "bias", (*planes, queries, keys), (wide, q.dtype)),
        slopes=checks.floats(alibi_slopes, "alibi_slopes", planes, (wide,)),
        seeds=_seeds(dropout_key, planes) if dropped else None,
    )
    sinks = checks.floats(sinks, "sinks", planes, (wide,))
    result, lse = _attend(x, mask, scale, options, return_residual or sinks is not None)
    if sinks is not None:
        result, lse = _with_sinks(result, lse, sinks)
    result = result if v.shape[-1] else result[..., :0]
    return (result, lse.mT) if return_residual else result


class SharedKey(NamedTuple):
    """A dropout key with which all batch items and heads drop the same weights, as Flax's layers do by default."""

    key: jax.Array


def _seeds(key: Any, planes: tuple[int, ...]) -> jax.Array:
    if isinstance(key, SharedKey):
        key, planes = key.key, (1,) * len(planes)
    return jax.random.bits(key, planes, jnp.uint32)


def _attend(x: Operands, mask: Mask, scale: Any, options: Options, with_lse: bool) -> tuple[jax.Array, Any]:
    """Returns the result and, if asked, each row's log-sum-exp as `[..., heads, queries]`."""
    (*batch, queries, heads, _), keys, wide = x.q.shape, x.k.shape[-3], acc_dtype(x.q.dtype)
    if 0 in (*x.q.shape, *x.v.shape):
        return jnp.zeros((*x.q.shape[:-1], x.v.shape[-1]), x.q.dtype), jnp.full(
            (*batch, heads, queries), -jnp.inf, wide
        )
    if isinstance(mask, SparseMatrix):
        with eagerly(mask):
            mask = asarray(mask._plain(), "csr")
        if x.offset is None:
            return entries.attend(x, mask, scale, options, with_lse)
        rows = entries.rows_as_bias(mask, x.offset, queries, keys).astype(wide)
        x = x._replace(
            bias=rows if x.bias is None else jnp.where(rows == -jnp.inf, rows, rows + x.bias.astype(wide))
        )
    else:
        x = x._replace(
            **{
                name: jnp.expand_dims(leaf, range(x.q.ndim - len(mask.shape)))
                for name, leaf in mask.leaves().items()
            }
        )
    if isinstance(scale, numbers.Real) and 1e-30 < float(scale) < 1e30:
        options = options._replace(scale=float(scale))
    else:
        x = x._replace(q=(x.q.astype(wide) * jnp.asarray(scale, wide)).astype(x.q.dtype))
    return _by_tiles(x, options, with_lse)


@jax.jit(inline=True, static_argnums=(1, 2))
def _by_tiles(x: Operands, options: Options, with_lse: bool) -> tuple[jax.Array, Any]:
    result, lse = fused.attend(x, options)
    lse = lse[..., : x.q.shape[-3]]
    return result, jnp.where(lse == jnp.inf, -jnp.inf, lse * math.log(2)) if with_lse else None


@jax.jit(inline=True)
def _with_sinks(result: jax.Array, lse: jax.Array, sinks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A sink takes its share of each softmax from all other weights alike."""
    is_empty, sinks = lse == -jnp.inf, sinks[..., None]
    own = jnp.where(is_empty, 0, lse)
    share = jax.nn.sigmoid(own - sinks).mT[..., None]
    return (result.astype(lse.dtype) * share).astype(result.dtype), jnp.where(
        is_empty, sinks, jnp.logaddexp(own, sinks)
    )
