"""The 2:4 layout, and its conversions as plain XLA. These define what the kernels must give.

Each column of `w[k, n]` is divided into groups of four rows, and two entries of each group are stored:

    rows     0 1 2 3   4 5 6 7   8 9 . .   . . . .      k = 10, padded to 16
    w        a 0 0 b   0 c d 0   e f
    values   a     b     c d     e f       0 0          values[2g], values[2g + 1] of group g
    code     0 | 3<<2  1 | 2<<2  0 | 1<<2  0 | 1<<2     nibble g % 4, lowest first, of meta[g // 4]

A group stores real rows before padding, so the padding of `values` is always its last rows.

A column is broken if its first or its middle word holds a code whose positions do not rise. Everything that is
computed from such a column is NaN.
"""

import jax
import jax.numpy as jnp

from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.dtypes import magnitudes
from jaxsparse._src.core.indexing import clipped

WORD = 16  # rows that one uint16 of meta describes


def words(k: int) -> int:
    return -(-k // WORD)


def live_rows(k: int) -> int:
    """Returns how many rows of `values` are not padding."""
    return k // 4 * 2 + min(k % 4, 2)


def pad_rows(array: jax.Array, rows: int, fill: object = 0) -> jax.Array:
    widths = [(0, 0)] * (array.ndim - 2) + [(0, rows - array.shape[-2]), (0, 0)]
    return jnp.pad(array, widths, constant_values=jnp.asarray(fill, array.dtype))


def pad_columns(array: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)])


def clear_padding(values: jax.Array, k: int) -> jax.Array:
    return pad_rows(values[..., : live_rows(k), :], values.shape[-2])


def in_groups(dense: jax.Array, fill: object = 0) -> jax.Array:
    """Reshapes `[..., k, n]` to `[..., groups, 4, n]`, padding it to whole words."""
    *batch, k, n = dense.shape
    return pad_rows(dense, WORD * words(k), fill).reshape(*batch, 4 * words(k), 4, n)


def positions(meta: jax.Array, ndim: int) -> jax.Array:
    """Returns where in its group each value lies, as `[..., groups, 2, n]`, to broadcast with arrays of `ndim`."""
    meta = jnp.expand_dims(meta, range(meta.ndim - 2, ndim - 2))
    *batch, count, n = meta.shape
    shifts = 2 * jax.lax.broadcasted_iota(jnp.uint16, (*batch, count, 8, n), ndim - 1)
    by_row = (meta[..., None, :] >> shifts & 3).reshape(*batch, 8 * count, n)
    return by_row.reshape(*batch, 4 * count, 2, n)


def broken_columns(meta: jax.Array) -> jax.Array:
    """Returns `[..., 1, n]`: whether each column is broken."""
    if not meta.size:
        return jnp.zeros((*meta.shape[:-2], 1, meta.shape[-1]), bool)
    first, middle = (meta[..., i : i + 1, :] for i in (0, meta.shape[-2] // 2))
    return ~(_is_valid(first) & _is_valid(middle))


def _is_valid(word: jax.Array) -> jax.Array:
    """Whether all four codes are valid. In each nibble, `second + 3 - first` reaches 4 only if the positions rise."""
    return (word >> 2 & 0x3333) + 0x3333 - (word & 0x3333) & 0x4444 == 0x4444


def spoil_broken(array: jax.Array, meta: jax.Array) -> jax.Array:
    """Makes NaN of the broken columns of `array[..., rows, n]`."""
    return spoil(array, jnp.expand_dims(broken_columns(meta), range(meta.ndim - 2, array.ndim - 2)))


def slots(meta: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Returns the row of `values` that stores each entry of the lists, or one past the end if none does."""
    if meta.ndim > 2:
        return jax.vmap(slots)(meta, rows, columns)
    if not meta.size:
        return jnp.zeros_like(rows)
    code = meta[clipped(rows // WORD, len(meta)), clipped(columns, meta.shape[1])]
    code = code.astype(jnp.int32) >> rows % WORD // 4 * 4
    first, second = rows % 4 == code & 3, rows % 4 == code >> 2 & 3
    return jnp.where(first | second, rows // 4 * 2 + second.astype(jnp.int32), 8 * len(meta))


def select(scores: jax.Array) -> jax.Array:
    """Returns the meta that keeps the two highest scores of each group. The earlier row wins a tie."""
    lowest = -jnp.inf if jnp.issubdtype(scores.dtype, jnp.floating) else jnp.iinfo(scores.dtype).min
    group = jnp.unstack(in_groups(scores, lowest), axis=-2)
    wins = [
        sum(
            (group[i] >= group[j] if i < j else group[i] > group[j]).astype(jnp.uint8)
            for j in range(4)
            if j != i
        )
        for i in range(4)
    ]
    first = jnp.where(wins[0] >= 2, 0, jnp.where(wins[1] >= 2, 1, 2))
    second = jnp.where(wins[3] >= 2, 3, jnp.where(wins[2] >= 2, 2, 1))
    *batch, k, n = scores.shape
    codes = jnp.unstack((first | second << 2).astype(jnp.uint16).reshape(*batch, words(k), 4, n), axis=-2)
    return codes[0] | codes[1] << 4 | codes[2] << 8 | codes[3] << 12


def gather(dense: jax.Array, meta: jax.Array) -> jax.Array:
    *batch, k, n = dense.shape
    a, b, c, d = jnp.split(in_groups(dense), 4, axis=-2)
    at = positions(meta, dense.ndim)
    values = jnp.where(at < 2, jnp.where(at == 0, a, b), jnp.where(at == 2, c, d))
    return clear_padding(spoil_broken(values.reshape(*batch, 8 * words(k), n), meta), k)


def expand(values: jax.Array, meta: jax.Array, k: int) -> jax.Array:
    *batch, rows, n = values.shape
    first, second = jnp.split(clear_padding(values, k).reshape(*batch, rows // 2, 2, n), 2, axis=-2)
    first_at, second_at = jnp.split(positions(meta, values.ndim), 2, axis=-2)
    row = jax.lax.broadcasted_iota(jnp.uint16, (*batch, rows // 2, 4, n), values.ndim - 1)
    dense = jnp.where(
        row == first_at, first, jnp.where(row == second_at, second, jnp.zeros((), values.dtype))
    )
    return spoil_broken(dense.reshape(*batch, 2 * rows, n)[..., :k, :], meta)


def pack(dense: jax.Array) -> list[jax.Array]:
    meta = select(magnitudes(dense))
    return [gather(dense, meta), meta]
