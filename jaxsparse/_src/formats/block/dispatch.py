"""Lowers the block products to the custom calls of ffi/block/handlers.h, by the rules of ffi/block/cuda_route.h."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dtypes, native
from jaxsparse._src.core.custom_calls import broadcast_for_handlers, call, options
from jaxsparse._src.core.epilogue import EpilogueArgs
from jaxsparse._src.core.kernels import Product
from jaxsparse._src.formats.block.pattern import BlockPattern
from jaxsparse._src.formats.block.reference import Reference

# A smaller product takes too little time to deserve a warning.
_LARGE = 1 << 26


@dataclasses.dataclass(frozen=True)
class BlockKernels:
    pattern: BlockPattern
    product: Product
    platform: str

    def matmul(
        self, x: jax.Array, values: jax.Array, epilogue_args: EpilogueArgs, transposed: bool
    ) -> jax.Array:
        if x.dtype not in dtypes.NATIVE:
            return Reference(self.pattern, self.product).matmul(x, values, epilogue_args, transposed)
        batch, (source, target) = values.shape[:-3], self.product.sides(transposed)
        tokens = x.size // x.shape[source] // math.prod(batch)
        k, n = self.pattern.stored_shape[:: -1 if transposed else 1]
        # Kernels take tokens that come last only if they are one dimension.
        in_place = x.ndim == len(batch) + 2
        if self.platform == "cpu":
            scratch = native.cpu.block_copy_bytes(math.prod(batch), tokens, k, x.dtype.itemsize, False)
        else:
            scratch = native.cpu.block_cuda_scratch_bytes(math.prod(batch), n)
            hopper = self._suits_hopper()
            if x.dtype == jnp.float8_e4m3fn and not (hopper and self.product.allows_fp8_sums):
                x = x.astype(jnp.bfloat16)
            in_place &= hopper and native.cpu.block_keeps_tokens_last(tokens, x.dtype.itemsize)
            self._warn_if_general(x.dtype, tokens)

        moved = jnp.moveaxis(x, source, -1)
        shape = [*moved.shape[:-1], n]
        first, second = (in_place and axis == -2 for axis in (source, target))
        if second:
            shape[-2:] = n, tokens
        y = call(
            "block_matmul",
            [(shape, dtypes.written(x.dtype, self.product.dtype)), ((scratch,), jnp.uint8)],
            x if first else moved,
            values,
            *self._walk(not transposed, batch),
            *epilogue_args.present(),
            options=options(self.product, epilogue_args),
            axes=_axes(not transposed, first, second, k_last=transposed),
        )[0].astype(self.product.dtype)
        return y if second else jnp.moveaxis(y, -1, target)

    def sampled(self, a: jax.Array, b: jax.Array, batch_ndim: int) -> jax.Array:
        if a.dtype not in dtypes.NATIVE:
            return Reference(self.pattern, self.product).sampled(a, b, batch_ndim)
        if a.dtype == jnp.float8_e4m3fn:
            a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
        batch, (k, n), axes = a.shape[:batch_ndim], self.pattern.stored_shape, self.product.axes
        tokens, scratch = a.size // k // math.prod(batch), 1
        if self.platform == "cpu":
            scratch = sum(
                native.cpu.block_copy_bytes(math.prod(batch), tokens, size, a.dtype.itemsize, True)
                for size in (k, n)
            )
        self._warn_if_general(a.dtype if a.dtype in dtypes.HALVES else jnp.dtype(jnp.float32), tokens)
        if a.ndim != batch_ndim + 2:
            a, b, axes = jnp.moveaxis(a, axes[0], -1), jnp.moveaxis(b, axes[1], -1), (-1, -1)
        dtype = a.dtype if a.dtype == self.product.dtype != jnp.int8 else dtypes.acc_dtype(a.dtype)
        by_column = n >= k  # so that the larger operand passes through the cache once
        return call(
            "block_sampled",
            [((*batch, *self.pattern.values_shape), dtype), ((scratch,), jnp.uint8)],
            a,
            b,
            *self._walk(by_column, batch),
            portable=self.product.backend == "portable",
            axes=_axes(by_column, axes[0] == -2, axes[1] == -2),
        )[0].astype(self.product.dtype)

    def _walk(self, by_column: bool, batch: tuple[int, ...]) -> list[jax.Array]:
        pattern = self.pattern
        lists = (pattern.indptr_t, pattern.indices_t) if by_column else (pattern.indptr, pattern.indices)
        return [broadcast_for_handlers(leaf, 1, batch) for leaf in (*lists, pattern.order_t)]

    def _suits_hopper(self) -> bool:
        hopper = self.product.backend != "portable" and native.on_hopper()
        return hopper and native.cpu.block_suits_hopper(*self.pattern.block_shape, *self.pattern.stored_shape)

    def _warn_if_general(self, dtype: jnp.dtype, tokens: int) -> None:
        suits = native.cpu.block_suits_tensor_cores(*self.pattern.block_shape, dtype.itemsize)
        if not suits and tokens * self.pattern.nse >= _LARGE:
            self.product.warn(
                self.platform,
                "this block-sparse product does not use tensor cores. They need bfloat16 or float16, "
                "and blocks whose sides are multiples of 16.",
            )


def _axes(by_column: bool, first: bool, second: bool, k_last: bool = False) -> dict[str, bool]:
    return {
        "by_column": by_column,
        "k_last": k_last,
        "first_tokens_last": first,
        "second_tokens_last": second,
    }
