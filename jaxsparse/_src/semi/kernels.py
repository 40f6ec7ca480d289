"""The 2:4 products: the reference, and the choice between our kernels and a dense product."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dense_route, dtypes, native
from jaxsparse._src.core.epilogue import Extras
from jaxsparse._src.core.pattern import Product
from jaxsparse._src.semi import custom_calls, layout
from jaxsparse._src.semi.convert import converter

# On a GPU, by element size: the most tokens for which the kernel without tensor cores beats expanding.
_SCALAR_TOKENS = {4: 32, 8: 4}
# From this many tokens on, copying a matrix to align its rows costs less than loading it an element at a time.
_PADDING_TOKENS = 64
# From this many tokens on, a GPU whose best tensor cores we have no kernel for gains by expanding.
_DENSE_TOKENS = 512
# A smaller matrix takes too little time for its alignment to deserve a warning.
_LARGE = 1 << 22


@dataclasses.dataclass(frozen=True)
class SemiKernels:
    """With no platform this is the reference: expand, then a dense product; or a dense product, then gather.

    With one, `x @ w` has kernels of its own, as has `x @ w.T` on a second packing. The rest only convert with ours.
    """

    meta: jax.Array
    k: int
    product: Product
    platform: str | None
    second: tuple[jax.Array, jax.Array] | None = None  # the values and meta of the transposed matrix

    def matmul(self, x: jax.Array, values: jax.Array, extras: Extras, transposed: bool) -> jax.Array:
        if transposed and self.second is not None and self.platform is not None:
            values_t, meta_t = self.second
            product = self.product.replace(axes=self.product.axes[::-1])
            turned = SemiKernels(meta_t, values.shape[-1], product, self.platform)
            return turned.matmul(x, values_t.astype(values.dtype), extras, transposed=False)
        source, target = self.product.sides(transposed)
        x = jnp.moveaxis(x, source, -1)
        if extras.x_scale is not None:
            extras = extras._replace(x_scale=jnp.moveaxis(extras.x_scale, source, -1))
        tokens = math.prod(x.shape[values.ndim - 2 : -1])
        if self._has_kernel(x.dtype, tokens, transposed):
            y = self._sparse(x, values, extras, tokens)
        else:
            if x.dtype == jnp.float8_e4m3fn:
                x = x.astype(jnp.bfloat16)  # which keeps XLA's sums in float32
            values = values.astype(x.dtype)
            dense = converter(self.platform, values).expand(values, self.meta, self.k)
            contracted = (x.ndim - 1,), (dense.ndim - 1 if transposed else dense.ndim - 2,)
            exact = bool(extras.present()) or self.product.activation is not None
            y = dense_route.dot(x, dense, contracted, values.ndim - 2, self.product, self.platform, exact)
            y = extras.finish(y, -1, self.product.activation, self.product.dtype)
        return jnp.moveaxis(y, -1, target)

    def sampled(self, a: jax.Array, b: jax.Array, batch_ndim: int) -> jax.Array:
        a, b = jnp.moveaxis(a, self.product.axes[0], -1), jnp.moveaxis(b, self.product.axes[1], -1)
        tokens = tuple(range(batch_ndim, a.ndim - 1))
        dense = dense_route.dot(a, b, (tokens, tokens), batch_ndim, self.product, self.platform, exact=False)
        dense = dense.astype(self.product.dtype)
        return converter(self.platform, dense).gather(dense, self.meta)

    def _has_kernel(self, dtype: jnp.dtype, tokens: int, transposed: bool) -> bool:
        if self.platform is None:
            return False
        if transposed:
            self._warn(
                "this product expands a 2:4 matrix, because it sums over the axis that is not 2:4. "
                "Prune it along the axis that is summed over, or along both with jaxsparse.sparsify."
            )
            return False
        if (
            self.platform == "cuda"
            and tokens >= _DENSE_TOKENS
            and self.product.backend is None
            and native.outruns_portable_kernels()
        ):
            return False
        if dtype not in dtypes.NATIVE or (
            self.platform == "cuda" and tokens > _SCALAR_TOKENS.get(dtype.itemsize, tokens)
        ):
            self._warn(
                f"this product expands a 2:4 matrix, because sparse tensor cores do not take {dtype}. "
                "Cast both operands to bfloat16 or float16."
            )
            return False
        return True

    def _sparse(self, x: jax.Array, values: jax.Array, extras: Extras, tokens: int) -> jax.Array:
        assert self.platform is not None
        n, meta, product = values.shape[-1], self.meta, self.product
        if self.platform == "cpu":
            return custom_calls.matmul("cpu", x, values, meta, extras, product)
        if x.dtype == jnp.float32 and values.dtype in dtypes.BYTES:
            self._warn("8-bit values are widened in memory to meet float32. Cast x to bfloat16 or float16.")
            plain = dataclasses.replace(self, product=product.replace(activation=None, dtype=x.dtype))
            y = plain._sparse(x, values.astype(x.dtype), Extras(), tokens)
            return extras.finish(y, -1, product.activation, product.dtype)
        # Rows are loaded in vectors of 16 bytes.
        step_k, step_n = (16 if array.dtype in dtypes.BYTES else 8 for array in (x, values))
        if (self.k % step_k or n % step_n) and self.k * n >= _LARGE:
            self._warn(
                f"a 2:4 matrix with a side that is no multiple of {step_n} cannot be loaded in whole vectors. "
                f"Pad it to multiples of {step_n}."
            )
            if tokens >= _PADDING_TOKENS:
                x, values = (
                    layout.pad_columns(x, step_k),
                    layout.pad_columns(layout.clear_padding(values, self.k), step_n),
                )
                meta = layout.pad_columns(meta, step_n)
                scale, bias = jax.tree.map(
                    lambda extra: layout.pad_columns(extra, step_n), (extras.scale, extras.bias)
                )
                extras = extras._replace(scale=scale, bias=bias)
        aligned = x.shape[-1] % 16 == 0 and values.shape[-1] % 16 == 0
        if x.dtype == jnp.float8_e4m3fn and not (
            aligned and product.allows_fp8_sums and product.backend != "portable" and native.on_hopper()
        ):
            x = x.astype(jnp.bfloat16)
        return custom_calls.matmul("cuda", x, values, meta, extras, product)[..., :n]

    def _warn(self, message: str) -> None:
        self.product.warn(self.platform, message)
