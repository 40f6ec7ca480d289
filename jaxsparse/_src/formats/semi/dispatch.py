"""Lowers the 2:4 products to our kernels or to a dense product. ffi/semi/cuda_route.h has the rules for a GPU."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dense_route, dtypes, native
from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.epilogue import EpilogueArgs
from jaxsparse._src.core.kernels import Product
from jaxsparse._src.formats.semi import custom_calls, layout
from jaxsparse._src.formats.semi.primitives import converter

_Route = native.cpu.SemiRoute


@dataclasses.dataclass(frozen=True)
class SemiKernels:
    """The 2:4 products. With no platform they are the reference, which runs a dense product on the expanded matrix.

    With one, `x @ w` has kernels of its own, as has `x @ w.T` on a second packing. The rest only convert with ours.
    """

    meta: jax.Array
    k: int
    product: Product
    platform: str | None
    second: tuple[jax.Array, jax.Array] | None = None  # the values and meta of the transposed matrix
    place: tuple[jax.Array, jax.Array, jax.Array] | None = None  # as in `SemiPattern.place_in_stack`

    def matmul(
        self, x: jax.Array, values: jax.Array, epilogue_args: EpilogueArgs, transposed: bool
    ) -> jax.Array:
        if transposed and self.second is not None and self.platform is not None:
            values_t, meta_t = self.second
            product = self.product.replace(axes=self.product.axes[::-1])
            other_side = SemiKernels(meta_t, values.shape[-1], product, self.platform)
            return other_side.matmul(x, values_t.astype(values.dtype), epilogue_args, transposed=False)
        source, target = self.product.sides(transposed)
        x = jnp.moveaxis(x, source, -1)
        if epilogue_args.x_scale is not None:
            epilogue_args = epilogue_args._replace(x_scale=jnp.moveaxis(epilogue_args.x_scale, source, -1))
        tokens = math.prod(x.shape[values.ndim - 2 : -1])
        if self._has_kernel(x, values, tokens, transposed):
            y = self._sparse(x, values, epilogue_args, tokens)
        else:
            if x.dtype == jnp.float8_e4m3fn:
                x = x.astype(jnp.bfloat16)  # which keeps XLA's sums in float32
            values = values.astype(x.dtype)
            dense = converter(self.platform, values).expand(values, self.meta, self.k)
            contracted = (x.ndim - 1,), (dense.ndim - 1 if transposed else dense.ndim - 2,)
            exact = bool(epilogue_args.present()) or self.product.activation is not None
            y = dense_route.dot(x, dense, contracted, values.ndim - 2, self.product, self.platform, exact)
            if jnp.issubdtype(
                y.dtype, jnp.integer
            ):  # so the expanded matrix had no NaN to show a broken column
                y = spoil(
                    epilogue_args.as_floats(y, self.product.dtype),
                    layout.broken_columns(self.meta).any((-2, -1)),
                )
            y = epilogue_args.finish(y, -1, self.product.activation, self.product.dtype)
        return jnp.moveaxis(y, -1, target)

    def sampled(self, a: jax.Array, b: jax.Array, batch_ndim: int) -> jax.Array:
        a, b = jnp.moveaxis(a, self.product.axes[0], -1), jnp.moveaxis(b, self.product.axes[1], -1)
        tokens = tuple(range(batch_ndim, a.ndim - 1))
        dense = dense_route.dot(a, b, (tokens, tokens), batch_ndim, self.product, self.platform, exact=False)
        dense = dense.astype(self.product.dtype)
        return converter(self.platform, dense).gather(dense, self.meta)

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

    def _route(self, x: jax.Array, values: jax.Array, tokens: int) -> Any:
        faster_dense_cores = self.product.backend is None and native.outruns_portable_kernels()
        sizes = tokens, self.k, values.shape[-1], x.dtype.itemsize, values.dtype.itemsize
        return native.cpu.semi_route(*sizes, faster_dense_cores)

    def _sparse(self, x: jax.Array, values: jax.Array, epilogue_args: EpilogueArgs, tokens: int) -> jax.Array:
        assert self.platform is not None
        n, meta, product = values.shape[-1], self.meta, self.product
        if self.platform == "cpu":
            return self._call(x, values, meta, epilogue_args)
        if x.dtype == jnp.float32 and values.dtype in dtypes.EIGHT_BIT:
            self._warn("8-bit values are widened in memory to meet float32. Cast x to bfloat16 or float16.")
            plain = dataclasses.replace(self, product=product.replace(activation=None, dtype=x.dtype))
            y = plain._sparse(x, values.astype(x.dtype), EpilogueArgs(), tokens)
            return epilogue_args.finish(y, -1, product.activation, product.dtype)
        if (route := self._route(x, values, tokens)) != _Route.SPARSE:
            step_k, step_n = (native.cpu.semi_row_multiple(array.dtype.itemsize) for array in (x, values))
            self._warn(
                f"a 2:4 matrix with a side that is no multiple of {step_n} cannot be loaded in whole vectors. "
                f"Pad it to multiples of {step_n}."
            )
            if route == _Route.PADDED:
                x, values = (
                    layout.pad_columns(x, step_k),
                    layout.pad_columns(layout.clear_padding(values, self.k), step_n),
                )
                meta = layout.pad_columns(meta, step_n)
                scale, bias = jax.tree.map(
                    lambda extra: layout.pad_columns(extra, step_n), (epilogue_args.scale, epilogue_args.bias)
                )
                epilogue_args = epilogue_args._replace(scale=scale, bias=bias)
        hopper = product.backend != "portable" and native.on_hopper()
        takes_fp8 = product.allows_fp8_sums and native.cpu.semi_takes_fp8(
            x.shape[-1], values.shape[-1], hopper
        )
        if x.dtype == jnp.float8_e4m3fn and not takes_fp8:
            x = x.astype(jnp.bfloat16)
        return self._call(x, values, meta, epilogue_args)[..., :n]

    def _call(
        self, x: jax.Array, values: jax.Array, meta: jax.Array, epilogue_args: EpilogueArgs
    ) -> jax.Array:
        """Reads the stack in place of its slice, unless that has been cast, padded or mapped since."""
        assert self.platform is not None
        layer = None
        if (
            self.place
            and (self.place[1].shape[1:], self.place[1].dtype) == (values.shape, values.dtype)
            and self.place[0].ndim == 0
        ):
            layer, values, meta = self.place
        return custom_calls.matmul(self.platform, x, values, meta, epilogue_args, self.product, layer)

    def _warn(self, message: str) -> None:
        self.product.warn(self.platform, message)
