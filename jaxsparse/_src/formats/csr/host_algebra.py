"""The calls into ffi/csr/host_algebra.h, on CSR matrices with NumPy's leaves."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core import native
from jaxsparse._src.core.compressed import Lists, check_count
from jaxsparse._src.core.format import Matrix, unchecked
from jaxsparse._src.core.host_arrays import empty, in_parallel
from jaxsparse._src.core.residence import on_host
from jaxsparse._src.formats.csr.pattern import CsrPattern

_PART = 1 << 15  # the fewest entries of a product that one call fills


def takes(*matrices: Matrix) -> bool:
    return on_host(matrices) and all(matrix.ndim == 2 and 0 not in matrix.shape for matrix in matrices)


def add(a: Matrix, b: Matrix) -> Matrix:
    """Adds two matrices of one dtype and orientation."""
    first, second = _lists(a), _lists(b)
    total = _new_lists(first, empty(a.indptr.shape, np.int32), a.nse + b.nse)
    native.cpu.csr_add(first, second, total)
    return _matrix(total, a.dtype, a.pattern.columns, a.pattern.transposed)


def take_lines(a: Matrix, picked: np.ndarray, indptr: np.ndarray) -> Matrix:
    lists = _lists(a)
    native.cpu.csr_take_rows(
        lists, np.ascontiguousarray(picked), taken := _new_lists(lists, indptr, indptr[-1])
    )
    return _matrix(taken, a.dtype, a.pattern.columns, a.pattern.transposed)


def multiply(a: Matrix, b: Matrix, dtype: Any, name: str) -> Matrix:
    """Multiplies two CSR matrices of one dtype, to a result of `dtype`."""
    first, (values, indices, starts), columns, used = _lists(a), _lists(b), b.shape[1], None
    if columns > max(_PART, 4 * b.nse):  # a row's sums are kept in an array as wide as the matrix
        used, indices = np.unique(indices, return_inverse=True)
        indices, columns = indices.astype(np.int32), max(1, len(used))
    second, indptr = (values, indices, starts), empty(a.indptr.shape, np.int32)
    if not native.cpu.csr_count_product(first, second, columns, indptr):
        raise ValueError(
            f"a matrix may store fewer than 2^31 entries, but {name} would have at least so many"
        )
    product = _new_lists(first, indptr, indptr[-1])
    cuts = np.searchsorted(indptr, np.arange(0, indptr[-1], max(_PART, columns))).tolist()
    parts = list(map(slice, cuts, [*cuts[1:], len(indptr) - 1]))
    in_parallel(
        lambda rows: native.cpu.csr_multiply(first, second, columns, product, rows.start, rows.stop), parts
    )
    if used is not None:
        product[1][:] = used[product[1]]
    return _matrix(product, dtype, b.shape[1], False)


def _lists(matrix: Matrix) -> Lists:
    """Widens the values to one of the four types that the functions are compiled for."""
    if jnp.issubdtype(matrix.dtype, jnp.floating):
        wide: Any = np.float64 if matrix.dtype.itemsize == 8 else np.float32
    else:
        wide = np.complex128 if matrix.dtype.kind == "c" else np.uint64
    contiguous = np.ascontiguousarray
    return contiguous(matrix.values, wide), contiguous(matrix.indices), contiguous(matrix.indptr)


def _new_lists(like: Lists, indptr: np.ndarray, nse: int) -> Lists:
    check_count(nse := int(nse))
    return empty([nse], like[0].dtype), empty([nse], np.int32), indptr


def _matrix(lists: Lists, dtype: Any, columns: int, transposed: bool) -> Matrix:
    values, indices, indptr = lists
    pattern = CsrPattern(indices=indices[: indptr[-1]], indptr=indptr, columns=columns, transposed=transposed)
    return unchecked(values[: indptr[-1]].astype(dtype, copy=False), pattern)
