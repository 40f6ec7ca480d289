"""Lowers the products of a matrix in panels to those of its parts. On a mesh, it sees one device's parts."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.dtypes import acc_dtype
from jaxsparse._src.core.epilogue import EpilogueArgs
from jaxsparse._src.core.format import format_of
from jaxsparse._src.core.grid import from_parts, in_parts
from jaxsparse._src.core.kernels import Kernels, Product
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.formats.panels.pattern import PanelPattern


@dataclasses.dataclass(frozen=True)
class PanelKernels:
    pattern: PanelPattern
    product: Product
    platform: str | None

    def matmul(
        self, x: jax.Array, values: jax.Array, epilogue_args: EpilogueArgs, transposed: bool
    ) -> jax.Array:
        pattern, product = self.pattern, self.product
        at, flipped = values.ndim - pattern.values_ndim, transposed != pattern.parts.transposed
        if pattern.count == 1 and not pattern.pad:
            only = pattern.parts.map_index(lambda leaf: jnp.squeeze(leaf, len(pattern.batch_shape)))
            return self._kernels(only).matmul(x, jnp.squeeze(values, at), epilogue_args, flipped)
        (source, target), by_input = product.sides(transposed), (pattern.axis == -2) != transposed
        kernels = self._kernels(pattern.parts_for(at), dtype=acc_dtype(product.dtype), activation=None)
        each = kernels.matmul(self._for_parts(x, source, by_input, at), values, EpilogueArgs(), flipped)
        y = (
            each.sum(at, each.dtype)
            if by_input
            else from_parts(each, target, pattern.stored_shape[pattern.axis], at)
        )
        return epilogue_args.finish(y, target, product.activation, product.dtype)

    def sampled(self, a: jax.Array, b: jax.Array, batch_ndim: int) -> jax.Array:
        sides = zip((a, b), self.product.axes, (-2, -1), strict=True)
        a, b = (
            self._for_parts(dense, axis, side == self.pattern.axis, batch_ndim) for dense, axis, side in sides
        )
        a, b = (b, a) if self.pattern.parts.transposed else (a, b)
        return self._kernels(self.pattern.parts_for(batch_ndim)).sampled(a, b, batch_ndim + 1)

    def _kernels(self, parts: Pattern, **changes: Any) -> Kernels:
        axes = self.product.axes[:: -1 if parts.transposed else 1]
        return format_of(parts).kernels(parts, self.product.replace(axes=axes, **changes), self.platform)

    def _for_parts(self, dense: jax.Array, axis: int, split: bool, at: int) -> jax.Array:
        """Gives each part, along dimension `at`, its share of the features or else all of them."""
        if split:
            return in_parts(dense, self.pattern.count, axis, self.pattern.width, at)
        return jnp.repeat(jnp.expand_dims(dense, at), self.pattern.count, at)
