"""The compressed-row products as plain XLA. These define what the kernels must give, in bounded memory."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.compressed import CHUNK_ELEMENTS, add_at, in_chunks
from jaxsparse._src.core.dtypes import sum_dtype
from jaxsparse._src.core.epilogue import Extras
from jaxsparse._src.core.pattern import Product

if TYPE_CHECKING:
    from jaxsparse._src.csr.pattern import CsrPattern


@dataclasses.dataclass(frozen=True)
class Reference:
    pattern: "CsrPattern"
    product: Product

    def matmul(self, x: jax.Array, values: jax.Array, extras: Extras, transposed: bool) -> jax.Array:
        source, target = self.product.sides(transposed)
        size = self.pattern.stored_shape[not transposed]

        def multiply(pattern: "CsrPattern", x: jax.Array, values: jax.Array) -> jax.Array:
            rows = _by_feature(x, source)

            def add(sums: jax.Array, chunk: Any) -> tuple[jax.Array, None]:
                reads, writes, weights = chunk
                return add_at(sums, writes, _take(rows, reads) * weights.astype(rows.dtype)[:, None]), None

            places = pattern.places()[:: -1 if transposed else 1]
            chunks = self._chunks(rows.shape[1], places, pattern.cleared(values))
            sums = jax.lax.scan(add, jnp.zeros((size, rows.shape[1]), rows.dtype), chunks)[0]
            return jnp.moveaxis(sums.reshape(size, *jnp.moveaxis(x, source, 0).shape[1:]), 0, target)

        sums = self.pattern.over_batch(multiply, values.ndim - 1, x, values)
        return extras.finish(sums, target, self.product.activation, self.product.dtype)

    def sampled(self, a: jax.Array, b: jax.Array, batch_ndim: int) -> jax.Array:
        def sample(pattern: "CsrPattern", a: jax.Array, b: jax.Array) -> jax.Array:
            a, b = _by_feature(a, self.product.axes[0]), _by_feature(b, self.product.axes[1])
            dots = jax.lax.map(
                lambda at: (_take(a, at[0]) * _take(b, at[1])).sum(1).astype(self.product.dtype),
                self._chunks(a.shape[1], pattern.places()),
            )
            return pattern.cleared(dots.ravel()[: pattern.nse])

        return self.pattern.over_batch(sample, batch_ndim, a, b)

    def _chunks(self, tokens: int, places: Any, *values: jax.Array) -> list[jax.Array]:
        most = max(sum(self.pattern.stored_shape), CHUNK_ELEMENTS // tokens)
        return in_chunks(most, places, max(self.pattern.stored_shape), *values)


def _by_feature(dense: jax.Array, axis: int) -> jax.Array:
    """`[features, tokens]`, in the dtype of sums."""
    return jnp.moveaxis(dense, axis, 0).reshape(dense.shape[axis], -1).astype(sum_dtype(dense.dtype))


def _take(rows: jax.Array, at: jax.Array) -> jax.Array:
    return rows.at[at].get(mode="clip")
