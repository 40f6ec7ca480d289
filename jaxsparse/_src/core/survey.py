"""The nonzeros of dense weights on the host, and the offer that a format makes to store them."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxsparse._src.core.host_arrays import Rows, bits, in_parallel, pieces

# Without tensor cores, a sparse product beats a dense one only if it stores at most this share of the entries.
MOST_WITHOUT_TENSOR_CORES = 0.25


class Survey(NamedTuple):
    """Where the nonzeros of one matrix, or of each matrix of a stack, lie."""

    shape: tuple[int, int]  # of one matrix
    itemsize: int
    axis: int  # of the inputs: -2 for Flax's `[in, out]`, and -1 for torch's `[out, in]`
    masks: list[np.ndarray]  # the `nonzero_bits` of each matrix
    counts: list[int]  # the number of nonzeros in each matrix
    must_be_sparse: bool = False  # even where dense would be smaller or faster

    @classmethod
    def of(cls, matrices: Iterable[np.ndarray | Rows], axis: int) -> "Survey":
        """Reads one or more matrices, one at a time."""
        masks = []
        for dense in matrices:
            masks.append(nonzero_bits(dense))
            shape, itemsize = dense.shape, dense.dtype.itemsize
            del dense
        return cls.of_masks(masks, shape, itemsize, axis)

    @classmethod
    def of_masks(cls, masks: list[np.ndarray], shape: tuple[int, ...], itemsize: int, axis: int) -> "Survey":
        counts = [int(np.bitwise_count(mask).sum(dtype=np.int64)) for mask in masks]
        return cls((shape[0], shape[1]), itemsize, axis, masks, counts)

    @property
    def inputs(self) -> int:
        return self.shape[self.axis]

    @property
    def outputs(self) -> int:
        return self.shape[-3 - self.axis]

    @property
    def dense_bytes(self) -> int:
        """The size of one matrix if it stays dense."""
        return math.prod(self.shape) * self.itemsize

    def list_bytes(self, count: int) -> int:
        """Returns the size of `count` entries with an index each, listed output by output."""
        return count * (self.itemsize + 4) + 4 * (self.outputs + 1)


class Candidate(NamedTuple):
    """A way in which a format can store the surveyed matrices exactly."""

    label: str  # such as "block 16x16"
    nbytes: int  # of each matrix
    pack: Callable[
        [np.ndarray | Rows, np.ndarray], Any
    ]  # from one matrix and its mask to ours, with NumPy leaves
    objection: str = ""  # why products would be no faster than dense, if they would not
    fast_at_many_tokens: bool = False


def objection_to(label: str, share: float, most: float, entries: int) -> str:
    """Says why storing this share of a matrix, in this many entries, does not pay. Returns "" if it does."""
    if round(share, 2) > most:
        return f"{label} would store {share:.0%}, and is faster only up to {most:.0%}"
    return f"{label} would store 2^31 entries or more" if entries >= 2**31 else ""


def magnitude_bits(dtype: np.dtype) -> int:
    """Returns the bits of which a nonzero has at least one. The sign is left out, since pruning can leave -0.0."""
    return 0xFF if dtype == np.int8 else (1 << 8 * dtype.itemsize - 1) - 1


def nonzero_bits(dense: np.ndarray | Rows) -> np.ndarray:
    """Returns a bit for each nonzero, packed along the rows, lowest first."""
    mask = np.empty((dense.shape[0], -(-dense.shape[1] // 8)), np.uint8)

    def fill(rows: slice) -> None:
        mask[rows] = np.packbits(
            bits(dense[rows]) & magnitude_bits(dense.dtype) != 0, axis=1, bitorder="little"
        )

    in_parallel(fill, pieces(dense.shape[0], dense.shape[1], 64))
    return mask


def unpack_mask(mask: np.ndarray, k: int) -> np.ndarray:
    return np.unpackbits(mask, axis=-1, count=k, bitorder="little").view(bool)
