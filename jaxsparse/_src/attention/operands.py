"""The operands of attention under an `AttentionMask`, and its settings."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._src.attention import sources, tiles
from jaxsparse._src.attention.tiles import TILE


class Options(NamedTuple):
    scale: float  # above zero
    cap: float  # or 0 for none
    dropped: int  # of 2^32 weights
    length: int  # the queries of the whole sequence
    precision: Any
    backend: str | None


class Operands(NamedTuple):
    """The first three are `[*batch, tokens, heads, features]`.

    The others may be None. They start with `[*batch, heads]`, each of which may be 1, and then have these dimensions.
    """

    q: Any
    k: Any
    v: Any
    tiles: Any = None  # [rows, columns], for the whole sequence, like the three that follow
    bits: Any = None  # [capacity, 128, 4]
    reach: Any = None  # [2]
    labels: Any = None  # [tiles, 132]
    offset: Any = None  # the first query's place in the sequence
    key_lengths: Any = None
    bias: Any = None  # [queries or 1, keys or 1]
    slopes: Any = None
    seeds: Any = None  # of the dropout

    def given(self) -> dict[str, Any]:
        return {name: operand for name, operand in self._asdict().items() if operand is not None}

    def mask_planes(self) -> tuple[int, ...]:
        """Returns the shape of `[*batch, heads]` along which the mask changes."""
        parts = (operand for name, operand in self.given().items() if name in _MASK)
        return jnp.broadcast_shapes(
            (1,) * (self.q.ndim - 2), *(part.shape[: self.q.ndim - 2] for part in parts)
        )


DENSE_NAMES = Operands._fields[:3]
_MASK = Operands._fields[3:9]


def own_labels(x: Operands) -> tuple[Any, Any]:
    """Returns the labels of just the queries and of just the keys, if the mask has any."""
    if x.labels is None or x.offset is None:
        return x.labels, x.labels
    queries, flat = x.q.shape[1], jax.lax.collapse(x.labels[..., :TILE], 2)
    places = x.offset[..., None] + jnp.arange(queries, dtype=jnp.int32)[None, None]
    of_queries = tiles.in_tiles(jnp.take_along_axis(flat, places, -1, mode="clip"))
    return of_queries, x.labels[:, :, : tiles.grid((0, x.k.shape[1]))[1]]


def with_own_table(x: Operands, whole_rows: bool = False) -> Operands:
    """Cuts the mask's table to the keys and, unless it keeps `whole_rows`, to the queries. There is one batch axis."""
    if x.tiles is None or x.offset is None:
        return x
    sides = x.q.shape[1], x.k.shape[1]
    codes = x.tiles[..., : tiles.grid(sides)[1]]
    if whole_rows:
        return x._replace(tiles=codes)
    planes = jnp.broadcast_shapes(codes.shape[:2], x.offset.shape)
    codes, bits, offset = (
        jnp.broadcast_to(array, planes + array.shape[2:]) for array in (codes, x.bits, x.offset)
    )
    source = sources.shifted(
        tuple(jax.lax.collapse(array, 0, 2) for array in (codes, bits)), offset.ravel(), sides[0]
    )
    made = tiles.assemble(
        source.kinds, source.operands, (), source.bits_of, sides, source.kinds[0].size, offset.size
    )
    return x._replace(
        tiles=made[0].reshape(planes + made[0].shape[1:]), bits=made[1].reshape(planes + made[1].shape[1:])
    )
