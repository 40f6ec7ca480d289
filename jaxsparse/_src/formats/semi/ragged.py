"""Lowers the ragged 2:4 products to our kernels."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dtypes, native
from jaxsparse._src.core.custom_calls import broadcast_for_handlers, ragged_call
from jaxsparse._src.core.kernels import Grouping, Product
from jaxsparse._src.formats.semi.coded import SemiCoded
from jaxsparse._src.formats.semi.pattern import SemiPattern


@dataclasses.dataclass(frozen=True)
class SemiRaggedKernels:
    pattern: SemiPattern
    product: Product
    platform: str
    grouping: Grouping

    def matmul(self, x: jax.Array, values: jax.Array, transposed: bool) -> jax.Array | None:
        pattern, (k, n), on_cpu = self.pattern, self.pattern.stored_shape, self.platform == "cpu"
        if transposed:
            return self._backward("transposed", x, values, (len(x), k))
        decodes = x.dtype in dtypes.decoded_to(self.platform)
        scale, group_size = None, 0
        if isinstance(pattern, SemiCoded) and decodes:
            values, scale, group_size = pattern.codes, pattern.scale, pattern.group_size
        elif not (
            self._multiplies(x) if x.dtype == values.dtype else decodes and values.dtype in dtypes.EIGHT_BIT
        ):
            return None
        multiple = native.cpu.semi_row_multiple(values.dtype.itemsize)
        if k % native.cpu.semi_row_multiple(x.dtype.itemsize) or n % multiple:
            self.product.warn(
                self.platform,
                f"a 2:4 stack with a side that is no multiple of {multiple} cannot be loaded in whole vectors. "
                f"Pad it to multiples of {multiple}.",
            )
        layer, stored, meta, *scales = pattern.place_in_stack(values) or (None, values, self._meta(), scale)
        if group_size >= k and values.dtype in dtypes.EIGHT_BIT:  # so the epilogue can scale the sums
            scales, group_size = [scale], 0
        return ragged_call(
            "semi_ragged",
            ((len(x), n), dtypes.written(x.dtype, self.product.dtype)),
            [x, stored, meta],
            self.grouping,
            self.product,
            native.cpu.semi_scratch_bytes(1, len(x), k, x.dtype.itemsize) if on_cpu else None,
            layer=layer,
            scale=None if scale is None else scales[0],
            group_size=group_size,
        ).astype(self.product.dtype)

    def sampled(self, a: jax.Array, b: jax.Array) -> jax.Array | None:
        return self._backward("sampled", a, b, (len(self.grouping.sizes), *self.pattern.values_shape))

    def _multiplies(self, x: jax.Array) -> bool:
        """Whether x and values of its own dtype have a kernel, and it is faster than a dense product."""
        if self.platform == "cpu" or x.dtype not in dtypes.FLOATS:
            return x.dtype in dtypes.FLOATS
        sizes = self.grouping.mean(len(x)), *self.pattern.stored_shape, x.dtype.itemsize, x.dtype.itemsize
        return x.dtype in dtypes.HALVES or native.cpu.semi_route(*sizes, False) == native.cpu.SemiRoute.SPARSE

    def _backward(
        self, name: str, first: jax.Array, second: jax.Array, shape: tuple[int, ...]
    ) -> jax.Array | None:
        pattern, dtype = self.pattern, self.product.dtype
        hopper = self.platform == "cuda" and self.product.backend != "portable" and native.on_hopper()
        aligned = not any(size % native.cpu.semi_row_multiple(2) for size in pattern.stored_shape)
        if not (hopper and aligned and first.dtype == second.dtype == dtype and dtype in dtypes.HALVES):
            return None
        # These kernels do not test the pattern, but they give NaN for a negative size.
        grouping = self.grouping._replace(sizes=jnp.where(pattern.broken(), -1, self.grouping.sizes))
        return ragged_call(
            f"semi_ragged_{name}", (shape, dtype), [first, second, self._meta()], grouping, self.product
        )

    def _meta(self) -> jax.Array:
        return broadcast_for_handlers(self.pattern.meta, 2, self.grouping.sizes.shape)
