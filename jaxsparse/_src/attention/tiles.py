"""How an attention mask is laid out, in tiles of 128 queries by 128 keys.

`tiles[rows, columns]` holds a code for each. A code from 0 up is the number of a partial tile's bits, and bit
`j % 32` of `bits[code, i, j // 32]` says whether its query `i` may see its key `j`. Bits past the edge are 0.

`labels[tiles, 132]` holds those of a tile's 128 tokens, and then the least and the most of them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.indexing import scatter, take_or_fill

TILE = 128
WORDS = TILE // 32

FULL, EMPTY = -1, -2
LOST = -3  # a partial tile that did not fit in the table of bits. Attention gives NaN in its rows.
PARTIAL = 0  # among kinds, which say only that a tile may be partial

_AT_ONCE = 1024  # tiles, while building

Sides = tuple[int, int]
BitsOf = Callable[..., jax.Array]


def grid(sides: tuple[int, ...]) -> Sides:
    return -(-sides[0] // TILE), -(-sides[1] // TILE)


def pack(allowed: jax.Array) -> jax.Array:
    flags = allowed.reshape(*allowed.shape[:-1], -1, 32).astype(jnp.uint32)
    return (flags << jax.lax.broadcasted_iota(jnp.uint32, flags.shape, flags.ndim - 1)).sum(-1, jnp.uint32)


def unpack(bits: jax.Array) -> jax.Array:
    shifts = jax.lax.broadcasted_iota(jnp.uint32, (*bits.shape, 32), bits.ndim)
    return (bits[..., None] >> shifts & 1 == 1).reshape(*bits.shape[:-1], 32 * bits.shape[-1])


def tokens(line: jax.Array) -> jax.Array:
    return line * TILE + jnp.arange(TILE, dtype=jnp.int32)


def inside(sides: Sides, row: jax.Array, column: jax.Array) -> jax.Array:
    """Returns the bits of a full tile."""
    return jnp.where((tokens(row) < sides[0])[:, None], pack(tokens(column) < sides[1])[None], 0)


def bits_at(code: jax.Array, bits: jax.Array) -> jax.Array:
    """Returns the bits of a tile of any kind. A full tile has them all, past the edge too."""
    stored = jax.lax.dynamic_index_in_dim(bits, jnp.maximum(code, 0), keepdims=False)
    return jnp.where(code >= 0, stored, jnp.where(code == FULL, ~jnp.uint32(0), 0))


def kinds(some: Any, every: Any) -> Any:
    """Classifies tiles by whether some or all entries may be allowed. NumPy input stays NumPy, even under `jit`."""
    xp = every.__array_namespace__()
    return xp.where(every, FULL, xp.where(some, PARTIAL, EMPTY)).astype("int32")


def ends(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first and last token of each tile."""
    first = np.arange(0, count, TILE, dtype=np.int32)
    return first, np.minimum(first + TILE, count) - 1


def band_kinds(sides: Sides, left: Any, right: Any) -> Any:
    """Classifies tiles for queries that see so many keys before and after their own index, each `[..., 1, 1]`."""
    (top, bottom), (first, last) = (
        tuple(end.reshape(*[1] * (left.ndim - 1), -1) for end in ends(size)) for size in sides
    )
    top, bottom = top.mT, bottom.mT
    return kinds(
        (top - left <= last) & (first - right <= bottom), (bottom - left <= first) & (last - right <= top)
    )


def in_tiles(labels: jax.Array) -> jax.Array:
    """Lays out `labels[..., tokens]`. The last token's fills the last tile."""
    padded = jnp.pad(labels, [*[(0, 0)] * (labels.ndim - 1), (0, -labels.shape[-1] % TILE)], "edge")
    own = padded.reshape(*labels.shape[:-1], -1, TILE)
    return jnp.concatenate([own, *[own.min(-1, keepdims=True), own.max(-1, keepdims=True)] * 2], -1)


def label_kinds(of_queries: jax.Array, of_keys: jax.Array) -> jax.Array:
    (low, high), (first, last) = (
        (labels[..., TILE, None], labels[..., TILE + 1, None]) for labels in (of_queries, of_keys)
    )
    return kinds((low <= last.mT) & (high >= first.mT), (low == last.mT) & (high == first.mT))


def is_lost(codes: jax.Array, bits: jax.Array) -> jax.Array:
    return (codes < EMPTY) | (codes >= bits.shape[-3])


def over(fn: Callable[[jax.Array, jax.Array], Any], places: jax.Array, columns: int, copies: int) -> Any:
    """Maps `fn(row, column)` over the tiles at these flat places, in bounded memory if it works on so many `copies`."""
    return jax.lax.map(
        lambda place: fn(*divmod(place, columns)), places, batch_size=max(1, _AT_ONCE // copies)
    )


@jax.jit(static_argnames=("bits_of", "sides", "capacity", "copies"))
def assemble(
    found: jax.Array, operands: Any, shared: Any, bits_of: BitsOf, sides: Sides, capacity: int, copies: int
) -> tuple[jax.Array, jax.Array]:
    """Builds masks whose tiles have these kinds. Mask `i` has the bits `bits_of(operands[i], row, column, *shared)`."""

    def one(found: jax.Array, operand: Any) -> tuple[jax.Array, jax.Array]:
        def tile(row: jax.Array, column: jax.Array) -> tuple[jax.Array, jax.Array]:
            every = inside(sides, row, column)
            bits = bits_of(operand, row, column, *shared) & every
            return kinds((bits != 0).any(), (bits == every).all()), bits

        wanted = (found == PARTIAL).ravel()
        numbers = jnp.where(wanted, jnp.cumsum(wanted, dtype=jnp.int32) - 1, capacity)
        places = scatter(jnp.zeros(capacity, jnp.int32), numbers, jnp.arange(found.size, dtype=jnp.int32))
        exact, bits = over(tile, places, found.shape[1], copies)
        codes = jnp.where(exact == PARTIAL, jnp.arange(capacity, dtype=jnp.int32), exact)
        codes = take_or_fill(codes, numbers, LOST)
        return jnp.where(found == PARTIAL, codes.reshape(found.shape), found), bits

    return jax.vmap(one)(found, operands)
