"""A 2:4 matrix that is 2:4 along its other axis too, and holds a second packing for products along that one."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxsparse._src.core.diagnostics import is_traced
from jaxsparse._src.core.dot import dot
from jaxsparse._src.core.format import wrap
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.validity import ensure_valid
from jaxsparse._src.formats.semi import primitives
from jaxsparse._src.formats.semi.layout import WORD
from jaxsparse._src.formats.semi.matrix import SemiSparse
from jaxsparse._src.formats.semi.pattern import SemiPattern


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TransposableSemiSparse(SemiSparse):
    """What `sparsify` gives. Its `pattern` knows nothing of the second packing, so new values leave that behind.

    Whatever rebuilds the pytree may have changed the two sets of values in different ways. A product then takes only
    the pattern of the second packing, and copies the values from the first.
    """

    pattern: SemiPattern
    second: SemiSparse  # the stored matrix transposed, with no shared pattern and no derivative

    _children = ("values", "pattern", "second")
    _packings_agree = False  # known to, because this object has never been flattened and rebuilt

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_traced(self.second.values):
            _refuse_derivative(self.second.values)

    @property
    def mT(self) -> Self:
        return type(self)(self.values, self.pattern.flipped(), self.second).as_packed(self._packings_agree)

    def as_packed(self, agree: bool = True) -> Self:
        """Returns the same matrix, with the caller's word that its two packings hold the same values."""
        matrix = copy.copy(self)
        matrix.__dict__["_packings_agree"] = agree
        return matrix

    def astype(self, dtype: DTypeLike) -> Self:
        matrix = type(self)(
            self._first_packing().astype(dtype).values, self.pattern, self.second.astype(dtype)
        )
        return matrix.as_packed(self._packings_agree)

    def map(self, fn: Callable[..., jax.Array], *others: SparseMatrix) -> Self:
        return self._in_step(self._first_packing().map(fn, *others))

    def _scale(self, fn: Callable[[Any, Any], jax.Array], other: Any) -> Self:
        return self._in_step(self._first_packing()._scale(fn, other))

    def _in_step(self, matrix: SparseMatrix) -> Self:
        """Gives `matrix` a second packing, copied from its first, since a function may not give the same on each."""
        assert isinstance(matrix, SemiSparse)
        batch, values, second = matrix.shape[:-2], matrix.values, self.second.pattern
        meta = matrix.pattern.broadcast_to(batch).meta
        second = second.map_index(lambda leaf: jnp.broadcast_to(leaf, (*batch, *leaf.shape[-2:])))
        if self.pattern.k % 4:
            values = jnp.where(_in_both(meta, second), values, jnp.zeros((), values.dtype))
        other_side = primitives.transpose(jax.lax.stop_gradient(values), meta, second.meta)
        if matrix.meta is not self.meta:  # a failed check may have marked it
            second = second.marked(matrix.pattern.broadcast_to(batch).broken())
        return type(self)(values, matrix.pattern, wrap(other_side, second)).as_packed()

    def _ones(self) -> SparseMatrix:
        if self.pattern.k % 4 == 0:
            return super()._ones()
        return wrap(_in_both(self._unshared().meta, self.second.pattern), self.pattern)

    def _dot(self, x: jax.Array, bias: jax.Array | None = None, **options: Any) -> jax.Array:
        ensure_valid(self.pattern, self.dtype)
        if not self._packings_agree:
            return _dot_after_repacking(self, x, bias, tuple(options.items()))
        values, second = self._first_packing().values, self.second
        pattern = _BothPackings(**vars(self._unshared()), meta_t=second.meta, values_t=second.values)
        return dot(values, pattern, x, bias, **options)

    def _stack(self, matrices: Sequence[Any], stack: Callable[[Any], Any]) -> SparseMatrix:
        first = super()._stack(matrices, stack)
        if not all(isinstance(matrix, TransposableSemiSparse) for matrix in matrices):
            return first
        assert isinstance(first, SemiSparse)
        return type(self)(first.values, first.pattern, stack(matrix.second for matrix in matrices))

    def _as_saved(self) -> SemiSparse:
        return SemiSparse(self.values, self.pattern)

    def _leaf_sides(self) -> list[tuple[str | None, ...]]:
        return [*self.pattern.leaf_sides, ("n", "k"), ("n", "k")]

    def _unshared(self) -> SemiPattern:
        return self.pattern.broadcast_to(self.shape[:-2])

    def _first_packing(self) -> SemiSparse:
        self.__post_init__()
        return wrap(self.values, self.pattern)

    def _flatten(self) -> tuple[Any, None]:
        return (self.values, self.pattern, self.second), None


@jax.jit(inline=True, static_argnums=3)
def _dot_after_repacking(
    w: TransposableSemiSparse, x: jax.Array, bias: jax.Array | None, options: Any
) -> jax.Array:
    """Renews the second packing, and multiplies. XLA drops that work from a product that does not read it."""
    return w._in_step(w._first_packing())._dot(x, bias, **dict(options))


def _in_both(meta: jax.Array, second: SemiPattern) -> jax.Array:
    """Returns a mask that is false at the pruned entries which a last group of under four rows has to store."""
    return primitives.transpose(second.ones(), second.meta, meta)


@jax.custom_jvp
def _refuse_derivative(values: jax.Array) -> jax.Array:
    return values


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

    def shardable(self, side: str | None) -> str | None:
        return None if side == "n" and self.stored_shape[1] % WORD else super().shardable(side)

    def for_other_values(self) -> SemiPattern:  # type: ignore[override]
        return SemiPattern(meta=self.meta, **dict(self._flatten()[1]))

    @property
    def second_packing(self) -> tuple[jax.Array, jax.Array]:
        return self.values_t, self.meta_t
