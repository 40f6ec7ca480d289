"""Lowers the 2:4 products to our kernels or to a dense product. ffi/semi/cuda_route.h has the rules for a GPU."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dense_route, dtypes, native
from jaxsparse._src.core.epilogue import EpilogueArgs
from jaxsparse._src.core.kernels import Product
from jaxsparse._src.formats.semi import custom_calls, layout
from jaxsparse._src.formats.semi.coded import SemiCoded
from jaxsparse._src.formats.semi.pattern import SemiPattern
from jaxsparse._src.formats.semi.primitives import converter

_Route = native.cpu.SemiRoute


@dataclasses.dataclass(frozen=True)
class SemiKernels:
    """The 2:4 products. With no platform they are the reference, which runs a dense product on the expanded matrix.

    With one, `x @ w` has kernels of its own, as has `x @ w.T` on a second packing. The rest only convert with ours.
    """

    pattern: SemiPattern
    product: Product
    platform: str | None

    def matmul(
        self, x: jax.Array, values: jax.Array, epilogue_args: EpilogueArgs, transposed: bool
    ) -> jax.Array:
        if transposed and self.pattern.second_packing is not None and self.platform is not None:
            values_t, meta_t = self.pattern.second_packing
            product = self.product.replace(axes=self.product.axes[::-1])
            other_side = SemiKernels(
                SemiPattern(meta=meta_t, pad=-values.shape[-1] % layout.WORD), product, self.platform
            )
            return other_side.matmul(x, values_t.astype(values.dtype), epilogue_args, transposed=False)
        source, target = self.product.sides(transposed)
        x, epilogue_args = jnp.moveaxis(x, source, -1), epilogue_args.with_features_last(source)
        tokens = math.prod(x.shape[values.ndim - 2 : -1])
        if self._has_kernel(x, values, tokens, transposed):
            y = self._sparse(x, self._operand(x, values), epilogue_args, tokens)
        else:
            y = dense_route.matmul(
                x,
                values,
                lambda values: converter(self.platform, values).expand(
                    values, self.pattern.meta, self.pattern.k
                ),
                lambda: layout.broken_columns(self.pattern.meta).any((-2, -1)),
                epilogue_args,
                self.product,
                self.platform,
                transposed,
            )
        return jnp.moveaxis(y, -1, target)

    def sampled(self, a: jax.Array, b: jax.Array, batch_ndim: int) -> jax.Array:
        dense = dense_route.outer(a, b, batch_ndim, self.product, self.platform)
        return converter(self.platform, dense).gather(dense, self.pattern.meta)

    def _has_kernel(self, x: jax.Array, values: jax.Array, tokens: int, transposed: bool) -> bool:
        if self.platform is None:
            return False
        if transposed:
            self._warn(
                "this product expands a 2:4 matrix, because it sums over the axis that is not 2:4. "
                "Prune it along the axis that is summed over, or along both with jaxsparse.sparsify."
            )
            return False
        route = self._route(x, values, tokens) if self.platform == "cuda" else _Route.SPARSE
        if route == _Route.DENSE:
            return False
        if route == _Route.DENSE_FOR_DTYPE or x.dtype not in dtypes.NATIVE:
            self._warn(
                f"this product expands a 2:4 matrix, because sparse tensor cores do not take {x.dtype}. "
                "Cast both operands to bfloat16 or float16."
            )
            return False
        return True

    def _operand(self, x: jax.Array, values: jax.Array) -> jax.Array:
        """Returns the codes that the values were dequantised from, if there are any and a kernel takes them."""
        if not isinstance(self.pattern, SemiCoded):
            return values
        if x.dtype in dtypes.decoded_to(self.platform):
            return self.pattern.codes
        self._warn(f"this product dequantises its matrix to meet {x.dtype}. Cast x to bfloat16 or float16.")
        return values

    def _route(self, x: jax.Array, values: jax.Array, tokens: int) -> Any:
        faster_dense_cores = self.product.backend is None and native.outruns_portable_kernels()
        sizes = tokens, self.pattern.k, values.shape[-1], x.dtype.itemsize, values.dtype.itemsize
        return native.cpu.semi_route(*sizes, faster_dense_cores)

    def _sparse(self, x: jax.Array, values: jax.Array, epilogue_args: EpilogueArgs, tokens: int) -> jax.Array:
        assert self.platform is not None
        n, product = values.shape[-1], self.product
        if self.platform == "cpu":
            return self._call(x, self._weight(values), epilogue_args)
        if x.dtype == jnp.float32 and values.dtype in dtypes.EIGHT_BIT:
            self._warn("8-bit values are widened in memory to meet float32. Cast x to bfloat16 or float16.")
            plain = dataclasses.replace(self, product=product.replace(activation=None, dtype=x.dtype))
            y = plain._sparse(x, values.astype(x.dtype), EpilogueArgs(), tokens)
            return epilogue_args.finish(y, -1, product.activation, product.dtype)
        weight = self._weight(values)
        if (route := self._route(x, values, tokens)) != _Route.SPARSE:
            step_k, step_n = (native.cpu.semi_row_multiple(array.dtype.itemsize) for array in (x, values))
            self._warn(
                f"a 2:4 matrix with a side that is no multiple of {step_n} cannot be loaded in whole vectors. "
                f"Pad it to multiples of {step_n}."
            )
            if route == _Route.PADDED:
                x, weight = layout.pad_columns(x, step_k), weight.padded(self.pattern.k, step_n)
                scale, bias = jax.tree.map(
                    lambda extra: layout.pad_columns(extra, step_n), (epilogue_args.scale, epilogue_args.bias)
                )
                epilogue_args = epilogue_args._replace(scale=scale, bias=bias)
        hopper = product.backend != "portable" and native.on_hopper()
        takes_fp8 = product.allows_fp8_sums and native.cpu.semi_takes_fp8(
            x.shape[-1], weight.values.shape[-1], hopper
        )
        if x.dtype == jnp.float8_e4m3fn and not takes_fp8:
            x = x.astype(jnp.bfloat16)
        return self._call(x, weight, epilogue_args)[..., :n]

    def _weight(self, values: jax.Array) -> custom_calls.Weight:
        pattern = self.pattern
        weight = custom_calls.Weight(values, pattern.meta, place=pattern.place_in_stack(values))
        if isinstance(pattern, SemiCoded) and values is pattern.codes:
            return weight._replace(scale=pattern.scale, group_size=pattern.group_size)
        return weight

    def _call(self, x: jax.Array, weight: custom_calls.Weight, epilogue_args: EpilogueArgs) -> jax.Array:
        assert self.platform is not None
        return custom_calls.matmul(self.platform, x, weight, epilogue_args, self.product)

    def _warn(self, message: str) -> None:
        self.product.warn(self.platform, message)
