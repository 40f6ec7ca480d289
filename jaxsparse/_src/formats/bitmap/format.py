"""The record of the bitmap format."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxsparse._src.core.arguments import as_count
from jaxsparse._src.core.format import Format, Variant
from jaxsparse._src.core.random_patterns import random_entries
from jaxsparse._src.core.structures import kept_entries
from jaxsparse._src.formats.bitmap import convert, host, layout
from jaxsparse._src.formats.bitmap.dispatch import BitmapKernels
from jaxsparse._src.formats.bitmap.matrix import Bitmap
from jaxsparse._src.formats.bitmap.pattern import BitmapInStack, BitmapPattern
from jaxsparse._src.formats.bitmap.ragged import BitmapRaggedKernels


def _dense_from(pattern: BitmapPattern) -> int:
    """Follows the times of large weights in docs/performance.md. Unpacking takes much the same time at any density."""
    return 200 if pattern.shape[-1] >= 8192 else 50


def _prune(w: jax.Array, structure: Any, amount: Any, scores: jax.Array | None) -> Bitmap | None:
    if not isinstance(structure, str):
        return None
    pattern = BitmapPattern.from_mask(*kept_entries(w, structure, amount, scores))
    return Bitmap(pattern.gather(w), pattern)


def _random_pattern(
    key: jax.Array, shape: tuple[int, int], layer: str, sparsity: float | None = None, nse: int | None = None
) -> BitmapPattern:
    return BitmapPattern.from_mask(*random_entries(key, shape, layer, sparsity, nse))


def _decode(fields: dict[str, Any], shape: tuple[int, int], node: Mapping[str, Any]) -> BitmapPattern:
    return BitmapPattern(
        **fields, pad=-shape[0] % layout.WORD, capacity=as_count(node["capacity"], "nse", "load")
    )


BITMAP = Format(
    name="bitmap",
    variants={"bitmap": Variant(Bitmap, convert.to_bitmap)},
    variant_of=lambda pattern: "bitmap",
    kernels=BitmapKernels,
    ragged_kernels=BitmapRaggedKernels,
    options=("nse", "axis"),
    capacity_option="nse",
    layout_options=lambda pattern: {"axis": -1 if pattern.transposed else -2},
    compress_like=convert.compress_like,
    common_options=convert.common_options,
    expands_cheaply=True,
    in_stack=BitmapInStack.of,
    panels=convert.panels,
    prune=_prune,
    random_pattern=_random_pattern,
    candidate=host.candidate,
    dense_from=_dense_from,
    host_places=host.host_places,
    decode=_decode,
)
