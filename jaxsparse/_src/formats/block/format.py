"""The record of the block format."""

import math
from collections.abc import Mapping
from typing import Any

import jax

from jaxsparse._src.core.arguments import as_sizes
from jaxsparse._src.core.format import Format, Variant
from jaxsparse._src.core.grid import block_scores, grid_of
from jaxsparse._src.core.kernels import Kernels, Product
from jaxsparse._src.core.random_patterns import initial_capacity, initial_count, random_mask
from jaxsparse._src.core.ranking import count_kept
from jaxsparse._src.core.sharding import replicate
from jaxsparse._src.formats.block import convert, host
from jaxsparse._src.formats.block.dispatch import BlockKernels
from jaxsparse._src.formats.block.matrix import BlockSparse
from jaxsparse._src.formats.block.pattern import BlockPattern
from jaxsparse._src.formats.block.reference import Reference


def _kernels(pattern: BlockPattern, product: Product, platform: str | None) -> Kernels:
    return Reference(pattern, product) if platform is None else BlockKernels(pattern, product, platform)


def _prune(w: jax.Array, structure: Any, amount: Any, scores: jax.Array | None) -> BlockSparse | None:
    if isinstance(structure, str):
        return None
    w, scores = jax.tree.map(lambda array: replicate(array, -2, -1), (w, scores))
    count = count_kept(math.prod(grid_of(w.shape, structure)), amount, "prune: amount")
    totals = block_scores(jax.lax.stop_gradient(w) if scores is None else scores, structure, scores is None)
    pattern = BlockPattern.from_scores(totals, count, w.shape[-2:], structure)
    return BlockSparse(pattern.gather(w), pattern)


def _random_pattern(
    key: jax.Array,
    shape: tuple[int, int],
    layer: str,
    block_shape: Any,
    sparsity: float | None = None,
    nblocks: int | None = None,
) -> BlockPattern:
    block_shape = as_sizes(block_shape, "block_shape", layer, least=1)
    grid = grid_of(shape, block_shape)
    count = initial_count(sparsity, nblocks, "nblocks", layer, math.prod(grid))
    if count > math.prod(grid):
        raise ValueError(
            f"{layer}: a kernel of shape {shape} has {math.prod(grid)} blocks of {block_shape}, not {count}"
        )
    return BlockPattern.from_grid(
        random_mask(key, grid, count), initial_capacity(count, nblocks), shape, block_shape
    )


def _decode(fields: dict[str, Any], shape: tuple[int, int], node: Mapping[str, Any]) -> BlockPattern:
    h, w = as_sizes(node["block_shape"], "block_shape", "load", least=1)
    return BlockPattern(**fields, block_shape=(h, w), pad=(-shape[0] % h, -shape[1] % w))


BLOCK = Format(
    name="block",
    variants={"block": Variant(BlockSparse, convert.to_block)},
    variant_of=lambda pattern: "block",
    kernels=_kernels,
    options=("block_shape", "nblocks"),
    required_options=("block_shape",),
    capacity_option="nblocks",
    layout_options=lambda pattern: {"block_shape": pattern.arguments()["block_shape"]},
    compress_like=convert.compress_like,
    common_options=convert.common_options,
    standard_layout=lambda pattern: "bsr",
    look_up=convert.look_up,
    panels=convert.panels,
    prune=_prune,
    random_pattern=_random_pattern,
    candidate=host.candidate,
    host_places=host.host_places,
    decode=_decode,
)
