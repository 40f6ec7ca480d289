"""The description of a product, and the interface of the kernels that compute it."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxsparse._src.core.diagnostics import warn_slow
from jaxsparse._src.core.epilogue import EpilogueArgs


@dataclasses.dataclass(frozen=True)
class Product:
    """The static description of a product with a stored matrix `w[k, n]`.

    All three products relate `w`, a dense array with a `k` axis and one with an `n` axis. These have the
    matrix's batch dimensions first; their other dimensions, any number, count tokens.
    """

    layout: Any  # the pattern's tree structure
    axes: tuple[int, int]  # where `k` and `n` lie in the two dense arrays: -1 or -2
    dtype: jnp.dtype  # of the result
    precision: Any = None
    backend: str | None = None
    activation: str | None = None
    quiet: bool = False  # the user did not ask for this product, so has nothing to change if it is slow

    def replace(self, **changes: Any) -> "Product":
        return dataclasses.replace(self, **changes)

    @property
    def allows_fp8_sums(self) -> bool:
        """Whether fp8 tensor cores may run it, though they keep fewer bits of a sum than float32 does."""
        return self.precision in (None, "default", "fastest", "bfloat16", jax.lax.Precision.DEFAULT)

    def warn(self, platform: str | None, message: str) -> None:
        """Says that this product is slow on a GPU, and what would make it fast."""
        if platform == "cuda" and not self.quiet:
            warn_slow(f"jaxsparse: {message}")

    def sides(self, transposed: bool) -> tuple[int, int]:
        """Returns the feature axes of the operand and the result of `x @ w`, or of `x @ w.T`."""
        return (self.axes[1], self.axes[0]) if transposed else self.axes


class Kernels(Protocol):
    """A format's products on one platform. Operands have one dtype or are `weight_only`, and none is empty."""

    def matmul(
        self, x: jax.Array, values: jax.Array, epilogue_args: EpilogueArgs, transposed: bool
    ) -> jax.Array:
        """Computes `x @ w` or `x @ w.T`, and applies the epilogue: scales, bias and activation."""

    def sampled(self, a: jax.Array, b: jax.Array, batch_ndim: int) -> jax.Array:
        """Returns the values of `a.T @ b` at the pattern, with zeros as padding."""


class Grouping(NamedTuple):
    """How the rows of a ragged product are divided among the matrices of a stack, or of one device's part of it."""

    sizes: jax.Array  # int32 [matrices]
    starts: jax.Array  # each one's first row, or -1 for all if the sizes are not valid
    all_groups: int  # on all devices together

    def mean(self, rows: int) -> int:
        return -(-rows // self.all_groups)


class RaggedKernels(Protocol):
    """A format's ragged products on one platform. Each returns None for operands that no kernel takes.

    The dense arrays are `[rows, features]`, in any dtype, and none is empty. Sizes that are not valid give NaN.
    """

    def matmul(self, x: jax.Array, values: jax.Array, transposed: bool) -> jax.Array | None: ...

    def sampled(self, a: jax.Array, b: jax.Array) -> jax.Array | None: ...
