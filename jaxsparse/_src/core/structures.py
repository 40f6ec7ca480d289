"""Which entries stay when a matrix is pruned to N:M, or with no structure."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.dtypes import magnitudes
from jaxsparse._src.core.ranking import count_kept, highest, sort_keys
from jaxsparse._src.core.sharding import replicate

_MOST_COMPARED = 32  # the longest group in which comparing every pair is faster than a search


def group_of(structure: Any) -> tuple[int, int] | None:
    """Returns N and M of a structure "N:M", which keeps N of every M consecutive rows, and None for any other."""
    match = isinstance(structure, str) and re.fullmatch(r"([1-9][0-9]{0,8}):([1-9][0-9]{0,8})", structure)
    return (int(match[1]), int(match[2])) if match else None


def kept_entries(
    w: jax.Array, structure: str, amount: Any, scores: jax.Array | None
) -> tuple[jax.Array, int]:
    """Returns the mask of the entries that stay, and how many those are in each matrix."""
    ranked = replicate(magnitudes(jax.lax.stop_gradient(w)) if scores is None else scores, -2, -1)
    if group := group_of(structure):
        return highest_in_groups(ranked, *group), count_in_groups(w.shape, *group)
    count = count_kept(math.prod(w.shape[-2:]), amount, "prune: amount")
    return highest(ranked, count), count


def count_in_groups(shape: tuple[int, ...], kept: int, size: int) -> int:
    """Counts the entries of one matrix that stay, if `kept` of every `size` rows do."""
    whole, left = divmod(shape[-2], size)
    return (whole * kept + min(left, kept)) * shape[-1]


@jax.jit(static_argnums=(1, 2))
def highest_in_groups(scores: jax.Array, kept: int, size: int) -> jax.Array:
    """Marks the `kept` highest of every `size` rows in each column, as `highest` ranks. The last group may be short."""
    *batch, k, n = scores.shape
    size = max(1, min(size, k))
    padded = jnp.pad(sort_keys(scores), [*[(0, 0)] * len(batch), (0, -k % size), (0, 0)])
    groups = padded.reshape(*batch, -(-k // size), size, n)
    if size > _MOST_COMPARED:
        mask = highest(groups.mT[..., None], min(kept, size))[..., 0].mT
    else:
        row = jax.lax.broadcasted_iota(jnp.int32, groups.shape, groups.ndim - 2)
        rivals = enumerate(jnp.split(groups, size, -2))
        losses = [
            jnp.where(i < row, rival >= groups, rival > groups).astype(jnp.uint8) for i, rival in rivals
        ]
        mask = sum(losses, jnp.uint8(0)) < min(kept, size)
    return mask.reshape(padded.shape)[..., :k, :]
