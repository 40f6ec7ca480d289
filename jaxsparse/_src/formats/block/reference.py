"""The block products as plain XLA. These define what the kernels must give, and never build the dense matrix."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.compressed import CHUNK_ELEMENTS, add_at, in_chunks
from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.dtypes import acc_dtype
from jaxsparse._src.core.epilogue import EpilogueArgs
from jaxsparse._src.core.kernels import Product
from jaxsparse._src.formats.block.pattern import BlockPattern


@dataclasses.dataclass(frozen=True)
class Reference:
    pattern: BlockPattern
    product: Product

    def matmul(
        self, x: jax.Array, values: jax.Array, epilogue_args: EpilogueArgs, transposed: bool
    ) -> jax.Array:
        (source, target), inner, outer = self.product.sides(transposed), int(transposed), int(not transposed)

        def multiply(pattern: BlockPattern, x: jax.Array, values: jax.Array) -> jax.Array:
            slices, places = self._slices(x, source, inner), pattern.places()
            values = pattern.cleared(values)

            def add(acc: jax.Array, chunk: Any) -> tuple[jax.Array, None]:
                reads, writes, blocks = chunk
                terms = self._dot(
                    "btd,bwd->btw" if transposed else "btd,bdw->btw", _take(slices, reads), blocks
                )
                return add_at(acc, writes, terms), None

            tokens, size = slices.shape[1], pattern.stored_shape[outer]
            zeros = jnp.zeros((pattern.grid[outer], tokens, pattern.block_shape[outer]), acc_dtype(x.dtype))
            chunks = self._chunks(tokens, (places[inner], places[outer]), values)
            y = jax.lax.scan(add, zeros, chunks)[0].swapaxes(0, 1).reshape(tokens, -1)[:, :size]
            return jnp.moveaxis(y.reshape(*jnp.moveaxis(x, source, -1).shape[:-1], size), -1, target)

        acc = self.pattern.over_batch(multiply, values.ndim - 3, x, values)
        acc = spoil(epilogue_args.as_floats(acc, self.product.dtype), self.pattern.broken())
        return epilogue_args.finish(acc, target, self.product.activation, self.product.dtype)

    def sampled(self, a: jax.Array, b: jax.Array, batch_ndim: int) -> jax.Array:
        def sample(pattern: BlockPattern, a: jax.Array, b: jax.Array) -> jax.Array:
            a, b = self._slices(a, self.product.axes[0], 0), self._slices(b, self.product.axes[1], 1)
            blocks = jax.lax.map(
                lambda at: self._dot("bth,btw->bhw", _take(a, at[0]), _take(b, at[1])).astype(
                    self.product.dtype
                ),
                self._chunks(a.shape[1], pattern.places()),
            )
            return pattern.cleared(blocks.reshape(-1, *pattern.block_shape)[: pattern.nblocks])

        return spoil(self.pattern.over_batch(sample, batch_ndim, a, b), self.pattern.broken())

    def _slices(self, dense: jax.Array, axis: int, side: int) -> jax.Array:
        """Reshapes an operand to `[lines, tokens, features of a block]`, for features along this side of the matrix."""
        rows = jnp.moveaxis(dense, axis, -1).reshape(-1, dense.shape[axis])
        padded = jnp.pad(rows, ((0, 0), (0, self.pattern.pad[side])))
        return padded.reshape(len(rows), -1, self.pattern.block_shape[side]).swapaxes(0, 1)

    def _chunks(
        self, tokens: int, places: tuple[jax.Array, jax.Array], *values: jax.Array
    ) -> list[jax.Array]:
        pattern = self.pattern
        most = max(sum(pattern.stored_shape), CHUNK_ELEMENTS // tokens) // sum(pattern.block_shape)
        return in_chunks(most, places, max(pattern.grid), *values)

    def _dot(self, formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
        """Widens first: XLA's narrow GPU products round each term of a thin one, and have got int8 wrong."""
        acc = acc_dtype(a.dtype)
        return jnp.einsum(formula, a.astype(acc), b.astype(acc), precision=self.product.precision)


def _take(slices: jax.Array, lines: jax.Array) -> jax.Array:
    return slices.at[lines].get(mode="clip")
