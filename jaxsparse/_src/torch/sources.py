"""A checkpoint's tensors before they are read, and what its decoders make of them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.ops.host_entries import expanded
from jaxsparse._src.torch.lists import check_growth

Weight = np.ndarray | SparseMatrix  # whose leaves are NumPy's


class Scales(NamedTuple):
    """The weight is `(stored - zero) * scale`. Both have an entry for each group of that size along each axis."""

    scale: np.ndarray
    zero: np.ndarray | None
    group: tuple[int, ...]
    column_groups: np.ndarray | None = None  # each column's group if they are not in order, or each entry's
    code_dtype: Any = None  # int4, if the file packs the int8 that is stored into 4 bits
    stacked: bool = False  # a leading axis counts matrices, such as experts


class Decoded(NamedTuple):
    stored: Weight
    scales: Scales | None = None
    assumed: str = ""  # what the file does not say, for a warning


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """Tied names have one source."""

    shape: tuple[int, ...]
    dtype: str
    nbytes: int  # in the file
    read: Callable[[], Decoded]  # into memory that the caller owns
    rows: Callable[[slice], np.ndarray] | None = None  # reads some, of a plain tensor that allows it

    def replace(self, **changes: Any) -> "Source":
        return dataclasses.replace(self, **changes, rows=None)

    def array(self) -> np.ndarray:
        """Reads a part of a weight, such as a mask, as a dense array."""
        stored, scales, _ = self.read()
        if scales is not None or (isinstance(stored, SparseMatrix) and stored.ndim > 2):
            raise ValueError("one of its parts is quantised or a sparse batch, where a plain tensor belongs")
        return dense(stored)


Sources = dict[str, Source]
Config = Callable[[], dict[str, Any]]  # reads the config.json beside the weights, which few of them need


def dense(weight: Weight) -> np.ndarray:
    if isinstance(weight, np.ndarray):
        return weight
    check_growth(weight.shape, weight.shape[0] * weight.shape[1] * weight.dtype.itemsize, weight.nbytes)
    return expanded(weight)
