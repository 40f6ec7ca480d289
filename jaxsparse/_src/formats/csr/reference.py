"""The CSR products as plain XLA. These define what the kernels must give, in bounded memory."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.compressed import CHUNK_ELEMENTS, add_at, in_chunks
from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.dtypes import acc_dtype
from jaxsparse._src.core.epilogue import EpilogueArgs
from jaxsparse._src.core.kernels import Product
from jaxsparse._src.formats.csr.pattern import CsrPattern


@dataclasses.dataclass(frozen=True)
class Reference:
    pattern: CsrPattern
    product: Product

    def matmul(
        self, x: jax.Array, values: jax.Array, epilogue_args: EpilogueArgs, transposed: bool
    ) -> jax.Array:
        source, target = self.product.sides(transposed)
        size = self.pattern.stored_shape[not transposed]

        def multiply(pattern: CsrPattern, x: jax.Array, values: jax.Array) -> jax.Array:
            rows = _by_feature(x, source)

            def add(acc: jax.Array, chunk: Any) -> tuple[jax.Array, None]:
                reads, writes, weights = chunk
                return add_at(acc, writes, _take(rows, reads) * weights.astype(rows.dtype)[:, None]), None

            places = pattern.places()[:: -1 if transposed else 1]
            chunks = self._chunks(rows.shape[1], places, pattern.cleared(values))
            acc = jax.lax.scan(add, jnp.zeros((size, rows.shape[1]), rows.dtype), chunks)[0]
            return jnp.moveaxis(acc.reshape(size, *jnp.moveaxis(x, source, 0).shape[1:]), 0, target)

        acc = self.pattern.over_batch(multiply, values.ndim - 1, x, values)
        acc = spoil(epilogue_args.as_floats(acc, self.product.dtype), self.pattern.broken())
        return epilogue_args.finish(acc, target, self.product.activation, self.product.dtype)

    def sampled(self, a: jax.Array, b: jax.Array, batch_ndim: int) -> jax.Array:
        def sample(pattern: CsrPattern, a: jax.Array, b: jax.Array) -> jax.Array:
            a, b = _by_feature(a, self.product.axes[0]), _by_feature(b, self.product.axes[1])
            dots = jax.lax.map(
                lambda at: (_take(a, at[0]) * _take(b, at[1])).sum(1).astype(self.product.dtype),
                self._chunks(a.shape[1], pattern.places()),
            )
            return pattern.cleared(dots.ravel()[: pattern.nse])

        return spoil(self.pattern.over_batch(sample, batch_ndim, a, b), self.pattern.broken())

    def _chunks(self, tokens: int, places: Any, *values: jax.Array) -> list[jax.Array]:
        most = max(sum(self.pattern.stored_shape), CHUNK_ELEMENTS // tokens)
        return in_chunks(most, places, max(self.pattern.stored_shape), *values)


def _by_feature(dense: jax.Array, axis: int) -> jax.Array:
    """Reshapes an operand to `[features, tokens]`, in the accumulators' dtype."""
    return jnp.moveaxis(dense, axis, 0).reshape(dense.shape[axis], -1).astype(acc_dtype(dense.dtype))


def _take(rows: jax.Array, at: jax.Array) -> jax.Array:
    return rows.at[at].get(mode="clip")
