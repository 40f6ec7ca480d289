"""How a sparse layer starts."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.block.matrix import as_count, as_sizes
from jaxsparse._src.block.pattern import BlockPattern, grid_of
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.ops.quantized import as_bytes, quantize
from jaxsparse._src.pruning.prune import count_kept
from jaxsparse._src.semi.pattern import SemiPattern


def random_semi_pattern(key: jax.Array, shape: tuple[int, int]) -> SemiPattern:
    return SemiPattern.from_scores(jax.random.bits(key, shape, "uint16"))


def random_block_pattern(
    key: jax.Array,
    shape: tuple[int, int],
    block_shape: Any,
    sparsity: float | None,
    nblocks: int | None,
    layer: str,
) -> BlockPattern:
    """Block columns get equal shares, to within one, so that no output is starved of inputs."""
    block_shape = as_sizes(block_shape, "block_shape", layer, least=1)
    grid = grid_of(shape, block_shape)
    if (sparsity is None) == (nblocks is None):
        raise ValueError(f"{layer} needs either sparsity or nblocks, but got {sparsity=} and {nblocks=}")
    count = (
        count_kept(math.prod(grid), sparsity, f"{layer}: sparsity")
        if nblocks is None
        else as_count(nblocks, layer)
    )
    if count > math.prod(grid):
        raise ValueError(
            f"{layer}: a kernel of shape {shape} has {math.prod(grid)} blocks of {block_shape}, not {count}"
        )
    rank_key, tie_key = jax.random.split(key)
    ranks = jnp.argsort(jax.random.bits(rank_key, grid), axis=0).astype(jnp.int32)
    ties = jax.random.permutation(tie_key, jnp.arange(grid[1], dtype=jnp.int32))[None]
    return BlockPattern.from_grid(ranks * grid[1] + ties < count, count, shape, block_shape)


def initial_values(kernel: jax.Array, pattern: Pattern) -> jax.Array:
    """A fresh dense kernel's entries at a random pattern, scaled to keep the dense layer's output variance."""
    return pattern.gather(kernel.mT if pattern.transposed else kernel) * math.sqrt(1 / (pattern.density or 1))


def quantized(matrix: SparseMatrix, layer: Any) -> SparseMatrix:
    """The matrix as a layer's `quantize` and `quantize_activations` ask for it."""
    name = type(layer).__name__
    if layer.quantize is None:
        if layer.quantize_activations:
            raise ValueError(f"{name}: quantize_activations needs quantize=, the dtype of the weights")
        return matrix
    return quantize(
        matrix, as_bytes(layer.quantize, f"{name}: quantize"), activations=layer.quantize_activations
    )
