"""Patterns that are 2:4 along both axes, as plain XLA. This defines which entries the kernels must choose.

A tile of 4 by 4 keeps the pattern with the largest sum of keys, and the first of `PATTERNS` wins a tie. Keys are
whole numbers, so their sums do not depend on the order of adding, nor on how a device treats subnormals.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core import dtypes
from jaxsparse._src.formats.semi import layout


def _patterns() -> np.ndarray:
    pairs = [[i in pair for i in range(4)] for pair in itertools.combinations(range(4), 2)]
    tiles = np.array(list(itertools.product(pairs, repeat=4)))
    return tiles[(tiles.sum(1) == 2).all(1)].reshape(-1, 16)


PATTERNS = _patterns()  # the 90 with two entries in every row and column


def _sizes(dense: jax.Array) -> tuple[jax.Array, int, int]:
    """Returns the bits of each magnitude as uint32, and how many of them are exponent and fraction."""
    if dense.dtype not in dtypes.FLOATS:
        dense = jnp.abs(dense if jnp.iscomplexobj(dense) else dense.astype(jnp.float32))
    bits, info = dtypes.magnitudes(dense) >> 1, jnp.finfo(dense.dtype)
    if info.bits < 64:
        return bits.astype(jnp.uint32), info.nexp, info.nmant
    inexact = (bits << 33 != 0).astype(bits.dtype)
    return (bits >> 31 | inexact).astype(jnp.uint32), info.nexp, info.nmant - 31


def _keys(tiles: jax.Array) -> jax.Array:
    """Rounds magnitudes `[..., 16]` up to multiples of 2^-21 of the power of two above the largest.

    A tile that is not finite ranks NaN far above infinity, and that far above all other nonzeros.
    """
    sizes, exponent_bits, fraction_bits = _sizes(tiles)
    infinity = np.uint32(((1 << exponent_bits) - 1) << fraction_bits)
    exponents = jnp.maximum(sizes >> fraction_bits, 1)
    mantissas = (sizes - ((exponents - 1) << fraction_bits)) << (23 - fraction_bits)
    shifts = jnp.minimum(exponents.max(-1, keepdims=True) - exponents + 3, 24)
    ranks = jnp.where(sizes > infinity, 1 << 21, jnp.where(sizes == infinity, 1 << 17, jnp.minimum(sizes, 1)))
    finite = sizes.max(-1, keepdims=True) < infinity
    return jnp.where(finite, (mantissas + (1 << shifts) - 1) >> shifts, ranks).astype(jnp.int32)


def sparsify(dense: jax.Array) -> list[jax.Array]:
    """Returns the values and meta of what is kept of whole tiles, and then those of its transpose."""
    *batch, k, n = dense.shape
    tiles = dense.reshape(*batch, k // 4, 4, n // 4, 4).swapaxes(-3, -2)
    acc = _keys(tiles.reshape(*tiles.shape[:-2], 16)) @ PATTERNS.T.astype(np.int32)
    kept = jnp.asarray(PATTERNS, jnp.uint8)[acc.argmax(-1)].reshape(tiles.shape)
    kept = kept.swapaxes(-3, -2).reshape(dense.shape)
    meta, meta_t = layout.select(kept), layout.select(kept.mT)
    return [layout.gather(dense, meta), meta, layout.gather(dense.mT, meta_t), meta_t]


def transpose(values: jax.Array, meta: jax.Array, meta_t: jax.Array) -> jax.Array:
    """Returns the values that the transposed matrix has at `meta_t`."""
    return layout.gather(layout.expand(values, meta, meta_t.shape[-1]).mT, meta_t)
