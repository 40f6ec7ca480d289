"""Ragged products as a loop over plain ones, for any format. Only one matrix at a time is cast or expanded."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dtypes
from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.epilogue import EpilogueArgs
from jaxsparse._src.core.kernels import Grouping, Kernels, Product
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.product_rules import kernels_of, one_dtype

_MOST_ROWS = 1024  # in one tile


@dataclasses.dataclass(frozen=True)
class RaggedLoop:
    pattern: Pattern
    product: Product
    platform: str | None
    grouping: Grouping

    def matmul(self, x: jax.Array, values: jax.Array, transposed: bool) -> jax.Array:
        def multiply(group: jax.Array, y: jax.Array) -> jax.Array:
            def add(tile: Callable[..., jax.Array], first: jax.Array, y: jax.Array) -> jax.Array:
                operands = tile(x), _matrix(values, group)
                if not dtypes.weight_only(x.dtype, values.dtype):
                    operands = one_dtype(*operands)
                own = self._kernels(group, self.product).matmul(*operands, EpilogueArgs(), transposed)
                return jax.lax.dynamic_update_slice_in_dim(y, tile(y, own), first, 0)

            return self._over_tiles(add, group, len(x), y)

        zeros = jnp.zeros_like(x, self.product.dtype, (len(x), self.pattern.stored_shape[not transposed]))
        return self._checked(jax.lax.fori_loop(0, len(values), multiply, zeros))

    def sampled(self, a: jax.Array, b: jax.Array) -> jax.Array:
        wide = self.product.replace(dtype=dtypes.acc_dtype(self.product.dtype))

        def sample(group: jax.Array) -> jax.Array:
            def add(tile: Callable[..., jax.Array], first: jax.Array, sums: jax.Array) -> jax.Array:
                return sums + self._kernels(group, wide).sampled(*one_dtype(tile(a), tile(b)), 0)

            zeros = jnp.zeros_like(a, wide.dtype, self.pattern.values_shape)
            return self._over_tiles(add, group, len(a), zeros).astype(self.product.dtype)

        return self._checked(jax.lax.map(sample, jnp.arange(len(self.grouping.sizes))))

    def _over_tiles(
        self, add: Callable[..., jax.Array], group: jax.Array, rows: int, result: jax.Array
    ) -> jax.Array:
        """Calls `add(tile, first row, result)` on each tile of a group.

        `tile(array)` gives its rows of an array, with zeros for those that it does not own. `tile(array, new)` gives
        `new` for those that it owns, and the array's for the others.
        """
        height = min(rows, _MOST_ROWS, 1 << (self.grouping.mean(rows) - 1).bit_length())
        start, size = self.grouping.starts[group], self.grouping.sizes[group]

        def step(i: jax.Array, result: jax.Array) -> jax.Array:
            first = jnp.minimum(start + i * height, rows - height)
            within = (first - start + jnp.arange(height, dtype=jnp.int32))[:, None]
            owned = (within >= i * height) & (within < size)

            def tile(array: jax.Array, new: jax.Array | None = None) -> jax.Array:
                part = jax.lax.dynamic_slice_in_dim(array, first, height)
                return jnp.where(owned, *((part, jnp.zeros_like(part)) if new is None else (new, part)))

            return add(tile, first, result)

        return jax.lax.fori_loop(jnp.int32(0), jnp.where(start < 0, 0, -(-size // height)), step, result)

    def _kernels(self, group: jax.Array, product: Product) -> Kernels:
        pattern: Any = self.pattern.for_shards()
        if pattern.batch_shape:
            pattern = pattern.map_index(lambda leaf: _matrix(leaf, group))
        return kernels_of(self.platform, pattern, product.replace(layout=jax.tree.structure(pattern)))

    def _checked(self, result: jax.Array) -> jax.Array:
        return spoil(result, self.grouping.starts[0] < 0)


def _matrix(leaf: jax.Array, group: jax.Array) -> jax.Array:
    """The index is clamped, so it suits a leaf that all matrices share too."""
    return jax.lax.dynamic_index_in_dim(leaf, group, keepdims=False, allow_negative_indices=False)
