"""The class that every sparse matrix derives from."""

import dataclasses
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike, DTypeLike

from jaxsparse._src.core import compat, elementwise, exports, reductions
from jaxsparse._src.core.arguments import as_values
from jaxsparse._src.core.dense_weights import Label, inverse, places
from jaxsparse._src.core.diagnostics import describe, eagerly, is_traced, poison, poison_matrices
from jaxsparse._src.core.dot import dot
from jaxsparse._src.core.dtypes import nonzeros
from jaxsparse._src.core.format import wrap
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.reductions import Axes
from jaxsparse._src.core.subscripts import is_whole, of_stack, read_subscripts
from jaxsparse._src.core.validity import ensure_valid

DENSE = (jax.Array, np.ndarray, np.generic, numbers.Number)

SPARSE_PRODUCT = "a product of two sparse matrices"

Matrix = TypeVar("Matrix", bound="SparseMatrix")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseMatrix:
    """An immutable pytree of `values` and the `pattern` that places them.

    Leading dimensions are batch dimensions. The pattern's are a prefix of the values', and a size of 1 broadcasts.
    """

    values: jax.Array
    pattern: Pattern

    _children: ClassVar[tuple[str, ...]] = ("values", "pattern")  # in the order of _flatten

    _trains: ClassVar[bool] = True  # `values` may be trained, so `split` puts them among the parameters

    __array_ufunc__ = None  # makes NumPy's operators defer to ours

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten_with_keys, cls._unflatten, cls._flatten)

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not isinstance(self.pattern, Pattern) or not hasattr(self.values, "shape"):
            raise TypeError(
                f"{name} takes an array of values and another matrix's pattern, not {describe(self.values)} and "
                f"{describe(self.pattern)}. To compress an array, use {name}.from_dense."
            )
        if problem := self.pattern.mismatch(self.values):
            raise TypeError(
                f"values {describe(self.values)} and {self.pattern} do not make a {name}: {problem}"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense matrix, with any batch dimensions."""
        return self.pattern.matrix_shape(self.values)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.dtype

    @property
    def nse(self) -> int:
        """The number of entries stored for each matrix of the batch, stored zeros included."""
        return self.pattern.nse

    @property
    def nnz(self) -> Any:
        """The number of stored entries without the padding: an int for one concrete matrix, and else an array."""
        self._check()
        with eagerly(self.pattern):
            counts = self._count_entries()
            if self.ndim == 2:
                return counts if is_traced(counts) else int(counts)
            return jnp.broadcast_to(
                jnp.expand_dims(counts, range(counts.ndim, self.ndim - 2)), self.shape[:-2]
            )

    @property
    def size(self) -> int:
        """The number of entries of the dense matrix, as in JAX."""
        return math.prod(self.shape)

    @property
    def real(self) -> Self:
        return self.map(jnp.real)

    @property
    def imag(self) -> Self:
        return self.map(jnp.imag)

    @property
    def density(self) -> float:
        """The share of entries that are stored."""
        return self.pattern.density

    @property
    def nbytes(self) -> int:
        """The size of all leaves."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def kernel_shape(self) -> tuple[int, ...] | None:
        """The input and then the output axes of the N-d weight that each matrix stands for, if any."""
        return self.pattern.kernel_shape

    @property
    def kernel_axes(self) -> tuple[int, ...] | None:
        """Where each axis of `kernel_shape` lies in that weight, from its end, unless they come last and in order."""
        return self.pattern.kernel_axes

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The shape of the dense weight that this stands for, as `rewrite` and `to_dense_model` show it."""
        sizes, order = self._weight_axes()
        return tuple(sizes[i] for i in inverse(order))

    def _weight_axes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the shape with its rows and columns split as in the dense weight, and where each axis lies there."""
        if self.kernel_shape is None:
            return self.shape, tuple(range(self.ndim))
        order = places(self.ndim - 2, len(self.kernel_shape), self.kernel_axes)
        return (*self.shape[:-2], *self.kernel_shape), order

    @property
    def mT(self) -> Self:
        """A view of the same leaves in which each matrix is transposed. It has no `kernel_shape`."""
        return self._with(
            self.values, dataclasses.replace(self._in_order().pattern.flipped(), kernel_shape=None)
        )

    @property
    def T(self) -> Self:
        """The transpose of a single matrix: a view of the same leaves."""
        if self.ndim > 2:
            raise ValueError(f".T would reverse the batch dimensions of {self} too. Use .mT.")
        return self.mT

    def to_dense(self) -> jax.Array:
        """Returns the dense array, with zeros wherever no entry is stored."""
        self._check()
        dense = self.pattern.expand(jnp.asarray(self.values))
        return dense.mT if self.pattern.transposed else dense

    def mask(self) -> jax.Array:
        """Returns a dense array that is True at every stored position, whatever the value."""
        return self._ones().to_dense()

    def to_coo(self, *, return_mask: bool = False) -> tuple[jax.Array, ...]:
        """Returns the rows, columns and values of the stored entries, each `[..., nse]`, in the order of storage.

        Where padding counts towards `nse`, it appears as zeros that repeat a position. With `return_mask`, a fourth
        array is False at the padding.
        """
        self._check()
        rows, columns, values = self.pattern.entries(jnp.asarray(self._plain().values))
        mask = (self._ones().to_coo()[2],) if return_mask else ()
        return *((columns, rows) if self.pattern.transposed else (rows, columns)), values, *mask

    def to_scipy(self) -> scipy.sparse.csr_array:
        """Converts a single matrix to SciPy, stored zeros included. Floats narrower than 32 bits become float32."""
        return exports.to_scipy(self)

    def to_bcoo(self) -> Any:
        """Converts to `jax.experimental.sparse.BCOO`, with any batch dimensions. Works under `jit` and `grad`."""
        return exports.to_bcoo(self)

    def to_bcsr(self) -> Any:
        """Converts to `jax.experimental.sparse.BCSR`, likewise."""
        return exports.to_bcsr(self)

    def validate(self) -> None:
        """Checks shapes, dtypes and every index, and raises at the first fault. Needs concrete leaves."""
        self.__post_init__()
        if is_traced(*jax.tree.leaves(self.pattern)):
            raise TypeError(f"validate reads the pattern of {self}, so call it outside jit and vmap")
        # A matrix whose values show its bad input already is as sound as any other that holds NaN.
        unmarked = self.pattern.unmarked()
        shows_it = unmarked is not self.pattern and jnp.isnan(self.values).any()
        (unmarked if shows_it else self.pattern).validate()

    def astype(self, dtype: DTypeLike) -> Self:
        """Casts the values and leaves the pattern alone."""
        return self.with_values(jnp.asarray(self.values).astype(dtype))

    def with_values(self, values: ArrayLike) -> Self:
        """Returns a matrix with the same pattern and other values, which are shaped like `self.values`."""
        return self._with(as_values(values, "with_values"), self.pattern)

    def map(self, fn: Callable[..., jax.Array], *others: "SparseMatrix") -> Self:
        """Applies an elementwise `fn` to the stored values, and those of `others`, which must have this pattern.

        Entries that are not stored stay zero, whatever `fn(0)` is. Edges that repeat a position each keep a value of
        their own.

        Examples:
            >>> import jax.numpy as jnp, jaxsparse
            >>> w = jaxsparse.prune(jnp.array([[1.0], [-4.0], [2.0], [3.0]]))
            >>> w.map(jnp.abs).to_dense().ravel().tolist()
            [0.0, 4.0, 0.0, 3.0]
        """
        for other in others:
            if not isinstance(other, SparseMatrix):
                raise TypeError(
                    f"map takes sparse matrices with the pattern of {self}, not {describe(other)}"
                )
        return elementwise.map_values(fn, self, *others)

    def conj(self) -> Self:
        return self.map(jnp.conj)

    def sum(self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> jax.Array:
        """Sums over `axis`, as `jnp.sum` would on the dense matrix, to a dense array."""
        return reductions.total(self._plain(), axis, dtype, keepdims, average=False)

    def mean(self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> jax.Array:
        """Averages over `axis`, to a dense array. The zeros that are not stored count too."""
        return reductions.total(self._plain(), axis, dtype, keepdims, average=True)

    def count_nonzero(self, axis: Axes = None) -> jax.Array:
        """Counts the entries that are not zero, which stored zeros make fewer than `nnz`."""
        return elementwise.map_entries(nonzeros, self).sum(axis)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> jax.Array:
        """Returns the largest entries of a `CSR` or `CSC`, as a dense array. Zeros that are not stored count."""
        return reductions.extreme(self._algebra("max"), axis, keepdims, "max")

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> jax.Array:
        """Returns the smallest entries of a `CSR` or `CSC`, as `max` does the largest."""
        return reductions.extreme(self._algebra("min"), axis, keepdims, "min")

    def diagonal(self, k: int = 0) -> jax.Array:
        """Returns the entries `[..., i, i + k]` of a `CSR` or `CSC`, as a dense array."""
        return reductions.diagonal(self._algebra("diagonal"), k)

    def trace(self, offset: int = 0) -> jax.Array:
        return self.diagonal(offset).sum(-1)

    def block_until_ready(self) -> Self:
        return jax.block_until_ready(self)

    def __matmul__(self, other: "SparseMatrix | ArrayLike") -> Any:
        if answers_for_itself(other, "__rmatmul__"):
            return NotImplemented
        if isinstance(other, SparseMatrix):
            return self._algebra(SPARSE_PRODUCT)._product(other._algebra(SPARSE_PRODUCT))
        return self._in_order()._dot(dense_operand(self, other), sparse_first=True)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        return self._in_order()._dot(dense_operand(self, other), sparse_first=False)

    def __neg__(self) -> Self:
        return self.map(operator.neg)

    def __abs__(self) -> Self:
        return elementwise.map_entries(jnp.abs, self)

    def __pow__(self, exponent: ArrayLike) -> Self:
        return elementwise.power(self, exponent)

    def __add__(self, other: "SparseMatrix") -> Self:
        if answers_for_itself(other, "__radd__"):
            return NotImplemented
        return self._sum(operator.add, other, "+")

    def __sub__(self, other: "SparseMatrix") -> Self:
        if answers_for_itself(other, "__rsub__"):
            return NotImplemented
        return self._sum(operator.sub, other, "-")

    def __radd__(self, other: "SparseMatrix | int") -> Self:
        return self._sum(operator.add, other, "+")

    def __rsub__(self, other: "SparseMatrix") -> Self:
        return -self._sum(operator.sub, other, "-")

    def __mul__(self, other: "SparseMatrix | ArrayLike") -> Self:
        return NotImplemented if answers_for_itself(other, "__rmul__") else self.__rmul__(other)

    def __rmul__(self, other: Any) -> Self:
        if isinstance(other, SparseMatrix):
            return self._plain()._combined(operator.mul, other._plain())
        return self._scale(operator.mul, dense_operand(self, other))

    def __truediv__(self, other: "SparseMatrix | ArrayLike") -> Self:
        if answers_for_itself(other, "__rtruediv__"):
            return NotImplemented
        if isinstance(other, SparseMatrix):
            return elementwise.map_entries(operator.truediv, self, other)
        return self._scale(operator.truediv, dense_operand(self, other))

    def __rtruediv__(self, other: Any) -> NoReturn:
        raise TypeError(
            f"{describe(other)} / {self} would divide by its zeros. Use to_dense(), or ** -1 for the stored entries."
        )

    def __eq__(self, other: object) -> bool:
        """Refuses to compare with an array. Left to Python, `w != 0` would be True, and would pass for a mask."""
        if isinstance(other, DENSE) and hasattr(self.values, "dtype"):  # and not a tree of axes or specs
            raise TypeError(
                f"{self} cannot be compared with {describe(other)}. Use mask(), map or to_dense()."
            )
        return NotImplemented

    __hash__ = object.__hash__

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(self._no_array("is not expanded implicitly"))

    def __getitem__(self, index: Any) -> Any:
        """Indexes the batch dimensions of any format, and the rows and columns of a `CSR` or `CSC`, as NumPy would.

        The result is dense if it is no matrix, as a single row is.
        """
        self._in_order().__post_init__()
        (*batch, rows, columns), bad = read_subscripts(index, shape := self.shape)
        result = of_stack(self, batch)
        if not (is_whole(rows, shape[-2]) and is_whole(columns, shape[-1])):
            if self.kernel_shape is not None:
                raise TypeError(self._no_array("has other axes than the weight that it stands for"))
            result = result._select(rows, columns)
        if bad is None:
            return result
        return (elementwise.failed_whole if isinstance(result, SparseMatrix) else poison)(
            result, bad, f"the index into {self} cannot be checked"
        )

    def _select(self, rows: Any, columns: Any) -> Any:
        if (plain := self._plain()) is not self:
            return plain._select(rows, columns)
        raise TypeError(
            f"{self._no_array('cannot be indexed by row or column')} Or convert it with jaxsparse.asarray(w, 'csr')."
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            return self._missing(name, name == "__jax_array__" and compat.is_jnp_converting())

    def _missing(self, name: str, for_jnp: bool) -> Any:
        """Raises for an attribute that was not found, with the remedy if code has taken the matrix for an array."""
        if for_jnp:
            raise TypeError(self._no_array("is no argument for a function of jax.numpy"))
        if name[:1] != "_" and hasattr(jax.Array, name) and not hasattr(type(self), name):
            raise AttributeError(self._no_array(f"has no attribute {name!r}"))
        return object.__getattribute__(self, name)

    def _no_array(self, problem: str) -> str:
        name = getattr(self.pattern, "label", Label()).name
        return (
            f"{f'the weight {name!r}, now ' * bool(name)}{self}{',' * bool(name)} {problem}. Use to_dense(), or wrap "
            "the function that uses it in jaxsparse.rewrite, and pass the matrix among its arguments."
        )

    def _in_order(self) -> Self:
        """Refuses a matrix that model code would take for its weight, and multiply along the wrong axes."""
        if self.kernel_axes is not None:
            raise TypeError(
                self._no_array("has its axes in another order than the weight that it stands for")
            )
        return self

    def __repr__(self) -> str:
        name = type(self).__name__
        bare = all(hasattr(leaf, "dtype") for leaf in (self.values, *jax.tree.leaves(self.pattern)))
        if not bare or self.pattern.mismatch(self.values):
            return f"{name}(values={describe(self.values)}, pattern={self.pattern})"
        return f"{name}({describe(self)}, {self._size()}{', transposed' * self.pattern.transposed})"

    def _size(self) -> str:
        return f"nse={self.nse}"

    def _dot(self, x: jax.Array, bias: jax.Array | None = None, **options: Any) -> jax.Array:
        ensure_valid(self.pattern, self.dtype, x, options.get("result_dtype"))
        return dot(self.values, self.pattern, x, bias, **options)

    def _check(self) -> None:
        """Raises if the leaves do not fit together, or if the pattern is concrete and corrupt."""
        self.__post_init__()
        ensure_valid(self.pattern, self.dtype)

    def _failed(self, bad: jax.Array, unchecked: str) -> Self:
        """Makes NaN of the values, and marks the pattern, of each matrix in which a check on traced data failed."""
        values = poison_matrices(self.values, bad, unchecked) if self.values.size else self.values
        pattern = (
            self.pattern if self.pattern.batch_shape == bad.shape else self.pattern.broadcast_to(bad.shape)
        )
        return self._with(values, pattern.marked(bad))

    def _plain(self) -> "SparseMatrix":
        """Returns a matrix whose `values` are its entries. A quantised matrix is dequantised."""
        return self

    @property
    def _scheme(self) -> Any:
        """The quantisation scheme, if any. `quant.scheme.scheme_of` reads it."""
        return None

    def _with_pattern(self, pattern: Pattern) -> Self:
        """Returns the same stored values, and any scales, at a pattern that places them alike."""
        return self._with(self.values, pattern)

    def _map_storage(self, fn: Callable[["SparseMatrix"], "SparseMatrix"]) -> "SparseMatrix":
        """Applies a function that changes how the entries are stored. A quantised matrix keeps its scales."""
        return fn(self)

    def _split_storage(self, fn: Callable[["SparseMatrix"], "SparseMatrix"], axis: int) -> "SparseMatrix":
        """Applies a function that splits the matrix along `axis` into a stack. Any scales are split to match."""
        return fn(self)

    def _join_storage(
        self, fn: Callable[["SparseMatrix"], "SparseMatrix"], axis: int, size: int
    ) -> "SparseMatrix":
        """Applies a function that undoes such a split, to a matrix of this size along `axis`."""
        return fn(self)

    def _slice_storage(self, fn: Callable[["SparseMatrix"], "SparseMatrix"], rows: slice) -> "SparseMatrix":
        """Applies a function that takes these rows of a single matrix. Any scales are sliced to match."""
        return fn(self)

    def _stack(self, matrices: Sequence[Any], stack: Callable[[Any], Any]) -> "SparseMatrix":
        """Stacks matrices that are like this one. `stack` is the public function, for matrices inside these."""
        largest = max(matrix.pattern.values_shape for matrix in matrices)
        values, patterns = zip(
            *(matrix.pattern.padded(matrix.values, largest) for matrix in matrices), strict=True
        )
        if len(set(map(type, patterns))) > 1:
            patterns = tuple(pattern.bare() for pattern in patterns)
        if len({pattern.batch_shape for pattern in patterns}) > 1:
            patterns = tuple(pattern.broadcast_to(self.shape[:-2]) for pattern in patterns)
        return wrap(jnp.stack(values), jax.tree.map(lambda *leaves: jnp.stack(leaves), *patterns))

    def _as_saved(self) -> "SparseMatrix":
        """Returns the matrix without any second packing, which files do not hold."""
        return self

    def _in_step(self, matrix: "SparseMatrix") -> "SparseMatrix":
        """Gives a matrix with this one's pattern a second packing, if this one has one."""
        return matrix

    def _leaf_sides(self) -> list[tuple[str | None, ...]]:
        """Returns the side along which each dimension of each leaf runs, as `Pattern.leaf_sides` does."""
        return self.pattern.leaf_sides

    def _divides(self, side: str, count: int) -> bool:
        """Whether so many even shards of the leaves along a side are matrices, if each leaf can be divided."""
        return self.pattern.shardable(side) is not None

    def _ones(self) -> "SparseMatrix":
        return wrap(jnp.ones(self.values.shape, bool), self.pattern)

    def _count_entries(self) -> jax.Array:
        """Counts the stored entries of each matrix, or of each pattern."""
        return self._ones().to_coo()[2].sum(-1, dtype=jnp.int32)

    def _sum(self, fn: Callable[[Any, Any], jax.Array], other: Any, symbol: str) -> Any:
        if isinstance(other, SparseMatrix):
            return self._plain()._combined(fn, other._plain())
        if isinstance(other, int) and other == 0:  # with which Python's `sum` starts
            return self
        _refuse_foreign(other)
        raise TypeError(
            f"{symbol} between {self} and {describe(other)} would be dense. Use to_dense() first, or map "
            "to change only the stored entries."
        )

    def _combined(self, fn: Callable[[Any, Any], jax.Array], other: "SparseMatrix") -> Any:
        """Adds, subtracts or multiplies the entries of two matrices that are not quantised."""
        return elementwise.map_entries(fn, self, other) if fn is operator.mul else self.map(fn, other)

    def _scale(self, fn: Callable[[Any, Any], jax.Array], other: Any) -> Self:
        return elementwise.scale(fn, self, other)

    def _algebra(self, operation: str) -> Any:
        """Returns the matrix as a plain `CSR` or `CSC`, or raises that its format lacks this operation."""
        if (plain := self._plain()) is not self:
            return plain._algebra(operation)
        raise TypeError(f"{operation} needs a CSR or CSC matrix, not {self}. {elementwise.TO_CSR}")

    def _broadcast(self, batch: tuple[int, ...]) -> Self:
        if self.shape[:-2] == batch:
            return self
        new = range(len(batch) + 2 - self.ndim if self.pattern.batch_shape else 0)
        values = jnp.broadcast_to(self.values, (*batch, *self.pattern.values_shape))
        with jax.ensure_compile_time_eval():
            pattern = self.pattern.map_index(lambda leaf: jnp.expand_dims(leaf, new))
        return self._with(values, pattern)

    def _with(self, values: jax.Array, pattern: Pattern) -> Self:
        return cast(Self, wrap(values, pattern))

    def _flatten(self) -> tuple[tuple[Any, Any], None]:
        return (self.values, self.pattern), None

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in self._children], None

    @classmethod
    def _unflatten(cls, _: None, children: Any) -> Self:
        """Checks nothing: JAX and Flax put specs, axes and None in the leaves' places."""
        matrix = object.__new__(cls)
        matrix.__dict__.update(zip(cls._children, children, strict=True))
        return matrix


def answers_for_itself(other: Any, reflected: str) -> bool:
    """Whether `other` is of a class that we do not know, and has its own form of an operator."""
    known = isinstance(other, (SparseMatrix, *DENSE, list, tuple, str)) or hasattr(other, "todense")
    return not known and hasattr(type(other), reflected)


def dense_operand(matrix: SparseMatrix, other: Any) -> Any:
    """Returns `other` if it can be multiplied with `matrix`."""
    if isinstance(other, SparseMatrix):
        raise TypeError(
            f"two sparse matrices, {matrix} and {other}, multiply only by @ or matmul, as CSR or CSC"
        )
    if not isinstance(other, DENSE):
        _refuse_foreign(other)
        raise TypeError(
            f"cannot multiply {matrix} and a {type(other).__name__}: it needs a JAX or NumPy array"
        )
    return other


def _refuse_foreign(other: Any) -> None:
    if hasattr(other, "todense"):
        raise TypeError(
            f"a {type(other).__name__} is another library's matrix. Convert it with jaxsparse.asarray."
        )
