"""Chooses the format in which to store a dense weight that has zeros, and packs it on the host.

Loading asks for the smallest format. `reformat_model` asks for the smallest that is also faster than dense. Neither
choice depends on the device, so a model converts alike everywhere. docs/pruning.md gives the basis of the rules.
"""

from collections.abc import Callable
from typing import cast

import jax
import numpy as np

from jaxsparse._src.core import dtypes
from jaxsparse._src.core.format import FORMATS
from jaxsparse._src.core.host_arrays import empty
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.survey import Candidate, Survey

# A matrix that is known to be pruned is stored sparse at this density or less, even if that takes more bytes.
_PRUNED_DENSITY = 0.75


def choose(survey: Survey, for_speed: bool, must_save_bytes: bool = True) -> tuple[Candidate | None, str]:
    """Returns the smallest candidate, or else None and the reason why the matrices should stay dense."""
    candidates: list[Candidate] = []
    # A tie goes to the format that is asked first, and the reason comes from the one that is asked last.
    for format in list(FORMATS.values())[:: -1 if for_speed else 1]:
        limit = min([survey.dense_bytes, *(candidate.nbytes for candidate in candidates)])
        if candidate := format.candidate(survey, limit, for_speed):
            candidates.append(candidate)

    def objection(candidate: Candidate) -> str:
        if for_speed and candidate.objection:
            return candidate.objection
        too_large = must_save_bytes and candidate.nbytes >= survey.dense_bytes
        return f"too small for {candidate.label} to save bytes" if too_large else ""

    if acceptable := [candidate for candidate in candidates if not objection(candidate)]:
        return min(acceptable, key=lambda candidate: candidate.nbytes), ""
    return None, objection(candidates[-1])


def is_candidate(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return len(shape) == 2 and 0 not in shape and dtype in dtypes.NATIVE


def compress(dense: np.ndarray, known_pruned: bool = False) -> SparseMatrix | None:
    """Stores `dense[out, in]` exactly in the smallest format, or returns None if it is best left dense.

    A matrix of zeros is taken for untrained, unless it is `known_pruned`.
    """
    if not is_candidate(dense.shape, dense.dtype):
        return None
    if (matrix := compress_streamed(dense.shape, dense.dtype, dense.__getitem__)) is not None:
        return matrix
    survey = Survey.of([dense], axis=-1)
    (count,) = survey.counts
    if count >= 2**31 or not (count or known_pruned):
        return None
    plainly_pruned = known_pruned and count <= _PRUNED_DENSITY * dense.size
    best, _ = choose(survey, for_speed=False, must_save_bytes=not plainly_pruned)
    return None if best is None else best.pack(dense, survey.masks[0])


def compress_streamed(
    shape: tuple[int, ...], dtype: np.dtype, read: Callable[[slice], np.ndarray]
) -> SparseMatrix | None:
    """Gives the usual answer of `compress` from a few rows at a time, so that the dense matrix never exists."""
    for format in FORMATS.values() if is_candidate(shape, dtype) else ():
        if (matrix := format.pack_streamed(shape, dtype, read)) is not None:
            return matrix
    return None


def pack_stack(
    read: Callable[[int], np.ndarray], batch: tuple[int, ...], survey: Survey, chosen: Candidate
) -> SparseMatrix:
    """Packs the surveyed matrices into one stack with NumPy leaves. `read(i)` gives each in turn."""
    if not batch:
        return chosen.pack(read(0), survey.masks[0])
    stack = None
    for i, mask in enumerate(survey.masks):
        matrix = chosen.pack(read(i), mask)
        if stack is None:
            stack = jax.tree.map(lambda leaf: empty((*batch, *leaf.shape), leaf.dtype), matrix)
        for leaf, part in zip(jax.tree.leaves(stack), jax.tree.leaves(matrix), strict=True):
            leaf[np.unravel_index(i, batch)] = part
        del matrix, part
    return cast(SparseMatrix, stack)
