"""The CSR products on our kernels, which gather rows, or on a GPU through a dense copy."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dense_route, dtypes
from jaxsparse._src.core.compressed import take
from jaxsparse._src.core.epilogue import EpilogueArgs
from jaxsparse._src.core.kernels import Product
from jaxsparse._src.formats.csr import custom_calls
from jaxsparse._src.formats.csr.pattern import CsrPattern
from jaxsparse._src.formats.csr.plan import MOST_DENSE_BYTES, Work
from jaxsparse._src.formats.csr.reference import Reference

# Rows of x this long are gathered where they lie, and its leading dimensions then count as matrices.
_LONG_ROW_BYTES = 64
_VECTOR_BYTES = 16  # that a GPU thread loads at once
_SECTOR_BYTES = 32  # that L2 serves at once


@dataclasses.dataclass(frozen=True)
class CsrKernels:
    pattern: CsrPattern
    product: Product
    platform: str

    def matmul(
        self, x: jax.Array, values: jax.Array, epilogue_args: EpilogueArgs, transposed: bool
    ) -> jax.Array:
        if not self._takes(x.dtype):
            return Reference(self.pattern, self.product).matmul(x, values, epilogue_args, transposed)
        x = _widened(x)
        values, batch, (source, target) = (
            values.astype(x.dtype),
            values.shape[:-1],
            self.product.sides(transposed),
        )
        sorts = not transposed and not self.pattern.has_transpose
        goes_dense = self._goes_dense(x, source, batch, sampled=False, sorts=sorts)
        relu = (
            self.product.activation == "relu" and not goes_dense and not epilogue_args.present()
        )  # in the kernel
        activation = None if relu else self.product.activation
        exact = bool(epilogue_args.present()) or activation is not None
        if goes_dense:
            dense = custom_calls.expand(
                values, self.pattern.indptr, self.pattern.indices, self.pattern.columns
            )
            contracted = (x.ndim + source,), (dense.ndim - 1 if transposed else dense.ndim - 2,)
            y = dense_route.dot(x, dense, contracted, len(batch), self._every_bit, self.platform, exact)
            y = jnp.moveaxis(y, -1, target)
        else:
            dtype = dtypes.acc_dtype(x.dtype) if exact else dtypes.written(x.dtype, self.product.dtype)
            y = self._gather(x, values, transposed, dtype, relu)
        return epilogue_args.finish(y, target, activation, self.product.dtype)

    def sampled(self, a: jax.Array, b: jax.Array, batch_ndim: int) -> jax.Array:
        if not self._takes(a.dtype):
            return Reference(self.pattern, self.product).sampled(a, b, batch_ndim)
        a, b, batch, axes = _widened(a), _widened(b), a.shape[:batch_ndim], self.product.axes
        lists = self.pattern.indptr, self.pattern.indices
        if self._goes_dense(b, axes[1], batch, sampled=True, sorts=False):
            tokens = [tuple(i for i in range(batch_ndim, a.ndim) if i != a.ndim + axis) for axis in axes]
            dense = dense_route.dot(
                a, b, (tokens[0], tokens[1]), batch_ndim, self._every_bit, self.platform, False
            )
            return custom_calls.pick(dense, *lists).astype(self.product.dtype)
        a, b = (
            jnp.moveaxis(dense, axis, batch_ndim).reshape(*batch, dense.shape[axis], -1)
            for dense, axis in zip((a, b), axes, strict=True)
        )
        dtype = dtypes.written(a.dtype, self.product.dtype)
        return custom_calls.sddmm(self._target, a, b, *lists, dtype).astype(self.product.dtype)

    def _gather(
        self, x: jax.Array, values: jax.Array, transposed: bool, dtype: jnp.dtype, relu: bool
    ) -> jax.Array:
        """Runs the SpMM kernels. They take `w @ x` with tokens last, so for `x @ w` the matrix is listed by column."""
        batch, (source, target) = values.shape[:-1], self.product.sides(transposed)
        indptr, indices = self.pattern.indptr, self.pattern.indices
        if not transposed:
            indices, indptr, order = self.pattern.by_column()
            values = take(values, order)
        long_rows = source == -2 and x.shape[-1] * x.dtype.itemsize >= _LONG_ROW_BYTES
        leading = x.ndim - 2 if long_rows else len(batch)
        tokens = (*x.shape[leading : x.ndim + source], *x.shape[x.ndim + source + 1 :])
        stacked = self._tokens_last(x, source, leading)
        y = custom_calls.spmm(self._target, stacked, values, indptr, indices, dtype, relu)
        y = y[..., : math.prod(tokens)].reshape(*x.shape[:leading], -1, *tokens)
        return jnp.moveaxis(y, leading, target)

    def _tokens_last(self, x: jax.Array, source: int, leading: int) -> jax.Array:
        """Gives x as `[matrices, features, tokens]`.

        Where a GPU has to transpose x, it pads the tokens on the way, so that the kernels load whole vectors. Rows
        of several vectors are padded to whole sectors.
        """
        sizes = math.prod(x.shape[:leading]), x.shape[source]
        if self.platform != "cuda" or source != -1 or x.size == math.prod(sizes):
            return jnp.moveaxis(x, source, leading).reshape(*sizes, -1)
        rows = x.reshape(sizes[0], -1, sizes[1])
        unit = _VECTOR_BYTES if rows.shape[1] * x.dtype.itemsize <= _VECTOR_BYTES else _SECTOR_BYTES
        return jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % (unit // x.dtype.itemsize)), (0, 0))).mT

    def _takes(self, dtype: jnp.dtype) -> bool:
        if dtype in dtypes.NATIVE and self.product.dtype in dtypes.FLOATS:
            return True
        if self.product.backend is not None:
            raise TypeError(f"backend={self.product.backend!r} has no CSR kernel that gives integers")
        return False

    def _goes_dense(
        self, x: jax.Array, axis: int, batch: tuple[int, ...], sampled: bool, sorts: bool
    ) -> bool:
        if self.platform != "cuda" or self.product.backend is not None:
            return False
        tokens = x.size // x.shape[axis] // math.prod(batch)
        work = Work(math.prod(batch), *self.pattern.stored_shape, self.pattern.nse, tokens, x.dtype.itemsize)
        if not work.faster_dense(sampled, sorts, transposes=axis == -1 and tokens > 1):
            return False
        if work.dense_bytes > MOST_DENSE_BYTES:
            self.product.warn(
                self.platform,
                "this CSR or CSC product would be faster on tensor cores, but a dense copy would take over "
                f"{MOST_DENSE_BYTES >> 30} GiB. Split the matrix or the batch, or prune by blocks or 2:4.",
            )
        return work.dense_bytes <= MOST_DENSE_BYTES

    @property
    def _every_bit(self) -> Product:
        """The product at the highest precision by default, so that its accuracy does not depend on the route."""
        return self.product.replace(precision=self.product.precision or "highest")

    @property
    def _target(self) -> custom_calls.Target:
        return custom_calls.Target(self.platform, self.product.backend == "portable")


def _widened(dense: jax.Array) -> jax.Array:
    return dense.astype(jnp.bfloat16) if dense.dtype in dtypes.EIGHT_BIT else dense
