"""The bitmap layout, and its conversions as plain XLA. These define what the kernels must give.

`bits[r, c]` is the word of rows `16 r` to `16 r + 15` of column `c`. Values follow the words strip by strip, and a
tile is two word rows of a strip. Here a word has 2 rows and a strip 2 columns, in place of 16 and 64:

    a . | g      bits  0b01 0b10 | 0b11      values   a b c d e f g h i ?
    . b | h            0b11 0b00 | 0b00      offsets  0       4   6   8 9
    c . | .            0b01 0b01 | 0b01
    d . | .
    ----+--
    e f | i

Values past `offsets[-1]` are padding. A matrix is broken if its offsets do not count its bits.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.indexing import clipped, scatter, unfolded

WORD, TILE, STRIP = 16, 32, 64  # the rows of a word and of a tile, and the columns of a strip


def words(k: int) -> int:
    return -(-k // WORD)


def tile_grid(count: int, n: int) -> tuple[int, int]:
    """Returns the number of strips, and of tiles in each, for `count` word rows of `n` columns."""
    return -(-n // STRIP), -(-count // 2)


def in_tiles(array: Any) -> Any:
    """Rearranges `[..., word rows, n]`, in JAX or NumPy, as `[..., tiles, words]` in the order of storage."""
    *batch, count, n = array.shape
    strips, down = tile_grid(count, n)
    widths = [*[(0, 0)] * len(batch), (0, 2 * down - count), (0, strips * STRIP - n)]
    padded = (np if isinstance(array, np.ndarray) else jnp).pad(array, widths)
    by_strip = padded.reshape(*batch, 2 * down, strips, STRIP).swapaxes(-3, -2)
    in_order = by_strip.reshape(
        *batch, strips * down * 2 * STRIP
    )  # Explicit axes cannot merge and split at once
    return in_order.reshape(*batch, strips * down, 2 * STRIP)


def host_offsets(bits: np.ndarray) -> np.ndarray:
    """Returns the offsets of concrete bits in int64, which cannot overflow."""
    counts = in_tiles(np.bitwise_count(bits)).sum(-1, dtype=np.int64)
    return np.pad(counts.cumsum(-1), [*[(0, 0)] * (counts.ndim - 1), (1, 0)])


@jax.jit
def offsets_of(bits: jax.Array) -> jax.Array:
    """Returns the offsets, of which some are negative if there are 2^31 bits or more."""
    counts = in_tiles(jax.lax.population_count(unfolded(bits))).sum(-1, dtype=jnp.int32)
    return jnp.pad(counts.cumsum(-1, dtype=jnp.int32), [*[(0, 0)] * (counts.ndim - 1), (1, 0)])


@jax.jit
def bits_of(mask: jax.Array) -> jax.Array:
    *batch, k, n = mask.shape
    padded = jnp.pad(mask, [*[(0, 0)] * len(batch), (0, -k % WORD), (0, 0)])
    rows = jnp.unstack(padded.reshape(*batch, words(k), WORD, n), axis=-2)
    return sum((row.astype(jnp.uint16) << b for b, row in enumerate(rows)), jnp.uint16(0))


def is_broken(bits: jax.Array, offsets: jax.Array, nse: int) -> jax.Array:
    offsets = unfolded(offsets)
    return ((offsets != offsets_of(bits)) | (offsets < 0) | (offsets > nse)).any(-1)


def slots(bits: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Returns where in one matrix's values each of these entries lies, given that it is stored."""
    at = clipped(rows // WORD, len(bits)), clipped(columns, bits.shape[1])
    return _starts(bits)[at] + _count_below(bits[at], rows % WORD)


def expand(values: jax.Array, bits: jax.Array, offsets: jax.Array, k: int) -> jax.Array:
    """Expands one matrix, which has some capacity."""
    stored, at = _every_slot(bits, k)
    dense = jnp.where(stored, values[clipped(at, len(values))], jnp.zeros((), values.dtype))
    return spoil(dense, is_broken(bits, offsets, len(values)))


def gather(dense: jax.Array, bits: jax.Array, offsets: jax.Array, nse: int) -> jax.Array:
    """Picks the values of one matrix."""
    stored, at = _every_slot(bits, len(dense))
    values = scatter(jnp.zeros(nse, dense.dtype), jnp.where(stored, at, nse), dense)
    return spoil(values, is_broken(bits, offsets, nse))


def _starts(bits: jax.Array) -> jax.Array:
    """Returns where the values of each of one matrix's words start."""
    (count, n), (strips, down) = bits.shape, tile_grid(*bits.shape)
    counts = in_tiles(jax.lax.population_count(unfolded(bits))).astype(jnp.int32)
    starts = offsets_of(bits)[:-1, None] + counts.cumsum(-1, dtype=jnp.int32) - counts
    return (
        starts.reshape(strips, 2 * down, STRIP).swapaxes(0, 1).reshape(2 * down, strips * STRIP)[:count, :n]
    )


def _count_below(word: jax.Array, bit: jax.Array) -> jax.Array:
    return jax.lax.population_count(word.astype(jnp.int32) & (1 << bit) - 1)


def _every_slot(bits: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns whether each entry of `[k, n]` is stored, and where."""
    word, bit = unfolded(bits)[:, None], jnp.arange(WORD, dtype=jnp.int32)[None, :, None]
    stored, at = word.astype(jnp.int32) >> bit & 1 == 1, _starts(bits)[:, None] + _count_below(word, bit)
    shape = math.prod(at.shape[:2]), bits.shape[1]
    return stored.reshape(shape)[:k], at.reshape(shape)[:k]
