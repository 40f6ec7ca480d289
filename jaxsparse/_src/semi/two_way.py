"""A 2:4 matrix that is 2:4 along its other axis too, and holds a second packing for products along that one."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxsparse._src.core.diagnostics import is_traced
from jaxsparse._src.core.dot import dot
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Product
from jaxsparse._src.semi import convert
from jaxsparse._src.semi.kernels import SemiKernels
from jaxsparse._src.semi.layout import WORD
from jaxsparse._src.semi.matrix import SemiSparse
from jaxsparse._src.semi.pattern import SemiPattern


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TwoWaySemiSparse(SemiSparse):
    """What `sparsify` gives. Its `pattern` knows nothing of the second packing, so new values leave that behind."""

    pattern: SemiPattern
    second: SemiSparse  # the stored matrix transposed, with no shared pattern and no derivative

    _children = ("values", "pattern", "second")

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_traced(self.second.values):
            _refuse_derivative(self.second.values)

    @property
    def mT(self) -> Self:
        return type(self)(self.values, self.pattern.flipped(), self.second)

    def astype(self, dtype: DTypeLike) -> Self:
        return type(self)(self._one_way().astype(dtype).values, self.pattern, self.second.astype(dtype))

    def map(self, fn: Callable[..., jax.Array], *others: SparseMatrix) -> Self:
        return self._in_step(self._one_way().map(fn, *others))

    def _scale(self, fn: Callable[[Any, Any], jax.Array], other: Any) -> Self:
        return self._in_step(self._one_way()._scale(fn, other))

    def _in_step(self, matrix: SparseMatrix) -> Self:
        """The second packing is copied from the first, since a function may not give the same on each."""
        assert isinstance(matrix, SemiSparse)
        batch, values, second = matrix.shape[:-2], matrix.values, self.second.pattern
        meta = matrix.pattern.broadcast_to(batch).meta
        second = second.map_index(lambda leaf: jnp.broadcast_to(leaf, (*batch, *leaf.shape[-2:])))
        if self.pattern.k % 4:
            values = jnp.where(_in_both(meta, second), values, jnp.zeros((), values.dtype))
        copy = convert.turn(jax.lax.stop_gradient(values), meta, second.meta)
        return type(self)(values, matrix.pattern, second.holding(copy))

    def _ones(self) -> SparseMatrix:
        if self.pattern.k % 4 == 0:
            return super()._ones()
        return self.pattern.holding(_in_both(self._unshared().meta, self.second.pattern))

    def _dot(self, x: jax.Array, bias: jax.Array | None = None, **options: Any) -> jax.Array:
        values, second = self._one_way().values, self.second
        pattern = _BothPackings(**vars(self._unshared()), meta_t=second.meta, values_t=second.values)
        return dot(pattern.holding(values), x, bias, **options)

    def _leaf_sides(self) -> list[tuple[str | None, ...]]:
        return [*self.pattern.leaf_sides, ("n", "k"), ("n", "k")]

    def _unshared(self) -> SemiPattern:
        return self.pattern.broadcast_to(self.shape[:-2])

    def _one_way(self) -> SemiSparse:
        self.__post_init__()
        return self.pattern.holding(self.values)

    def _flatten(self) -> tuple[Any, None]:
        return (self.values, self.pattern, self.second), None


def _in_both(meta: jax.Array, second: SemiPattern) -> jax.Array:
    """A last group of under four rows must store some entries that were pruned. This is false at those."""
    return convert.turn(second.ones().values, second.meta, meta)


@jax.custom_jvp
def _refuse_derivative(copy: jax.Array) -> jax.Array:
    return copy


@_refuse_derivative.defjvp
def _(*_: Any) -> NoReturn:
    raise TypeError(
        "cannot differentiate with respect to every leaf of a matrix from sparsify: an update would leave its second "
        "packing stale. Differentiate the dense array, or take the matrix apart with jaxsparse.split."
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _BothPackings(SemiPattern):
    """Takes the second packing into a product, among the leaves that have no derivative."""

    meta_t: jax.Array
    values_t: jax.Array

    index_names = ("meta", "meta_t", "values_t")  # type: ignore[assignment]

    @property
    def leaf_sides(self) -> list[tuple[str | None, ...]]:
        return [*super().leaf_sides, ("n", "k"), ("n", "k")]

    def cut(self, side: str | None) -> str | None:
        return None if side == "n" and self.stored_shape[1] % WORD else super().cut(side)

    def for_other_values(self) -> SemiPattern:  # type: ignore[override]
        return SemiPattern(meta=self.meta, **dict(self._flatten()[1]))

    def kernels(self, product: Product, platform: str | None) -> SemiKernels:
        return SemiKernels(self.meta, self.k, product, platform, (self.values_t, self.meta_t))
