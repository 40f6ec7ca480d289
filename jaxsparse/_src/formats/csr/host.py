"""Packs CSR matrices in NumPy, so that loading and converting a model waits for no compiler."""

import math

import numpy as np

from jaxsparse._src.core.compressed import Lists, check_count, with_some_capacity
from jaxsparse._src.core.host_arrays import Rows, bits, empty, in_parallel, pieces
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.survey import (
    MOST_WITHOUT_TENSOR_CORES,
    Candidate,
    Survey,
    nonzero_bits,
    objection_to,
    unpack_mask,
)
from jaxsparse._src.formats.csr.matrix import CSR
from jaxsparse._src.formats.csr.pattern import CsrPattern


def from_lists(lists: Lists, columns: int) -> CSR:
    """Builds a matrix from valid lists whose indices rise along each row."""
    values, indices, indptr = with_some_capacity(lists, columns)
    check_count(indices.shape[-1])
    return CSR(values, CsrPattern(indices=indices, indptr=indptr, columns=columns))


def candidate(survey: Survey, limit: int, for_speed: bool) -> Candidate:
    nse, label = max(survey.counts), "csr" if survey.axis == -1 else "csc"

    def pack(dense: np.ndarray | Rows, mask: np.ndarray) -> SparseMatrix:
        if survey.axis == -1:
            return _pack(dense, mask, nse)
        by_output = dense[:].T
        return _pack(by_output, nonzero_bits(by_output), nse).mT

    objection = objection_to(label, nse / math.prod(survey.shape), MOST_WITHOUT_TENSOR_CORES, nse)
    return Candidate(label, survey.list_bytes(nse), pack, objection)


def _pack(dense: np.ndarray | Rows, mask: np.ndarray, nse: int) -> CSR:
    k, counts = dense.shape[1], np.bitwise_count(mask).sum(1, dtype=np.int64)
    indptr = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
    values, indices = empty([nse], dense.dtype), empty([nse], np.int32)
    values[indptr[-1] :], indices[indptr[-1] :] = 0, 0

    def fill(rows: slice) -> None:
        found, entries = np.flatnonzero(unpack_mask(mask[rows], k)), slice(*indptr[[rows.start, rows.stop]])
        bits(values)[entries] = bits(dense[rows]).take(found)
        indices[entries] = found - found // k * k

    in_parallel(fill, pieces(*dense.shape))
    return from_lists((values, indices, indptr), k)
