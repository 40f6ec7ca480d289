"""Sparse attention in Flax's attention layers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.attention.attend import SharedKey, attention
from jaxsparse._src.attention.checks import Mask
from jaxsparse._src.attention.mask import AttentionMask, broadcasts
from jaxsparse._src.core.diagnostics import describe, eagerly
from jaxsparse._src.flax.compat import cache_index


def attention_fn(mask: Mask | None = None, *, backend: str | None = None) -> Callable[..., jax.Array]:
    """Returns the `attention_fn` of a Linen or NNX `MultiHeadAttention` that attends under this mask.

    The `mask` that the layer is called with applies too. That may be an `AttentionMask`, which is the way to pass one
    that changes at every step. A layer with `decode=True` takes the mask that it trained with. Dropout and a bias
    work, but `sow_weights` raises.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> from flax import nnx
        >>> fn = jaxsparse.attention_fn(jaxsparse.AttentionMask.window((10, 10), 2, 0))
        >>> nnx.MultiHeadAttention(2, 8, attention_fn=fn, decode=False, rngs=nnx.Rngs(0))(jnp.ones((10, 8))).shape
        (10, 8)
    """
    if not isinstance(mask, Mask | None):
        raise TypeError(
            f"attention_fn needs an AttentionMask or a sparse matrix, not {describe(mask)}. "
            "AttentionMask.from_dense makes one of an array."
        )
    fixed = mask

    # Linen passes only the keywords that are named here.
    def sparse_attention(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: Any = None,
        mask: Any = None,
        broadcast_dropout: bool = True,
        dropout_rng: Any = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        precision: Any = None,
        module: Any = None,
        is_causal: bool = False,
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
    ) -> jax.Array:
        asked = {
            "sow_weights": module is not None,
            "another einsum": qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None,
        }
        if names := [name for name, wanted in asked.items() if wanted]:
            raise NotImplementedError(
                f"sparse attention never holds its weights, so it cannot apply {names[0]}"
            )
        if dtype is not None:
            query, key, value = (array.astype(dtype) for array in (query, key, value))
        shape = (*query.shape[:-3], query.shape[-2], query.shape[-3], key.shape[-3])
        own, options = _joined(fixed, mask, is_causal, bias, shape)
        if dropout_rate > 0 and not deterministic:
            options |= {
                "dropout_rate": dropout_rate,
                "dropout_key": SharedKey(dropout_rng) if broadcast_dropout else dropout_rng,
            }
        return attention(query, key, value, own, **options, precision=precision, backend=backend)

    return sparse_attention


def _joined(
    fixed: Mask | None, given: Any, is_causal: bool, bias: Any, shape: tuple[int, ...]
) -> tuple[Mask, dict[str, Any]]:
    """Combines a layer's masks into one of ours, and keywords for `attention`."""
    sides, dense, options = shape[-2:], None, {"bias": bias}
    if given is not None and not isinstance(given, Mask):
        with eagerly(given):
            dense = jnp.atleast_2d(jnp.asarray(given))
        if not broadcasts(dense.shape, shape):
            raise ValueError(
                f"the layer's mask {describe(dense)} must broadcast to [..., heads, queries, keys] = {shape}"
            )
        if sides[0] == 1 < sides[1]:
            return _decoding(fixed, jnp.broadcast_to(dense != 0, (*dense.shape[:-1], sides[1])), bias)
    if fixed is not None and not isinstance(given, Mask) and 1 < sides[0] == sides[1] < min(fixed.shape[-2:]):
        # These are the first tokens of the mask's sequence, as a cache's are.
        options |= {"query_offset": 0, "bias": bias if dense is None else _masked(bias, dense != 0)}
        sides, dense = fixed.shape[-2:], None
    ours = [
        mask
        for mask in (fixed, given, AttentionMask.causal(sides) if is_causal else None)
        if isinstance(mask, Mask)
    ]
    first, *others = ours or [AttentionMask.window(sides, *sides)]
    if dense is not None and not isinstance(first, AttentionMask):
        options["bias"] = _masked(bias, dense != 0)
    elif dense is not None and first.shape[-2:] == sides:  # or else `attention` says what is wrong
        with eagerly(dense):
            others.append(AttentionMask.from_dense(jnp.broadcast_to(dense, dense.shape[:-2] + sides)))
    for other in others:
        if not (isinstance(first, AttentionMask) and isinstance(other, AttentionMask)):
            raise TypeError(
                "a sparse matrix combines only with a dense mask, not with another of ours or with is_causal. "
                "Use an AttentionMask for each."
            )
        first &= other
    return first, options


def _decoding(fixed: Mask | None, allowed: jax.Array, bias: Any) -> tuple[Mask, dict[str, Any]]:
    """A layer that decodes masks the cache past its one query, so that mask is causal already.

    Where the cache's index is not known, the last key that the mask allows is taken as the query's own.
    """
    keys = allowed.shape[-1]
    if fixed is not None and fixed.shape[-2] == 1:
        raise ValueError(
            f"attention_fn has the mask {fixed} of one query, which cannot tell where a decoded token lies. "
            "Give it the mask of the whole sequence. If the layer does not decode, call it with an "
            "AttentionMask, not an array."
        )
    position = cache_index()
    if position is None:
        position = jnp.where(allowed.any(range(allowed.ndim - 1)), jnp.arange(keys, dtype=jnp.int32), 0).max()
    mask = AttentionMask.causal((keys, keys)) if fixed is None else fixed
    return mask, {"bias": _masked(bias, allowed), "query_offset": position, "key_lengths": position + 1}


def _masked(bias: Any, allowed: jax.Array) -> jax.Array:
    bias = jnp.zeros((), jnp.float32) if bias is None else jnp.asarray(bias)
    rank = max(bias.ndim, allowed.ndim)
    allowed, bias = (jnp.expand_dims(array, range(rank - array.ndim)) for array in (allowed, bias))
    return jnp.where(allowed, bias, -jnp.inf)
