"""What masks are built from. Each source gives the kind of every tile, and can work out the bits of any one."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.attention import tiles
from jaxsparse._src.attention.programs import Program
from jaxsparse._src.attention.tiles import EMPTY, FULL, LOST, TILE, WORDS, Sides
from jaxsparse._src.core.sharding import replicate


class Source(NamedTuple):
    """Its arrays start with one axis of masks."""

    kinds: jax.Array
    operands: Any
    bits_of: tiles.BitsOf
    work: int = 1  # the tiles that `bits_of` works out to give one
    shared: tuple[Any, ...] = ()  # further arguments of `bits_of`, which are the same for every mask


def band(sides: Sides, reach: jax.Array) -> Source:
    return Source(tiles.band_kinds(sides, reach[:, :1, None], reach[:, 1:, None]), reach, _band_bits)


def _band_bits(reach: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
    ahead = tiles.tokens(column)[None] - tiles.tokens(row)[:, None]
    return tiles.pack((-reach[0] <= ahead) & (ahead <= reach[1]))


def border(sides: Sides, n: int) -> Source:
    (top, bottom), (first, last), n = tiles.ends(sides[0]), tiles.ends(sides[1]), min(n, max(sides))
    kinds = tiles.kinds((top[:, None] < n) | (first < n), (bottom[:, None] < n) | (last < n))
    return Source(kinds[None], np.array([n], np.int32), _border_bits)


def _border_bits(n: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
    return tiles.pack((tiles.tokens(row) < n)[:, None] | (tiles.tokens(column) < n)[None])


@jax.jit
@jax.vmap
def labels_of(*ids: jax.Array) -> jax.Array:
    """Labels each token with the first place that has all of its ids, so that a tile's labels span a short range."""
    places = jnp.arange(len(ids[0]), dtype=jnp.int32)
    *keys, order = jax.lax.sort((*ids, places), num_keys=len(ids), is_stable=True)
    starts = jax.lax.cummax(jnp.where(jnp.stack([key != jnp.roll(key, 1) for key in keys]).any(0), places, 0))
    return tiles.in_tiles(jnp.zeros_like(places).at[order].set(order[starts], unique_indices=True))


def documents(labels: jax.Array) -> Source:
    return Source(tiles.label_kinds(labels, labels), labels, _document_bits)


def _document_bits(labels: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
    return tiles.pack(labels[row][:TILE, None] == labels[column][None, :TILE])


def function(program: Program, constants: list[jax.Array], batch: tuple[int, ...], sides: Sides) -> Source:
    masks, tile = math.prod(batch), _FunctionTiles(program, batch, sides)
    operands = np.arange(masks, dtype=np.int32)
    return Source(_function_kinds(tile, constants), operands, tile, masks, (constants,))


@dataclasses.dataclass(frozen=True)
class _FunctionTiles:
    """Evaluates a mask's function on whole tiles. Equal ones share their compiled programs."""

    program: Program
    batch: tuple[int, ...]
    sides: Sides

    def allowed(self, row: jax.Array, column: jax.Array, constants: list[jax.Array]) -> jax.Array:
        """Returns `[masks, queries, keys]`. Past the edge, the last query and key repeat."""
        queries, keys = (
            jnp.minimum(tiles.tokens(at), size - 1)
            for at, size in zip((row, column), self.sides, strict=True)
        )

        def one(query: jax.Array, key: jax.Array) -> jax.Array:
            return jnp.broadcast_to(
                replicate(jnp.asarray(self.program(constants, query, key))), self.batch
            ).ravel()

        return jax.vmap(jax.vmap(one, (None, 0), 1), (0, None), 1)(queries, keys)

    def __call__(
        self, mask: jax.Array, row: jax.Array, column: jax.Array, constants: list[jax.Array]
    ) -> jax.Array:
        return tiles.pack(self.allowed(row, column, constants)[mask])


@jax.jit(static_argnums=0)
def _function_kinds(tile: _FunctionTiles, constants: list[jax.Array]) -> jax.Array:
    masks, (rows, columns) = math.prod(tile.batch), tiles.grid(tile.sides)

    def kind(row: jax.Array, column: jax.Array) -> jax.Array:
        count = tile.allowed(row, column, constants).sum((1, 2), jnp.int32)
        return tiles.kinds(count > 0, count == TILE * TILE)

    places = jnp.arange(rows * columns, dtype=jnp.int32)
    return tiles.over(kind, places, columns, masks).T.reshape(masks, rows, columns)


def dense(allowed: jax.Array) -> Source:
    kinds, bits = _dense(allowed)
    return Source(kinds, bits, _stored_bits)


@jax.jit
@jax.vmap
def _dense(allowed: jax.Array) -> tuple[jax.Array, jax.Array]:
    (rows, columns), extra = tiles.grid(allowed.shape), [(0, -size % TILE) for size in allowed.shape]
    bits, every = (
        tiles.pack(jnp.pad(flags, extra)).reshape(rows, TILE, columns, WORDS)
        for flags in (allowed != 0, jnp.ones_like(allowed, bool))
    )
    kinds = tiles.kinds((bits != 0).any((1, 3)), (bits == every).all((1, 3)))
    return kinds if allowed.dtype == bool else jnp.where((allowed >= 0).all(), kinds, LOST), bits


def _stored_bits(bits: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
    return bits[row, :, column]


Leaves = tuple[jax.Array, jax.Array]


def combined(a: Leaves, b: Leaves, union: bool) -> Source:
    return Source(_combined(a, b, union), (a, b), _union_bits if union else _common_bits)


@jax.jit(static_argnums=2)
def _combined(a: Leaves, b: Leaves, union: bool) -> jax.Array:
    either, both = (FULL, EMPTY) if union else (EMPTY, FULL)
    kinds = jnp.where((a[0] == both) & (b[0] == both), both, tiles.PARTIAL)
    kinds = jnp.where(tiles.is_lost(*a) | tiles.is_lost(*b), LOST, kinds)
    return jnp.where((a[0] == either) | (b[0] == either), either, kinds).astype(jnp.int32)


def _joined_bits(join: Any, masks: tuple[Leaves, ...], row: jax.Array, column: jax.Array) -> jax.Array:
    return join(*(tiles.bits_at(codes[row, column], bits) for codes, bits in masks))


_union_bits = functools.partial(_joined_bits, jnp.bitwise_or)
_common_bits = functools.partial(_joined_bits, jnp.bitwise_and)
_inverse_bits = functools.partial(_joined_bits, jnp.invert)


def inverted(mask: Leaves) -> Source:
    kinds = jnp.where(tiles.is_lost(*mask), LOST, tiles.kinds(mask[0] != FULL, mask[0] == EMPTY))
    return Source(kinds, (mask,), _inverse_bits)


def shifted(mask: Any, offset: jax.Array, queries: int) -> Source:
    """Takes so many rows of each mask, from its `offset` on."""
    upper, lower = (
        jnp.take_along_axis(mask[0], (offset[:, None] + end[None])[..., None] // TILE, 1, mode="clip")
        for end in tiles.ends(queries)
    )
    kinds = jnp.where((upper == lower) & (upper < 0), upper, tiles.PARTIAL)
    lost = tiles.is_lost(upper, mask[1]) | tiles.is_lost(lower, mask[1])
    return Source(jnp.where(lost, LOST, kinds).astype(jnp.int32), (*mask, offset), _shifted_bits)


def _shifted_bits(operands: tuple[jax.Array, ...], row: jax.Array, column: jax.Array) -> jax.Array:
    codes, bits, offset = operands
    both = [
        tiles.bits_at(codes[jnp.clip(offset // TILE + row + i, 0, len(codes) - 1), column], bits)
        for i in range(2)
    ]
    return jax.lax.dynamic_slice_in_dim(jnp.concatenate(both), offset % TILE, TILE)
