"""Large NumPy arrays, worked on in pieces that fit a cache.

Files are converted on the host, because XLA would compile anew for each shape and each count of entries.
"""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from jaxsparse._src.core import native

Result = TypeVar("Result")

_PIECE = 1 << 18  # elements
_ALIGNMENT = 64


@dataclasses.dataclass(frozen=True)
class Rows:
    """A dense matrix that is read a few rows at a time, so that it never exists as a whole."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[slice], np.ndarray]
    read_stored: Callable[[slice], np.ndarray] | None = None  # gives just the stored entries of those rows

    @classmethod
    def of_transpose(cls, matrix: np.ndarray) -> "Rows":
        return cls(matrix.T.shape, matrix.dtype, lambda columns: host_transpose(matrix[:, columns]))

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.read(slice(*rows.indices(self.shape[0])[:2]))


def empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Allocates an array that is aligned, so that JAX's CPU device takes it without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


def bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def pieces(rows: int, width: int, multiple: int = 1) -> list[slice]:
    step = multiple * max(1, _PIECE // max(1, width * multiple))
    return [slice(start, min(rows, start + step)) for start in range(0, rows, step)]


def in_parallel(fn: Callable[[slice], Result], parts: Sequence[slice]) -> list[Result]:
    """Maps `fn` over the parts, giving each thread some consecutive ones."""
    threads = min(8, os.cpu_count() or 1, len(parts) // 8)  # so scratch is an eighth of the whole at most
    if threads < 2:
        return list(map(fn, parts))
    runs = [parts[i * len(parts) // threads : (i + 1) * len(parts) // threads] for i in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        return [result for run in pool.map(lambda run: list(map(fn, run)), runs) for result in run]


def host_transpose(matrix: np.ndarray, rows: int | None = None) -> np.ndarray:
    """Returns the transpose, filled up with zeros to that many rows. NumPy's own is several times slower."""
    m, k = matrix.shape
    result = empty((k if rows is None else rows, m), matrix.dtype)
    source, target = bits(matrix), bits(result)
    target[k:] = 0
    in_parallel(lambda part: native.cpu.transpose(source[part], target[:k, part]), pieces(m, k, 64))
    return result
