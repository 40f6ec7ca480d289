"""Packs 2:4 matrices in NumPy, so that loading and converting a model waits for no compiler."""

import math
import threading
from typing import Any

import numpy as np

from jaxsparse._src.core import native
from jaxsparse._src.core.host_arrays import Rows, bits, empty, host_transpose, in_parallel, pieces
from jaxsparse._src.core.survey import Candidate, Survey, magnitude_bits
from jaxsparse._src.formats.semi import layout
from jaxsparse._src.formats.semi.matrix import SemiSparse
from jaxsparse._src.formats.semi.pattern import SemiPattern


def from_leaves(values: Any, meta: Any, k: int) -> SemiSparse:
    """Builds the matrix `[m, k]` that is 2:4 along its rows from its packed leaves."""
    return SemiSparse(values, SemiPattern(meta=meta, pad=-k % layout.WORD, transposed=True))


def from_rows(kept: np.ndarray, codes: np.ndarray) -> SemiSparse:
    """Builds a matrix from `kept[m, k / 2]` and each row's codes, two to a byte. The codes are not checked."""
    k = 2 * kept.shape[1]
    words = np.full((len(kept), 2 * layout.words(k)), 0x44, np.uint8)
    words[:, : codes.shape[1]] = codes
    return from_leaves(host_transpose(kept, 8 * layout.words(k)), host_transpose(words.view(np.uint16)), k)


def candidate(survey: Survey, limit: int, for_speed: bool) -> Candidate | None:
    nbytes = _packed_bytes(survey.inputs, survey.itemsize) * survey.outputs
    if not (for_speed or nbytes < limit) or not all(
        _is_two_of_four(mask, survey.axis) for mask in survey.masks
    ):
        return None

    def pack(dense: np.ndarray | Rows, mask: np.ndarray) -> SemiSparse:
        if survey.axis == -1:
            return _pack(dense)[0]
        return _pack(Rows.of_transpose(dense[:]))[0].mT

    return Candidate("2:4", nbytes, pack, fast_at_many_tokens=True)


def pack_streamed(dense: np.ndarray | Rows) -> SemiSparse | None:
    """Packs a 2:4 matrix that has so many nonzeros that no other format could be much smaller."""
    k, itemsize = dense.shape[1], dense.dtype.itemsize
    if _packed_bytes(k, itemsize) >= k * itemsize:
        return None
    matrix, count = _pack(dense)
    return matrix if 4 * count > math.prod(dense.shape) else None


def host_places(pattern: SemiPattern, part: slice) -> tuple[np.ndarray, np.ndarray]:
    at = np.arange(part.start, part.stop)
    positions = np.asarray(pattern.meta)[at // 8] >> (2 * (at % 8)).astype(np.uint16)[:, None] & 3
    return (at // 2 * 4)[:, None] + positions, np.arange(pattern.stored_shape[1])


def _packed_bytes(k: int, itemsize: int) -> int:
    """Returns the size of the values and meta of one output with `k` inputs."""
    return layout.words(k) * (8 * itemsize + 2)


def _is_two_of_four(mask: np.ndarray, axis: int) -> bool:
    if axis == -1:
        return all((np.bitwise_count(mask & nibble) <= 2).all() for nibble in (0x0F, 0xF0))
    a, b, c, d = np.pad(mask, [(0, -len(mask) % 4), (0, 0)]).reshape(-1, 4, mask.shape[1]).swapaxes(0, 1)
    return not (a & b & (c | d) | c & d & (a | b)).any()


def _pack(dense: np.ndarray | Rows) -> tuple[SemiSparse, int]:
    """Returns the packed `[out, in]` matrix and its number of nonzeros, which is 0 if it turns out not to be 2:4."""
    (m, k), words, dtype = dense.shape, layout.words(dense.shape[1]), dense.dtype
    values, meta, failed = empty((8 * words, m), dtype), empty((words, m), np.uint16), threading.Event()

    def pack(rows: slice) -> int:
        if failed.is_set():
            return 0
        count = native.cpu.transpose_and_pack(
            bits(dense[rows]), magnitude_bits(dtype), bits(values)[:, rows], meta[:, rows]
        )
        if count < 0:
            failed.set()
        return count

    total = sum(in_parallel(pack, pieces(m, k, 64)))
    return from_leaves(values, meta, k), 0 if failed.is_set() else total
