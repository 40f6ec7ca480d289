"""The interface that a format implements: its pattern, and the kernels that multiply by it."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
from flax import serialization

from jaxsparse._src.core.diagnostics import describe, warn_slow
from jaxsparse._src.core.epilogue import Extras
from jaxsparse._src.core.sharding import cut_by_batch, whole

if TYPE_CHECKING:
    from jaxsparse._src.core.matrix import SparseMatrix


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
        """The feature axes of the operand and the result of `x @ w`, or of `x @ w.T`."""
        return (self.axes[1], self.axes[0]) if transposed else self.axes


class Kernels(Protocol):
    """A format's products on one platform. Operands have one dtype or are `weight_only`, and none is empty."""

    def matmul(self, x: jax.Array, values: jax.Array, extras: Extras, transposed: bool) -> jax.Array:
        """`x @ w` or `x @ w.T`, finished with the extras and the activation."""

    def sampled(self, a: jax.Array, b: jax.Array, batch_ndim: int) -> jax.Array:
        """The values of `a.T @ b` at the pattern, with zeros as padding."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Pattern(abc.ABC):
    """Which entries a matrix stores: a pytree of integer arrays.

    Methods speak of the matrix as it is stored, whatever `transposed` says.
    """

    transposed: bool = False  # users see the transpose of the stored matrix
    kernel_shape: tuple[int, ...] | None = None  # of the N-d Flax kernel that one matrix stands for

    format: ClassVar[str]
    index_names: ClassVar[tuple[str, ...]]  # the fields that are leaves; the others are static
    values_ndim: ClassVar[int]  # of one matrix

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten_with_keys, cls._unflatten, cls._flatten)
        serialization.register_serialization_state(cls, cls._state, cls._restore)

    @property
    @abc.abstractmethod
    def batch_shape(self) -> tuple[int, ...]: ...

    @property
    @abc.abstractmethod
    def stored_shape(self) -> tuple[int, int]: ...

    @property
    @abc.abstractmethod
    def values_shape(self) -> tuple[int, ...]:
        """Of one matrix, padding included."""

    @property
    @abc.abstractmethod
    def nse(self) -> int:
        """The number of entries that one matrix stores."""

    @abc.abstractmethod
    def problem(self) -> str | None:
        """What is wrong with the leaves' shapes or dtypes, if anything."""

    @abc.abstractmethod
    def validate(self) -> None:
        """Raises `ValueError` at the first bad index."""

    @abc.abstractmethod
    def live(self, ndim: int) -> jax.Array | None:
        """False at the padding of values with `ndim` dimensions, or None if there is none."""

    @abc.abstractmethod
    def expand(self, values: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def gather(self, dense: jax.Array) -> jax.Array:
        """The values of `dense`, either of whose last two dimensions may be 1 and broadcast."""

    @abc.abstractmethod
    def entries(self, values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Rows, columns and values, each `[..., nse]`. Any padding among them is a zero inside the matrix."""

    @abc.abstractmethod
    def largest(self, sizes: jax.Array, axis: int) -> jax.Array:
        """The dense `max(axis, keepdims=True)`, for -2 or -1, of values that are zero or more, padding included."""

    @abc.abstractmethod
    def along_rows(self, fn: Callable[[jax.Array, jax.Array], jax.Array], values: jax.Array) -> jax.Array:
        """Applies `fn(list, indptr)` to lists of the rows that users see, in which -inf is not a stored entry."""

    @abc.abstractmethod
    def arguments(self) -> dict[str, Any]:
        """What a layer of this format needs, beside the shape, to have leaves of these sizes."""

    @abc.abstractmethod
    def compress_like(self, dense: jax.Array) -> "SparseMatrix":
        """`dense` in this format and with its settings, at a pattern of its own. Raises if that drops a value."""

    def padded(self, values: jax.Array, values_shape: tuple[int, ...]) -> "SparseMatrix":
        """The same matrix with more padding, in formats whose matrices of one shape differ in size."""
        return self.holding(values)

    @abc.abstractmethod
    def for_layers(self, values: jax.Array) -> "SparseMatrix":
        """The same matrix, stored the way round that layers hold it. Raises `ValueError` if it cannot be."""

    @property
    def leaf_sides(self) -> list[tuple[str | None, ...]]:
        """The side, "k" or "n", that each dimension of one matrix's values runs along, if any; then of each leaf."""
        return [(None,) * self.values_ndim, *[(None,)] * len(self.index_names)]

    def cut(self, side: str | None) -> str | None:
        """That side, if even pieces of the leaves along it are matrices of their own."""
        return None

    def bare(self) -> Self:
        """Without any leaves that are only a cache."""
        return self

    def for_other_values(self) -> Self:
        """Without any leaves that are a copy of the values, as a product's pattern may have."""
        return self

    def cleared(self, values: jax.Array) -> jax.Array:
        """With zeros as padding."""
        live = self.live(values.ndim)
        return values if live is None else jnp.where(live, values, jnp.zeros((), values.dtype))

    @abc.abstractmethod
    def locate(self, leaf: str, index: tuple[int, ...], other: Self) -> str:
        """Names the place in the user's matrix where `other` differs at this element of a leaf."""

    @abc.abstractmethod
    def kernels(self, product: Product, platform: str | None) -> Kernels:
        """Our kernels for "cpu" or "cuda"; the XLA reference for None."""

    @abc.abstractmethod
    def holding(self, values: jax.Array) -> "SparseMatrix":
        """The matrix with this pattern and these values."""

    @property
    def shape(self) -> tuple[int, int]:
        k, n = self.stored_shape
        return (n, k) if self.transposed else (k, n)

    @property
    def density(self) -> float:
        return self.nse / max(1, math.prod(self.shape))

    def ones(self) -> "SparseMatrix":
        """The boolean matrix that is true wherever this pattern stores an entry."""
        return self.holding(jnp.ones((*self.batch_shape, *self.values_shape), bool))

    def is_like(self, other: "Pattern") -> bool:
        """Whether the two have one format, orientation and shape, whatever their batch dimensions and indices."""
        mine, theirs = (dict(pattern._flatten()[1], kernel_shape=None) for pattern in (self, other))
        return self.format == other.format and mine == theirs and self.shape == other.shape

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
            return fn(*jax.tree.map(whole, (self, *arrays)))
        shared = self.batch_shape[:1] in ((), (1,))
        pattern = self.map_index(lambda leaf: leaf[0]) if self.batch_shape[:1] == (1,) else self
        return jax.vmap(lambda own, arrays: (own or pattern).over_batch(fn, batch_ndim - 1, *arrays))(
            *cut_by_batch((None if shared else pattern, arrays), batch_ndim)
        )

    def mismatch(self, values: Any) -> str | None:
        """Why these values do not go with this pattern, if they do not."""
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

    def _state(self) -> dict[str, Any]:
        """The leaves under names that give the format and orientation, so a wrong restore fails."""
        prefix = f"{self.format}_t" if self.transposed else self.format
        return {f"{prefix}_{name}": getattr(self, name) for name in self.index_names}

    def _restore(self, state: dict[str, Any]) -> Self:
        keys = list(self._state())
        if sorted(state) != sorted(keys):
            raise ValueError(f"the saved pattern has {sorted(state)}, but the target needs {keys}")
        return dataclasses.replace(self, **{n: state[k] for n, k in zip(self.index_names, keys, strict=True)})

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
        return [(jax.tree_util.DictKey(key), leaf) for key, leaf in self._state().items()], self._flatten()[1]

    @classmethod
    def _unflatten(cls, static: tuple[tuple[str, Any], ...], leaves: Any) -> Self:
        return cls(**dict(zip(cls.index_names, leaves, strict=True)), **dict(static))

    def __repr__(self) -> str:
        leaves = ", ".join(f"{key}={describe(leaf)}" for key, leaf in self._state().items())
        return f"{type(self).__name__}({leaves})"
