"""The CSR and compressed-column matrices."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.typing import ArrayLike

from jaxsparse._src.core.arguments import as_count, as_host_values, as_index, as_mask, as_shape
from jaxsparse._src.core.compressed import check_count, check_lines, is_broken, is_live, lines_of, narrow
from jaxsparse._src.core.constructors import as_matrices, constructed, pattern_leaf
from jaxsparse._src.core.diagnostics import (
    describe,
    eagerly,
    first_true,
    in_matrix,
    is_traced,
)
from jaxsparse._src.core.dtypes import nonzeros
from jaxsparse._src.core.format import wrap
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.residence import fetched, host_or_jit, is_readable, namespace, on_host, returned
from jaxsparse._src.core.sharding import replicate
from jaxsparse._src.formats.csr.assemble import Arrangement, arrange, packed_on_host
from jaxsparse._src.formats.csr.combine import combine
from jaxsparse._src.formats.csr.operations import finished
from jaxsparse._src.formats.csr.pattern import CachedTransposePattern, CsrPattern
from jaxsparse._src.formats.csr.product import multiply
from jaxsparse._src.formats.csr.selection import select

_MOST_FETCHED = 1 << 24  # elements of a dense array on an accelerator, which packs a larger one sooner itself


class Compressed(SparseMatrix):
    """What `CSR` and `CSC` share. A line is a row of the first, and a column of the second."""

    pattern: CsrPattern
    _by_column: ClassVar[bool]

    indices, indptr, indices_t, indptr_t, order_t = map(pattern_leaf, CachedTransposePattern.index_names)

    @classmethod
    def from_dense(cls, w: ArrayLike, nse: int | None = None, *, mask: ArrayLike | None = None) -> Self:
        """Stores each nonzero. To drop entries, use `jaxsparse.prune`.

        Works under `jit`, `vmap` and `grad`, given `nse` or a concrete `mask`.

        Args:
            w: Array of shape `[..., rows, columns]`.
            nse: The capacity in entries. The default is what the fullest matrix of the batch needs.
            mask: The positions to store, in place of the nonzero ones. Entries outside it are dropped.

        Raises:
            ValueError: `nse` is too small. If `w` is traced, that matrix's values become NaN instead.

        Examples:
            >>> import jax.numpy as jnp, jaxsparse
            >>> jaxsparse.CSR.from_dense(jnp.eye(5))
            CSR(float32[5,5], nse=5)
        """
        caller, fixed_capacity = f"{cls.__name__}.from_dense", nse is not None
        if _packs_on_host(w, mask):
            return cls._from_dense_on_host(w, nse, mask, caller)
        with eagerly(w):
            w = replicate(as_matrices(w, caller), -2, -1)
        with eagerly(w if mask is None else mask):
            stored = nonzeros(w) if mask is None else as_mask(mask, w, caller)
            counts = (stored.mT if cls._by_column else stored).sum(-1, dtype=jnp.int32)
            if is_traced(stored):
                if nse is None:
                    raise TypeError(
                        f"{caller} cannot count the nonzeros of {describe(w)} while tracing. Pass nse."
                    )
                if (nse := as_count(nse, "nse", caller)) == 0 and w.size:
                    raise ValueError(
                        f"{caller}: with nse=0, nothing could show that a traced {describe(w)} did not fit"
                    )
            else:
                nse = _capacity(np.asarray(stored), np.asarray(counts), nse, cls._by_column, caller)
            pattern = CsrPattern.from_mask(stored, nse, cls._by_column)
        matrix = cls(pattern.gather(w.mT if cls._by_column else w), pattern)
        if is_traced(stored) and nse < w.shape[-2] * w.shape[-1]:
            overfull = (counts.cumsum(-1, dtype=jnp.uint32) > nse).any(-1)  # before any sum can wrap
            return matrix._failed(overfull, f"{describe(w)} cannot be checked to fit {nse} entries")
        return constructed(matrix, fixed_capacity)

    @classmethod
    def from_coo(
        cls,
        rows: ArrayLike,
        cols: ArrayLike,
        values: ArrayLike,
        shape: tuple[int, ...],
        *,
        count: ArrayLike | None = None,
        sum_duplicates: bool = True,
        return_order: bool = False,
    ) -> Any:
        """Builds a matrix from entries in any order, such as a graph's edges. Works under `jit`, `vmap` and `grad`.

        Under `jit`, or with `count`, `nse` is the length of the list, and what is spare of it is padding.

        Args:
            rows: Each entry's row, `[..., edges]`. Its batch dimensions start those of `values`.
            cols: Each entry's column, likewise.
            values: Array of shape `[..., edges]`, or one value for all.
            shape: The matrix's rows and columns, with or without the batch dimensions.
            count: How many edges there are, in each list. Those past it may hold anything.
            sum_duplicates: Whether edges at one position become one entry. If not, each stays an entry of its own,
                and they add up in products and in `to_dense`.
            return_order: Whether to return `(matrix, order)`, where stored entry `i` came from edge `order[..., i]`,
                the first if there were several.

        Raises:
            ValueError: An index or `count` is out of range. If they are traced, that matrix's values become
                NaN instead.

        Examples:
            >>> import jaxsparse
            >>> jaxsparse.CSR.from_coo([1, 0, 1], [0, 1, 0], [1.0, 2.0, 3.0], (2, 2)).to_dense().tolist()
            [[0.0, 2.0], [4.0, 0.0]]
        """
        caller = f"{cls.__name__}.from_coo"
        lists = {"rows": as_index(rows, "rows", caller), "cols": as_index(cols, "cols", caller)}
        check_count(max(np.shape(lists["rows"])[-1:], default=0))
        source, values = values, as_host_values(values, caller)
        if not values.ndim and lists["rows"].ndim:
            values = namespace(values).broadcast_to(values, lists["rows"].shape)
        values, shape = _read_values(values, lists, shape, caller)
        batch, edges = lists["rows"].shape[:-1], values.shape[-1]
        counts = as_index(edges if count is None else count, "count", caller)
        if counts.shape not in ((), batch):
            raise ValueError(f"{caller}: count must be a scalar or of shape {batch}, not {describe(counts)}")
        traced = is_traced(counts, *lists.values())
        if not traced:
            _check_edges(lists, np.broadcast_to(counts, batch), shape, caller)
        step, places = -1 if cls._by_column else 1, [narrow(index) for index in lists.values()]
        live, bad = _live_edges(places, namespace(counts).broadcast_to(narrow(counts), batch), shape)
        arrangement = arrange(places[::step][0], places[::step][1], live, shape[::step], bool(sum_duplicates))
        if sum_duplicates and count is None and not traced:
            arrangement = _trimmed(arrangement, edges)
        fixed_capacity = return_order or count is not None
        matrix = finished(
            cls._assembled(arrangement, values), bad if traced else None, fixed_capacity, source
        )
        return (matrix, returned(arrangement.firsts, source)) if return_order else matrix

    @classmethod
    def from_arrays(
        cls, values: ArrayLike, indices: ArrayLike, indptr: ArrayLike, shape: tuple[int, ...]
    ) -> Self:
        """Builds a matrix from SciPy's or torch's arrays of this format. Sorts each line, and adds up repeated entries.

        Works under `jit`, `vmap` and `grad`. Entries past `indptr[-1]` are ignored.

        Args:
            values: Array of shape `[..., nse]`.
            indices: Each entry's place in its line, `[..., nse]`. Its batch dimensions start those of `values`.
            indptr: Where each line starts, and where the last ends: `[..., lines + 1]`.
            shape: The matrix's rows and columns, with or without the batch dimensions.

        Raises:
            ValueError: An index is out of range, or `indptr` falls or overruns. If they are traced, that matrix's
                values become NaN instead.

        Examples:
            >>> import jaxsparse
            >>> jaxsparse.CSC.from_arrays([5.0], [1], [0, 1, 1], (2, 2)).to_dense().tolist()
            [[0.0, 0.0], [5.0, 0.0]]
        """
        caller, step = f"{cls.__name__}.from_arrays", -1 if cls._by_column else 1
        places, starts = as_index(indices, "indices", caller), as_index(indptr, "indptr", caller)
        source = values
        check_count(max(places.shape[-1:], default=0))
        values, shape = _read_values(as_host_values(values, caller), {"indices": places}, shape, caller)
        lines, bound = shape[::step]
        if starts.shape != (needed := (*places.shape[:-1], lines + 1)):
            raise ValueError(
                f"{caller}: a matrix of shape {shape} needs an indptr of shape {needed}, not {describe(starts)}"
            )
        if not (traced := is_traced(places, starts)):
            check_lines(starts, places, bound, ("row", "column")[::step], caller)
        arrangement, bad = _arrange_lines(narrow(starts), narrow(places), bound)
        if not traced:
            arrangement = _trimmed(arrangement, starts[..., -1])
        return finished(cls._assembled(arrangement, values), bad if traced else None, False, source)

    def with_transpose(self) -> Self:
        """Returns the same matrix with a cached transpose, in `indices_t`, `indptr_t` and `order_t`.

        A product on the slower side, such as the gradient of `a @ x` by `x`, then does not sort them at every call.
        """
        self._check()
        return cast(Self, wrap(self.values, self.pattern.with_transpose()))

    def __repr__(self) -> str:
        return super().__repr__().replace(", transposed)", ")")

    def _algebra(self, operation: str) -> Self:
        return self._in_order()

    def _combined(self, fn: Callable[[Any, Any], jax.Array], other: SparseMatrix) -> Any:
        return combine(fn, self, other) if isinstance(other, Compressed) else super()._combined(fn, other)

    def _product(self, other: "Compressed") -> Any:
        return multiply(self, other)

    def _select(self, rows: Any, columns: Any) -> Any:
        return select(self, rows, columns)

    def _count_entries(self) -> Any:
        return fetched(self.indptr)[..., -1]

    def _failed(self, bad: jax.Array, unchecked: str) -> Self:
        """Integers have no NaN, so only their pattern is marked."""
        if jnp.issubdtype(self.dtype, jnp.inexact):
            return super()._failed(bad, unchecked)
        checkify.debug_check(
            ~jnp.any(bad), f"jaxsparse: {self} has an index out of range, or too small an nse"
        )
        return self._with(self.values, self.pattern.broadcast_to(bad.shape).marked(bad))

    @classmethod
    def _assembled(cls, arrangement: Arrangement, values: jax.Array) -> Self:
        with eagerly(arrangement, values):
            stored = arrangement.store(values)
        return cls(stored, arrangement.pattern.flipped() if cls._by_column else arrangement.pattern)

    @classmethod
    def _from_dense_on_host(cls, w: Any, nse: Any, mask: Any, caller: str) -> Self:
        dense = as_host_values(w, caller)
        stored: Any = dense != 0 if mask is None else as_mask(np.asarray(mask), dense, caller)
        counts = np.count_nonzero(stored, axis=-1)
        check_count(capacity := _capacity(stored, counts, nse, cls._by_column, caller))
        dense, stored = (array.mT if cls._by_column else array for array in (dense, stored))
        values, pattern = packed_on_host(dense, stored, capacity)
        return finished(
            cls(values, pattern.flipped() if cls._by_column else pattern), None, nse is not None, w
        )


class CSR(Compressed):
    """A matrix `[..., rows, columns]` that stores any entries, row by row. `a @ x` is its fast side.

    Its leaves are `values[..., nse]` with int32 `indices[..., nse]` and `indptr[..., rows + 1]`, as in SciPy.
    Its transpose is a `CSC` of the same leaves.
    """

    _by_column = False


class CSC(Compressed):
    """A matrix `[..., rows, columns]` that stores any entries, column by column. `x @ w` is its fast side.

    Its leaves are `values[..., nse]` with int32 `indices[..., nse]` and `indptr[..., columns + 1]`, as in SciPy.
    Its transpose is a `CSR` of the same leaves.
    """

    _by_column = True

    def to_scipy(self) -> Any:
        return super().to_scipy().tocsc()


def _packs_on_host(w: Any, mask: Any) -> bool:
    if not is_readable(w) or w.ndim < 2 or max(w.shape) >= 2**31 or is_traced(mask):
        return False
    if on_host(w):
        return True
    device, *others = w.devices()
    return not others and (device.platform == "cpu" or w.size <= _MOST_FETCHED)


def _capacity(stored: np.ndarray, counts: np.ndarray, nse: Any, by_column: bool, caller: str) -> int:
    needed = counts.sum(-1, dtype=np.int64)
    if nse is None:
        return int(needed.max(initial=0))
    if (needed > (nse := as_count(nse, "nse", caller))).any():
        batch, step = first_true(needed > nse), -1 if by_column else 1
        first = np.argwhere(stored[batch].T if by_column else stored[batch])[nse].tolist()
        raise ValueError(
            f"{caller}: nse is {nse}, but there are {needed[batch]} entries{in_matrix(batch)} to store, and "
            f"entry {tuple(first[::step])} is the first with no room. To drop entries, use jaxsparse.prune."
        )
    return nse


def _read_values(
    values: Any, lists: dict[str, Any], shape: Any, caller: str
) -> tuple[jax.Array, tuple[int, int]]:
    """Checks that the values go with lists of indices, and returns them with the shape of one matrix."""
    *batch, count = np.shape(values) or (-1,)
    first = next(iter(lists.values()))
    if any(index.shape != first.shape for index in lists.values()) or not (
        first.shape[-1:] == (count,)
        and first.ndim <= len(batch) + 1
        and all(mine in (1, theirs) for mine, theirs in zip(first.shape[:-1], batch, strict=False))
    ):
        given = ", ".join(f"{name} {describe(index)}" for name, index in lists.items())
        raise ValueError(
            f"{caller} needs one index for each value, with batch dimensions that start those of the values, "
            f"but got {given} and values of shape {np.shape(values)}"
        )
    shape = as_shape(shape, tuple(batch), caller)
    return values if on_host(values) else replicate(values, -1), shape


def _check_edges(lists: dict[str, Any], counts: np.ndarray, shape: tuple[int, int], caller: str) -> None:
    edges = lists["rows"].shape[-1]
    if (outside := (counts < 0) | (counts > edges)).any():
        batch = first_true(outside)
        raise ValueError(f"{caller}: count{in_matrix(batch)} is {counts[batch]}, but there are {edges} edges")
    for (name, index), size, lines in zip(lists.items(), shape, ("rows", "columns"), strict=True):
        if (outside := (np.arange(edges) < counts[..., None]) & ((index < 0) | (index >= size))).any():
            *leading, edge = at = first_true(outside)
            raise ValueError(
                f"{caller}: {name}[{edge}]{in_matrix(leading)} is {index[at]}, but there are {size} {lines}"
            )


@host_or_jit(2)
def _live_edges(
    places: list[jax.Array], counts: jax.Array, shape: tuple[int, int]
) -> tuple[jax.Array, jax.Array]:
    """Returns which edges are live, and which lists are bad. In a bad list all are live, so none passes for padding."""
    edges = places[0].shape[-1]
    live, bad = is_live(counts[..., None], edges, places[0].ndim), (counts < 0) | (counts > edges)
    for index, size in zip(places, shape, strict=True):
        bad |= (live & ((index < 0) | (index >= size))).any(-1)
    return live | bad[..., None], bad


@host_or_jit(2)
def _arrange_lines(indptr: jax.Array, indices: jax.Array, bound: int) -> tuple[Arrangement, jax.Array]:
    bad, count = is_broken(indptr, indices, bound), indices.shape[-1]
    live = is_live(indptr, count, indices.ndim) | bad[..., None]
    return arrange(lines_of(indptr, count), indices, live, (indptr.shape[-1] - 1, bound), True), bad


def _trimmed(arrangement: Arrangement, given: Any) -> Arrangement:
    """Removes the padding that adding up repeats has left, from matrices that had `given` entries each."""
    nse = arrangement.pattern.nse
    spare = (given - np.asarray(arrangement.pattern.indptr, np.int64)[..., -1]).min(initial=nse)
    return arrangement.resized(nse - int(spare)) if spare else arrangement
