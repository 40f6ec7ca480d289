"""Lowers the ragged bitmap products to our kernels."""

import dataclasses
from typing import Any

import jax

from jaxsparse._src.core import dtypes, native
from jaxsparse._src.core.custom_calls import ragged_call
from jaxsparse._src.core.kernels import Grouping, Product
from jaxsparse._src.formats.bitmap import primitives
from jaxsparse._src.formats.bitmap.dispatch import BitmapKernels
from jaxsparse._src.formats.bitmap.pattern import BitmapPattern


@dataclasses.dataclass(frozen=True)
class BitmapRaggedKernels:
    pattern: BitmapPattern
    product: Product
    platform: str
    grouping: Grouping

    def matmul(self, x: jax.Array, values: jax.Array, transposed: bool) -> jax.Array | None:
        pattern, on_cpu = self.pattern, self.platform == "cpu"
        widens = values.dtype in dtypes.EIGHT_BIT and x.dtype in dtypes.decoded_to(self.platform)
        if transposed or not (widens or (x.dtype == values.dtype and x.dtype in dtypes.FLOATS)):
            return None
        # A loop waits for the host at each tile, which costs tensor cores more than it could save them.
        plain = BitmapKernels(pattern, self.product, self.platform)
        if x.dtype not in dtypes.HALVES and not plain.decodes(x, self.grouping.mean(len(x)), transposed):
            return None
        own: Any = None, values, *primitives.pattern_operands(pattern.bits, pattern.offsets, values.shape[:1])
        layer, *leaves = pattern.place_in_stack(values) or own
        return ragged_call(
            "bitmap_ragged",
            ((len(x), pattern.stored_shape[1]), dtypes.written(x.dtype, self.product.dtype)),
            [x, *leaves],
            self.grouping,
            self.product,
            native.cpu.bitmap_scratch_bytes(1, *x.shape, x.dtype.itemsize) if on_cpu else None,
            layer=layer,
        ).astype(self.product.dtype)

    def sampled(self, a: jax.Array, b: jax.Array) -> None:
        return None
