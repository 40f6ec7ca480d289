"""Sparse attention in Flax's attention layers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.attention.attend import Mask, attend
from jaxsparse._src.attention.mask import AttentionMask, broadcasts
from jaxsparse._src.core.diagnostics import describe, eagerly


def attention_fn(mask: Mask | None = None, *, backend: str | None = None) -> Callable[..., jax.Array]:
    """Returns the `attention_fn` of a Linen or NNX `MultiHeadAttention` that attends under this mask.

    The `mask` that the layer is called with applies too. That may be an `AttentionMask`, which is the way to pass one
    that changes at every step. Dropout, a bias and `sow_weights` raise.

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
            "dropout": dropout_rate > 0 and not deterministic,
            "a bias": bias is not None,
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
        masks = [fixed, mask, AttentionMask.causal(shape[-2:]) if is_causal else None]
        return attend(query, key, value, *_joined(masks, shape), None, precision, backend)

    return sparse_attention


def _joined(masks: list[Any], shape: tuple[int, ...]) -> tuple[Mask, jax.Array | None]:
    """Combines a layer's masks into one sparse mask and at most one dense array."""
    ours, dense = [mask for mask in masks if isinstance(mask, Mask)], None
    if masks[1] is not None and not isinstance(masks[1], Mask):
        with eagerly(masks[1]):
            dense = jnp.atleast_2d(jnp.asarray(masks[1]))
        if not broadcasts(dense.shape, shape):
            raise ValueError(
                f"the layer's mask {describe(dense)} must broadcast to [..., heads, queries, keys] = {shape}"
            )
    if not ours:
        return AttentionMask.window(shape[-2:], *shape[-2:]), dense
    first, *others = ours
    for other in others:
        if not (isinstance(first, AttentionMask) and isinstance(other, AttentionMask)):
            raise TypeError(
                "a sparse matrix combines only with a dense mask, not with another of ours or with is_causal. "
                "Use an AttentionMask for each."
            )
        first &= other
    return first, dense
