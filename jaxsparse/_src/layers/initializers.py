"""How a sparse layer starts."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.block.pattern import BlockPattern, grid_of
from jaxsparse._src.core.arguments import as_count, as_sizes
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.csr.pattern import CsrPattern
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
    block_shape = as_sizes(block_shape, "block_shape", layer, least=1)
    grid = grid_of(shape, block_shape)
    count = _count(sparsity, nblocks, "nblocks", layer, math.prod(grid))
    if count > math.prod(grid):
        raise ValueError(
            f"{layer}: a kernel of shape {shape} has {math.prod(grid)} blocks of {block_shape}, not {count}"
        )
    return BlockPattern.from_grid(_random_mask(key, grid, count), count, shape, block_shape)


def random_csc_pattern(
    key: jax.Array, shape: tuple[int, int], sparsity: float | None, nse: int | None, layer: str
) -> CsrPattern:
    count = _count(sparsity, nse, "nse", layer, math.prod(shape))
    if count > math.prod(shape):
        raise ValueError(f"{layer}: a kernel of shape {shape} has {math.prod(shape)} entries, not {count}")
    return CsrPattern.from_mask(_random_mask(key, shape, count), count, transposed=True)


def _count(sparsity: float | None, given: int | None, name: str, layer: str, of: int) -> int:
    if (sparsity is None) == (given is None):
        raise ValueError(f"{layer} needs either sparsity or {name}, but got {sparsity=} and {name}={given}")
    return count_kept(of, sparsity, f"{layer}: sparsity") if given is None else as_count(given, name, layer)


def _random_mask(key: jax.Array, shape: tuple[int, int], count: int) -> jax.Array:
    """Columns get equal shares, to within one, so that no output is starved of inputs."""
    rank_key, tie_key = jax.random.split(key)
    ranks = jnp.argsort(jax.random.bits(rank_key, shape), axis=0).astype(jnp.int32)
    ties = jax.random.permutation(tie_key, jnp.arange(shape[1], dtype=jnp.int32))[None]
    share, spare = divmod(count, max(1, shape[1]))
    return ranks < share + (ties < spare).astype(jnp.int32)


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
