"""The interface that a format implements: its pattern, and the kernels that multiply by it."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxsparse._src.core.dense_weights import Label
from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.grid import repeated
from jaxsparse._src.core.indexing import zero_unless
from jaxsparse._src.core.sharding import replicate, shard_by_batch

_OF_THE_WEIGHT = "kernel_shape", "kernel_axes", "label"  # the fields that describe what a matrix stands for


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Pattern(abc.ABC):
    """Which entries a matrix stores: a pytree of integer arrays.

    Methods speak of the matrix as it is stored, whatever `transposed` says.
    """

    transposed: bool = False  # users see the transpose of the stored matrix
    kernel_shape: tuple[int, ...] | None = None  # of the N-d weight that one matrix stands for, inputs first
    # Where those axes lie in that weight, from its end, unless they come last and in order.
    kernel_axes: tuple[int, ...] | None = None
    label: Label = dataclasses.field(default_factory=Label)

    format: ClassVar[str]
    index_names: ClassVar[tuple[str, ...]]  # the fields that are leaves; the others are static
    values_ndim: ClassVar[int]  # of one matrix
    capacity_fields: ClassVar[tuple[str, ...]] = ()  # static fields that say only how many values there are

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten_with_keys, cls._unflatten, cls._flatten)

    @property
    @abc.abstractmethod
    def batch_shape(self) -> tuple[int, ...]: ...

    @property
    @abc.abstractmethod
    def stored_shape(self) -> tuple[int, int]: ...

    @property
    @abc.abstractmethod
    def values_shape(self) -> tuple[int, ...]:
        """The shape of one matrix's values, padding included."""

    @property
    @abc.abstractmethod
    def nse(self) -> int:
        """The number of entries that one matrix stores."""

    @abc.abstractmethod
    def problem(self) -> str | None:
        """Says what is wrong with the leaves' shapes or dtypes, or returns None."""

    @abc.abstractmethod
    def validate_indices(self) -> None:
        """Raises `ValueError` at the first bad index."""

    @abc.abstractmethod
    def broken(self) -> jax.Array:
        """Whether each matrix is corrupt or marked, as far as a quick test can tell."""

    @abc.abstractmethod
    def marked(self, bad: jax.Array) -> Self:
        """Marks the matrices that were built from bad traced input, so that whatever uses their pattern is NaN.

        The mark is an invalid index where every kernel looks. `bad` has the pattern's batch shape.
        """

    @abc.abstractmethod
    def unmarked(self) -> Self:
        """Returns a concrete pattern with valid indices in place of its marks, or `self` if it has none."""

    @abc.abstractmethod
    def live(self, ndim: int) -> jax.Array | None:
        """Returns a mask that is False at the padding of values with `ndim` dimensions, or None if there is none."""

    @abc.abstractmethod
    def expand(self, values: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def gather(self, dense: jax.Array) -> jax.Array:
        """Picks the stored entries out of `dense`, either of whose last two dimensions may be 1 and broadcast."""

    def spread(self, numbers: jax.Array, size: int, axis: int) -> jax.Array:
        """Gives each stored entry its group's number, for groups of `size` along -2 or -1. Padding may get any."""
        return self.gather(repeated(numbers, size, axis, self.stored_shape[axis]))

    @abc.abstractmethod
    def entries(self, values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns rows, columns and values, each `[..., nse]`. Any padding among them is a zero inside the matrix."""

    @abc.abstractmethod
    def largest(self, sizes: jax.Array, axis: int) -> jax.Array:
        """Computes the dense `max(axis, keepdims=True)`, for -2 or -1, of values that are never negative."""

    def along_rows(self, fn: Callable[[jax.Array, jax.Array], jax.Array], values: jax.Array) -> jax.Array:
        """Applies `fn(list, indptr)` to lists of the rows that users see, in which -inf is not a stored entry.

        By default each row of the expanded matrix is a list.
        """
        dense = jnp.where(self.expand(jnp.ones(values.shape, bool)), self.expand(values), -jnp.inf)
        dense = dense.mT if self.transposed else dense
        result = fn(dense, jnp.array([0, dense.shape[-1]], jnp.int32))
        return self.gather(result.mT if self.transposed else result)

    @abc.abstractmethod
    def arguments(self) -> dict[str, Any]:
        """Returns the keywords that a layer of this format needs to have leaves of these sizes."""

    def padded(self, values: jax.Array, values_shape: tuple[int, ...]) -> tuple[jax.Array, "Pattern"]:
        """Returns the same matrix's values and pattern with more padding, in formats that have a capacity."""
        return values, self

    @abc.abstractmethod
    def for_layers(self, values: jax.Array) -> tuple[jax.Array, "Pattern"]:
        """Returns the same matrix's values and pattern, oriented as layers store them, or raises `ValueError`."""

    def merged(self, values: jax.Array) -> tuple[jax.Array, "Pattern"]:
        """Adds up the entries that repeat, in the same capacity. Returns the very same values if none can."""
        return values, self

    def without_repeats(self, values: jax.Array) -> jax.Array:
        """Zeroes each value whose position an earlier entry has too, in formats that allow such repeats."""
        return values

    @property
    def leaf_names(self) -> tuple[str, ...]:
        """The name of each array among the leaves."""
        return self.index_names

    @property
    def leaf_sides(self) -> list[tuple[str | None, ...]]:
        """The side, "k" or "n", that each dimension of one matrix's values runs along, if any; then of each leaf."""
        return [(None,) * self.values_ndim, *[(None,)] * len(self.index_names)]

    def shardable(self, side: str | None) -> str | None:
        """Returns `side` if even shards of the leaves along it are matrices of their own, and else None."""
        return None

    def bare(self) -> Self:
        """Returns the pattern without any leaves that are only a cache."""
        return self

    def for_other_values(self) -> Self:
        """Returns the pattern without any leaves that copy the values, as a product's pattern may have."""
        return self

    def for_shards(self) -> Self:
        """Returns the pattern without any leaves that serve only a product on one device."""
        return self

    def place_in_stack(self, values: jax.Array) -> tuple[jax.Array, ...] | None:
        """Returns the matrix's index in a stack and then that stack's leaves, if a product may read those.

        It may not if these values have been cast, padded or mapped since they were sliced.
        """
        return None

    def cleared(self, values: jax.Array) -> jax.Array:
        """Returns the values with zeros in their padding."""
        live = self.live(values.ndim)
        return values if live is None else zero_unless(live, values)

    @abc.abstractmethod
    def locate(self, leaf: str, index: tuple[int, ...], other: Self) -> str:
        """Names the place in the user's matrix where `other` differs at this element of a leaf."""

    @property
    def shape(self) -> tuple[int, int]:
        k, n = self.stored_shape
        return (n, k) if self.transposed else (k, n)

    @property
    def density(self) -> float:
        return self.nse / max(1, math.prod(self.shape))

    @property
    def sizes(self) -> tuple[Any, ...]:
        """The static fields that decide whether the leaves are valid."""
        return tuple(pair for pair in self._flatten()[1] if pair[0] not in ("transposed", *_OF_THE_WEIGHT))

    def validate(self) -> None:
        """Raises `ValueError` if the pattern is marked, or at its first bad index."""
        if self.unmarked() is not self:
            raise ValueError(
                f"{self} was built under jit or vmap from input that did not fit, such as an index out of range or "
                "too small a capacity. Build it outside jit to learn which."
            )
        self.validate_indices()

    def ones(self) -> jax.Array:
        """Returns boolean values that are all true, which make a mask of the stored entries."""
        return jnp.ones((*self.batch_shape, *self.values_shape), bool)

    def matrix_shape(self, values: Any) -> tuple[int, ...]:
        """Returns the shape of the matrix that has these values, with its batch dimensions."""
        return (*values.shape[: -self.values_ndim], *self.shape)

    def is_like(self, other: "Pattern") -> bool:
        """Whether the two have one format, orientation and shape, whatever their batch dimensions and indices."""
        mine, theirs = (
            dict(pattern._flatten()[1]) | dict.fromkeys((*_OF_THE_WEIGHT, *self.capacity_fields))
            for pattern in (self, other)
        )
        return self.format == other.format and mine == theirs and self.shape == other.shape

    def standing_for(self, other: "Pattern") -> Self:
        """Returns the pattern of a matrix that stands for the same dense weight as `other`'s does."""
        return dataclasses.replace(self, **{name: getattr(other, name) for name in _OF_THE_WEIGHT})

    def flipped(self) -> Self:
        return dataclasses.replace(self, transposed=not self.transposed)

    def map_index(self, fn: Callable[[jax.Array], Any]) -> Self:
        return jax.tree.map(fn, self)

    def broadcast_to(self, batch_shape: tuple[int, ...]) -> Self:
        """Spreads the batch dimensions over `batch_shape`, of which they are a prefix."""
        have, want = len(self.batch_shape), len(batch_shape)
        return self.map_index(
            lambda leaf: jnp.broadcast_to(
                jnp.expand_dims(leaf, range(have, want)), (*batch_shape, *leaf.shape[have:])
            )
        )

    def over_batch(self, fn: Callable[..., Any], batch_ndim: int, *arrays: jax.Array) -> Any:
        """Maps `fn(pattern, *arrays)`, which takes one matrix, over the batch. Copies no shared pattern."""
        if batch_ndim == 0:
            return fn(*jax.tree.map(replicate, (self, *arrays)))
        shared = self.batch_shape[:1] in ((), (1,))
        pattern = self.map_index(lambda leaf: leaf[0]) if self.batch_shape[:1] == (1,) else self
        return jax.vmap(lambda own, arrays: (own or pattern).over_batch(fn, batch_ndim - 1, *arrays))(
            *shard_by_batch((None if shared else pattern, arrays), batch_ndim)
        )

    def mismatch(self, values: Any) -> str | None:
        """Says why these values do not go with this pattern, or returns None if they do."""
        if problem := self.problem():
            return problem
        batch = values.shape[: -self.values_ndim]
        if values.shape[-self.values_ndim :] != self.values_shape:
            return f"the pattern needs values of shape [..., {', '.join(map(str, self.values_shape))}]"
        if len(self.batch_shape) > len(batch) or any(
            mine not in (1, theirs) for mine, theirs in zip(self.batch_shape, batch, strict=False)
        ):
            return (
                f"the pattern's batch dimensions {self.batch_shape} must start those of the values, {batch}"
            )
        return None

    def named_leaves(self) -> dict[str, Any]:
        """Returns the leaves under names that give the format and orientation, so a wrong restore fails."""
        prefix = f"{self.format}_t" if self.transposed else self.format
        return {f"{prefix}_{name}": getattr(self, name) for name in self.index_names}

    @classmethod
    @functools.cache
    def _static_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.name not in cls.index_names]

    def _flatten(self) -> tuple[list[Any], tuple[tuple[str, Any], ...]]:
        """Runs at every call of a jitted function, so it builds no keys."""
        fields = self.__dict__
        return [fields[name] for name in self.index_names], tuple(
            [(name, fields[name]) for name in self._static_names()]
        )

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        return [
            (jax.tree_util.DictKey(key), leaf) for key, leaf in self.named_leaves().items()
        ], self._flatten()[1]

    @classmethod
    def _unflatten(cls, static: tuple[tuple[str, Any], ...], leaves: Any) -> Self:
        return cls(**dict(zip(cls.index_names, leaves, strict=True)), **dict(static))

    def __repr__(self) -> str:
        leaves = ", ".join(
            f"{key}={leaf if isinstance(leaf, Pattern) else describe(leaf)}"
            for key, leaf in self.named_leaves().items()
        )
        return f"{type(self).__name__}({leaves})"
