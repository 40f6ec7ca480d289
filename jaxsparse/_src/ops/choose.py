"""Chooses the format in which to store a dense weight that has zeros, and packs it on the host.

Loading asks for a small format. `reformat_model` asks for a small one that is also faster than dense. Neither
choice depends on the device, so a model converts alike everywhere. docs/pruning.md gives the basis of the rules.
"""

import math
from collections.abc import Callable
from typing import cast

import jax
import numpy as np

from jaxsparse._src.core import dtypes
from jaxsparse._src.core.format import FORMATS
from jaxsparse._src.core.host_arrays import Rows, empty, pieces
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.survey import Candidate, Survey

# A matrix that is known to be pruned is stored sparse at this density or less, even if that takes more bytes.
_PRUNED_DENSITY = 0.75
# A format that is fast at any count of tokens is preferred to a smaller one, up to so many times that one's size.
_WORTH_OF_SPEED = 2
# A file's matrix is read whole, in one pass, if its first rows have a larger share of nonzeros.
_UNPRUNED_DENSITY = 0.9


def choose(survey: Survey, for_speed: bool) -> tuple[Candidate | None, str]:
    """Returns the best candidate, or else None and the reason why the matrices should stay dense."""
    candidates: list[Candidate] = []
    # A tie goes to the format that is asked first, and the reason comes from the one that is asked last.
    for format in list(FORMATS.values())[:: -1 if for_speed else 1]:
        sizes = map(_cost, candidates)
        if candidate := format.candidate(survey, min([survey.dense_bytes, *sizes]), for_speed):
            candidates.append(candidate)

    def objection(candidate: Candidate) -> str:
        if for_speed and candidate.objection:
            return candidate.objection
        too_large = not survey.must_be_sparse and candidate.nbytes >= survey.dense_bytes
        return f"too small for {candidate.label} to save bytes" if too_large else ""

    if acceptable := [candidate for candidate in candidates if not objection(candidate)]:
        return min(acceptable, key=_cost), ""
    return None, objection(candidates[-1])


def _cost(candidate: Candidate) -> int:
    return candidate.nbytes * (1 if candidate.fast_at_many_tokens else _WORTH_OF_SPEED)


def is_candidate(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return len(shape) == 2 and 0 not in shape and dtype in dtypes.NATIVE


def compress(
    dense: np.ndarray | Rows, known_pruned: bool = False, mask: np.ndarray | None = None
) -> SparseMatrix | None:
    """Stores `dense[out, in]` exactly in the best format, or returns None if it is best left dense.

    A matrix of zeros is taken for untrained, unless it is `known_pruned`. A `mask`, laid out as by `nonzero_bits`,
    says which entries to store.
    """
    if not is_candidate(dense.shape, dense.dtype):
        return None
    for format in FORMATS.values() if mask is None else ():
        if (matrix := format.pack_streamed(dense)) is not None:
            return matrix
    survey = (
        Survey.of([dense], -1)
        if mask is None
        else Survey.of_masks([mask], dense.shape, dense.dtype.itemsize, -1)
    )
    (count,) = survey.counts
    if count >= 2**31 or not (count or known_pruned):
        return None
    plainly_pruned = known_pruned and count <= _PRUNED_DENSITY * math.prod(dense.shape)
    best, _ = choose(survey._replace(must_be_sparse=plainly_pruned), for_speed=False)
    return None if best is None else best.pack(dense, survey.masks[0])


def compress_stack(dense: np.ndarray) -> SparseMatrix | None:
    """Stores matrices `[..., out, in]` exactly in one format, or returns None if they are best left dense."""
    if not dense.size or not is_candidate(dense.shape[-2:], dense.dtype):
        return None
    matrices = dense.reshape(-1, *dense.shape[-2:])
    survey = Survey.of(matrices, -1)
    plainly_pruned = sum(survey.counts) <= _PRUNED_DENSITY * dense.size
    best, _ = choose(survey._replace(must_be_sparse=plainly_pruned), for_speed=False)
    return None if best is None else pack_stack(matrices.__getitem__, dense.shape[:-2], survey, best)


def compress_streamed(dense: Rows) -> SparseMatrix | None:
    """Gives the answer of `compress` if the matrix looks pruned, so that it never exists as a dense one."""
    if not is_candidate(dense.shape, dense.dtype):
        return None
    first = dense[pieces(*dense.shape)[0]]
    return compress(dense) if Survey.of([first], -1).counts[0] <= _UNPRUNED_DENSITY * first.size else None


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
