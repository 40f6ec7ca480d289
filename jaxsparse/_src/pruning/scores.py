"""Pruning by a score for each entry: its magnitude or, in Wanda, that times the norm of its input feature.

Wanda: Sun, Liu, Bair and Kolter, "A Simple and Effective Pruning Approach for Large Language Models", 2023.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsparse._src.core.dtypes import acc_dtype, magnitudes
from jaxsparse._src.core.grid import block_scores, grid_of, in_blocks
from jaxsparse._src.core.ranking import highest
from jaxsparse._src.core.sharding import replicate
from jaxsparse._src.core.structures import group_of, highest_in_groups
from jaxsparse._src.formats.semi.matrix import keep_largest
from jaxsparse._src.pruning.prune import Layout

_DEAD = (
    1e-8  # the norm of a feature that was always zero, over the largest: its weights go first, by magnitude
)


def sides_of(pattern: Layout) -> tuple[int, int]:
    return (1, 1) if isinstance(pattern, str) else pattern


def units(shape: tuple[int, ...], pattern: Layout) -> int:
    """Counts the entries or blocks of one matrix."""
    return math.prod(grid_of(shape, sides_of(pattern)))


def shares(count: int, sizes: np.ndarray) -> np.ndarray:
    """Divides `count` into whole numbers, in proportion to the sizes."""
    return np.diff(count * np.cumsum(sizes) // sizes.sum(), prepend=0)


def over_entries(grid: jax.Array, sides: tuple[int, int], shape: tuple[int, ...]) -> jax.Array:
    return grid.repeat(sides[0], 0).repeat(sides[1], 1)[: shape[0], : shape[1]]


def by_magnitude(w: jax.Array, pattern: Layout, count: int) -> jax.Array:
    """Keeps the `count` largest entries or blocks of `w[in, out]`, and makes the rest zero."""
    return jnp.where(largest(w, pattern, count), w, 0)


def by_wanda(w: jax.Array, squares: jax.Array, pattern: Layout, count: int) -> jax.Array:
    """Prunes by Wanda, from each input's sum of `squares`. Without structure, each output keeps an equal share."""
    weighted = _weighted(w, squares)
    if pattern == "unstructured":
        return jnp.where(
            highest(magnitudes(weighted).T[:, None], shares(count, np.ones(w.shape[1], int)))[:, 0].T, w, 0
        )
    return jnp.where(largest(weighted, pattern, count), w, 0)


def largest(w: jax.Array, pattern: Layout, count: ArrayLike) -> jax.Array:
    """Marks the largest entries or blocks that the pattern allows."""
    if isinstance(pattern, tuple):
        return over_entries(highest(block_scores(w, pattern, True), count), pattern, w.shape)
    if pattern == "2:4":
        return keep_largest(w).mask()
    group = group_of(pattern)
    return highest_in_groups(replicate(magnitudes(w), -2), *group) if group else highest(magnitudes(w), count)


@jax.jit
def _weighted(w: jax.Array, squares: jax.Array) -> jax.Array:
    norms = jnp.sqrt(squares / jnp.where(squares.any(), squares.max(), 1))
    return w.astype(acc_dtype(w.dtype)) * jnp.maximum(norms, _DEAD).astype(acc_dtype(w.dtype))[:, None]


@jax.jit(static_argnums=2)
def global_keys(w: jax.Array, squares: jax.Array | None, sides: tuple[int, int]) -> jax.Array:
    """Returns uint32 keys that rank entries or blocks across layers.

    Inputs differ in scale from layer to layer, so a weighted score counts relative to those of its own layer.
    """
    sizes = jnp.abs(w if squares is None else _weighted(w, squares)).astype(jnp.float32)
    most = sizes.max(initial=0, where=jnp.isfinite(sizes))
    unit = jnp.ldexp(jnp.float32(1), jnp.frexp(most)[1].clip(-126, 126))  # which keeps squares in range
    if sides != (1, 1):
        sizes = jnp.sqrt(in_blocks(jnp.square(sizes / unit), sides).sum((1, 3))) * unit
    if squares is not None:
        sizes /= jnp.where(most > 0, jnp.sqrt(jnp.square(sizes / unit).mean()) * unit, 1)
    return magnitudes(sizes).ravel()


def global_counts(keys: Callable[[], Iterable[jax.Array]], count: int) -> Sequence[int]:
    """Counts how many of the `count` highest keys each array has. The earlier wins a tie.

    It holds one array at a time, and finds the last key that is kept sixteen bits at a time.
    """
    last, wanted = 0, count
    for shift in 16, 0:
        totals = sum(np.asarray(_histogram(part, np.uint32(last), shift), np.int64) for part in keys())
        from_top = np.cumsum(np.flip(totals))
        place = int(np.searchsorted(from_top, wanted))
        wanted -= int(from_top[place - 1]) if place else 0
        last |= 0xFFFF - place << shift
    counts = []
    for part in keys():
        tied = min(wanted, int((part == np.uint32(last)).sum(dtype=jnp.uint32)))
        counts.append(int((part > np.uint32(last)).sum(dtype=jnp.uint32)) + tied)
        wanted -= tied
    return counts


@jax.jit(static_argnums=2)
def _histogram(keys: jax.Array, last: jax.Array, shift: int) -> jax.Array:
    """Counts each value of sixteen bits, among the keys whose higher bits are those of `last`."""
    counted = (keys >> 16 == last >> 16) | (shift == 16)
    return jnp.zeros(1 << 16, jnp.uint32).at[keys >> shift & 0xFFFF].add(counted.astype(jnp.uint32))
