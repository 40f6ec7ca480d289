"""What the formats share in drawing the random pattern that a new layer starts with."""

import math

import jax
import jax.numpy as jnp

from jaxsparse._src.core.arguments import as_count
from jaxsparse._src.core.ranking import count_kept


def initial_count(sparsity: float | None, given: int | None, name: str, layer: str, of: int) -> int:
    if (sparsity is None) == (given is None):
        raise ValueError(f"{layer} needs either sparsity or {name}, but got {sparsity=} and {name}={given}")
    return count_kept(of, sparsity, f"{layer}: sparsity") if given is None else as_count(given, name, layer)


def initial_capacity(count: int, given: int | None) -> int:
    """Returns a new layer's capacity.

    With no entries it gets one place of padding, unless the caller chose otherwise.
    """
    return max(1, count) if given is None else count


def random_mask(key: jax.Array, shape: tuple[int, int], count: int) -> jax.Array:
    """Draws a mask with `count` entries. Columns get equal shares, so that no output is starved of inputs."""
    rank_key, tie_key = jax.random.split(key)
    ranks = jnp.argsort(jax.random.bits(rank_key, shape), axis=0).astype(jnp.int32)
    ties = jax.random.permutation(tie_key, jnp.arange(shape[1], dtype=jnp.int32))[None]
    share, spare = divmod(count, max(1, shape[1]))
    return ranks < share + (ties < spare).astype(jnp.int32)


def random_entries(
    key: jax.Array, shape: tuple[int, int], layer: str, sparsity: float | None, nse: int | None
) -> tuple[jax.Array, int]:
    """Returns the mask and the capacity of a new layer with no structure."""
    count = initial_count(sparsity, nse, "nse", layer, math.prod(shape))
    if count > math.prod(shape):
        raise ValueError(f"{layer}: a kernel of shape {shape} has {math.prod(shape)} entries, not {count}")
    return random_mask(key, shape, count), initial_capacity(count, nse)
