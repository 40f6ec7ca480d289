"""Attention in XLA, one tile at a time. It skips the empty ones, and holds the scores of no other than the current.

The operands and results are those of ffi/attention/layout.h, in any float dtype and with any head_dim.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.attention import tiles
from jaxsparse._src.attention.tiles import TILE
from jaxsparse._src.core.dtypes import acc_dtype


class _Tile:
    """A tile of one mask, in all the heads and batch items that have that mask.

    Arrays are `[batch, key heads, heads in a group or 1, tokens, head_dim]`.
    """

    def __init__(self, place: jax.Array, codes: jax.Array, bits: jax.Array, group: int, keys: int) -> None:
        place, self.column = _divide(place, codes.shape[3])
        mask, self.row = _divide(place, codes.shape[2])
        self.item, head = _divide(mask, codes.shape[1])
        self.head, self.member = _divide(head, group)
        self.shared = codes.shape[0] == 1, codes.shape[1] == 1, codes.shape[1] == 1
        code = codes[self.item, head, self.row, self.column]
        number = jnp.where(code < 0, code, mask * bits.shape[2] + code)
        self.lost = tiles.is_lost(code, bits)
        self.allowed = tiles.unpack(tiles.bits_at(number, bits.reshape(-1, *bits.shape[-2:])))
        self.allowed &= (tiles.tokens(self.column) < keys)[None]

    def _start(self, array: jax.Array, line: jax.Array) -> list[jax.Array]:
        zero = jnp.zeros_like(line)
        return [self.item, self.head, self.member if array.shape[2] > 1 else zero, line * TILE, zero]

    def read(self, array: jax.Array, line: jax.Array) -> jax.Array:
        sizes = [size if shared else 1 for size, shared in zip(array.shape, self.shared, strict=False)]
        part = jax.lax.dynamic_slice(array, self._start(array, line), (*sizes, TILE, array.shape[-1]))
        return part.astype(acc_dtype(array.dtype))

    def write(self, array: jax.Array, line: jax.Array, part: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(array, part, self._start(array, line))

    def scores(self, q: jax.Array, k: jax.Array, scale: float, precision: Any) -> jax.Array:
        """Computes the scaled scores, as logarithms to base 2."""
        scores = jnp.einsum("bhgqd,bhxkd->bhgqk", q, k, precision=precision) * (scale / math.log(2))
        return jnp.where(self.allowed[None, None, None], scores, -jnp.inf)


def _divide(number: jax.Array, by: int) -> tuple[jax.Array, jax.Array]:
    return jax.lax.div(number, jnp.int32(by)), jax.lax.rem(number, jnp.int32(by))


def _walk(step: Callable[[_Tile, Any], Any], state: Any, codes: jax.Array, *rest: Any) -> Any:
    live = (codes != tiles.EMPTY).ravel()
    places = jnp.nonzero(live, size=live.size)[0].astype(jnp.int32)
    return jax.lax.fori_loop(
        0, live.sum(), lambda i, state: step(_Tile(places[i], codes, *rest), state), state
    )


def _by_head(array: jax.Array, key_heads: int) -> jax.Array:
    batch, tokens, _, head_dim = array.shape
    array = jnp.pad(array.swapaxes(1, 2), [(0, 0), (0, 0), (0, -tokens % TILE), (0, 0)])
    return array.reshape(batch, key_heads, -1, array.shape[2], head_dim)


def _by_token(array: jax.Array, like: jax.Array) -> jax.Array:
    return jax.lax.collapse(array, 1, 3).swapaxes(1, 2)[:, : like.shape[1]].astype(like.dtype)


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, codes: jax.Array, bits: jax.Array, scale: float, precision: Any
) -> list[jax.Array]:
    queries, keys, values = (_by_head(array, k.shape[2]) for array in (q, k, v))

    def step(tile: _Tile, state: list[jax.Array]) -> list[jax.Array]:
        old, total, acc = (tile.read(array, tile.row) for array in state)
        scores = tile.scores(tile.read(queries, tile.row), tile.read(keys, tile.column), scale, precision)
        top = jnp.maximum(old, scores.max(-1, keepdims=True))
        base = jnp.where(top == -jnp.inf, 0, top)
        weights, factor = jnp.exp2(scores - base), jnp.exp2(old - base)
        more = jnp.einsum("bhgqk,bhxkd->bhgqd", weights, tile.read(values, tile.column), precision=precision)
        total = factor * total + weights.sum(-1, keepdims=True)
        parts = top, jnp.where(tile.lost, jnp.nan, total), factor * acc + more
        return [tile.write(array, tile.row, part) for array, part in zip(state, parts, strict=True)]

    starts = (1, -jnp.inf), (1, 0), (v.shape[-1], 0)
    state = [jnp.full_like(queries, fill, acc_dtype(q.dtype), (*queries.shape[:-1], n)) for n, fill in starts]
    top, total, acc = _walk(step, state, codes, bits, queries.shape[2], k.shape[1])
    lse = jnp.where(total == 0, jnp.inf, top + jnp.log2(total))
    return [_by_token(jnp.where(total == 0, 0, acc / total), q), jax.lax.collapse(lse, 1, 3)[..., 0]]


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    codes: jax.Array,
    bits: jax.Array,
    cotangent: jax.Array,
    lse: jax.Array,
    deltas: jax.Array,
    scale: float,
    precision: Any,
) -> list[jax.Array]:
    queries, keys, values, cotangent = (_by_head(array, k.shape[2]) for array in (q, k, v, cotangent))
    by_query = queries, cotangent, *(array.reshape(*queries.shape[:-1], 1) for array in (lse, deltas))

    def step(tile: _Tile, state: list[jax.Array]) -> list[jax.Array]:
        q, of_result, row_lse, delta = (tile.read(array, tile.row) for array in by_query)
        k, v = tile.read(keys, tile.column), tile.read(values, tile.column)
        weights = jnp.exp2(tile.scores(q, k, scale, precision) - row_lse)
        of_weights = jnp.einsum("bhgqd,bhxkd->bhgqk", of_result, v, precision=precision)
        of_scores = scale * weights * (of_weights - delta)
        parts = (
            jnp.einsum("bhgqk,bhxkd->bhgqd", of_scores, k, precision=precision),
            jnp.einsum("bhgqk,bhgqd->bhkd", of_scores, q, precision=precision)[:, :, None],
            jnp.einsum("bhgqk,bhgqd->bhkd", weights, of_result, precision=precision)[:, :, None],
        )
        return [
            tile.write(array, line, tile.read(array, line) + part)
            for array, line, part in zip(state, (tile.row, tile.column, tile.column), parts, strict=True)
        ]

    state = [jnp.zeros_like(array, acc_dtype(q.dtype)) for array in (queries, keys, values)]
    return list(map(_by_token, _walk(step, state, codes, bits, queries.shape[2], k.shape[1]), (q, k, v)))
