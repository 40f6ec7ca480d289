"""Lowers the bitmap products to our kernels or to a dense product. ffi/bitmap/cuda_route.h has the rules for a GPU."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dense_route, dtypes, native
from jaxsparse._src.core.custom_calls import call, options
from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.epilogue import EpilogueArgs
from jaxsparse._src.core.kernels import Product
from jaxsparse._src.formats.bitmap import primitives
from jaxsparse._src.formats.bitmap.pattern import BitmapPattern


@dataclasses.dataclass(frozen=True)
class BitmapKernels:
    """The bitmap products. With no platform they are the reference, which multiplies the expanded matrix."""

    pattern: BitmapPattern
    product: Product
    platform: str | None

    def matmul(
        self, x: jax.Array, values: jax.Array, epilogue_args: EpilogueArgs, transposed: bool
    ) -> jax.Array:
        source, target = self.product.sides(transposed)
        x, epilogue_args = jnp.moveaxis(x, source, -1), epilogue_args.with_features_last(source)
        tokens, pattern = math.prod(x.shape[values.ndim - 1 : -1]), self.pattern
        if self.platform == "cuda" and x.dtype in dtypes.EIGHT_BIT and self.product.dtype in dtypes.FLOATS:
            x = x.astype(jnp.bfloat16)  # which holds them exactly
        if self.decodes(x, tokens, transposed):
            y = self._decoded(x, values, epilogue_args, tokens, transposed)
        else:
            y = dense_route.matmul(
                x,
                values,
                lambda values: primitives.expand_on(
                    self.platform, values, pattern.bits, pattern.offsets, pattern.k
                ),
                pattern.broken,
                epilogue_args,
                self.product,
                self.platform,
                transposed,
            )
        return jnp.moveaxis(y, -1, target)

    def sampled(self, a: jax.Array, b: jax.Array, batch_ndim: int) -> jax.Array:
        dense = dense_route.outer(a, b, batch_ndim, self.product, self.platform)
        return primitives.gather_on(
            self.platform, dense, self.pattern.bits, self.pattern.offsets, self.pattern.nse
        )

    def decodes(self, x: jax.Array, tokens: int, transposed: bool) -> bool:
        if self.platform != "cuda":
            return self.platform == "cpu" and x.dtype in dtypes.NATIVE
        if x.dtype not in dtypes.FLOATS[:3]:
            self.product.warn(
                self.platform, f"this product expands a Bitmap, because no kernel takes {x.dtype}."
            )
            return False
        hopper = self.product.backend != "portable" and native.on_hopper()
        sizes = *self.pattern.stored_shape, x.dtype.itemsize
        return tokens <= native.cpu.bitmap_most_decoded_tokens(*sizes, transposed, hopper)

    def _decoded(
        self, x: jax.Array, values: jax.Array, epilogue_args: EpilogueArgs, tokens: int, transposed: bool
    ) -> jax.Array:
        product, pattern, batch = self.product, self.pattern, values.shape[:-1]
        if self.platform == "cuda" and x.dtype == jnp.float32 and values.dtype in dtypes.EIGHT_BIT:
            product.warn(
                self.platform,
                "8-bit values are widened in memory to meet float32. Cast x to bfloat16 or float16.",
            )
            plain = dataclasses.replace(self, product=product.replace(activation=None, dtype=x.dtype))
            y = plain._decoded(x, values.astype(x.dtype), EpilogueArgs(), tokens, transposed)
            return epilogue_args.finish(y, -1, product.activation, product.dtype)
        shape = *x.shape[:-1], pattern.stored_shape[not transposed]
        results = [(shape, dtypes.written(x.dtype, product.dtype))]
        if self.platform == "cpu":
            size = native.cpu.bitmap_scratch_bytes(math.prod(batch), tokens, x.shape[-1], x.dtype.itemsize)
            results.append(((size,), jnp.dtype(jnp.uint8)))
        place = pattern.place_in_stack(values)
        operands = (
            (*place[1:], place[0])
            if place
            else (values, *primitives.pattern_operands(pattern.bits, pattern.offsets, batch))
        )
        attributes = {
            "options": options(product, epilogue_args),
            "transposed": transposed,
            "layered": bool(place),
        }
        y = call("bitmap_matmul", results, x, *operands, *epilogue_args.present(), **attributes)[0]
        if self.platform == "cpu" and x.dtype == jnp.int8:  # integer sums cannot show a broken tile
            y = spoil(y, pattern.broken())
        return y.astype(product.dtype)
