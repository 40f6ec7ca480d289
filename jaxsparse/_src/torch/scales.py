"""Turns a decoded weight into its final form: scaled, and compressed if it was dense."""

from typing import Any

import numpy as np

from jaxsparse._src.core import dtypes
from jaxsparse._src.core.format import wrap
from jaxsparse._src.core.host_arrays import empty
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.ops import choose
from jaxsparse._src.ops.host_entries import places
from jaxsparse._src.quant.quantized import Quantized
from jaxsparse._src.torch.sources import Decoded, Scales, Weight, dense


def finished(decoded: Decoded, compress: bool) -> tuple[Weight, str]:
    """Returns the final weight and, if it had to become float32, the reason why a `Quantized` could not hold it."""

    def smallest(weight: Weight, known_pruned: bool = False) -> Weight:
        found = choose.compress(weight, known_pruned) if compress and isinstance(weight, np.ndarray) else None
        return weight if found is None else found

    stored, scales, _ = decoded
    if scales is None:
        return smallest(stored), ""
    scales = scales._replace(scale=scales.scale.astype(np.float32))
    if scales.zero is not None and (scales.zero != 0).any():
        return smallest(_dense_product(dense(stored), scales)), "zero points"
    stored = smallest(stored, known_pruned=True)  # CSR in 8 bits is then smaller than float32
    if isinstance(stored, np.ndarray):
        return _dense_product(stored, scales._replace(zero=None)), "a dense weight"
    if stored.dtype not in dtypes.EIGHT_BIT:
        return _sparse_product(stored, scales), f"{stored.dtype} values"
    if 1 not in scales.scale.shape or _is_grouped(stored.shape, scales):
        return _sparse_product(stored, scales), "scales for groups"
    return Quantized(stored, scales.scale), ""


def _is_grouped(shape: tuple[int, ...], scales: Scales) -> bool:
    uneven = any(count not in (1, size) for count, size in zip(scales.scale.shape, shape, strict=True))
    return uneven or scales.column_groups is not None


def _groups(shape: tuple[int, ...], scales: Scales) -> list[np.ndarray]:
    """Returns the group of each index along each axis."""
    groups = [np.arange(size) // max(1, side) for size, side in zip(shape, scales.group, strict=True)]
    return groups if scales.column_groups is None else [*groups[:-1], scales.column_groups]


def _dense_product(stored: np.ndarray, scales: Scales) -> np.ndarray:
    def spread(numbers: np.ndarray) -> np.ndarray:
        for axis, groups in enumerate(_groups(stored.shape, scales)):
            numbers = numbers if numbers.shape[axis] == 1 else numbers.take(groups, axis)
        return numbers

    result = empty(stored.shape, np.float32)
    result[...] = stored
    with np.errstate(all="ignore"):
        if scales.zero is not None:
            result -= spread(scales.zero.astype(np.float32))
        result *= spread(scales.scale)
    return result


def _sparse_product(stored: SparseMatrix, scales: Scales) -> SparseMatrix:
    values: Any = empty(stored.values.shape, np.float32)
    groups = _groups(stored.shape, scales)
    for part, *at in places(stored):
        rows, columns = (of.take(index, mode="clip") for of, index in zip(groups, at, strict=True))
        with np.errstate(all="ignore"):
            values[part] = stored.values[part].astype(np.float32) * scales.scale[rows, columns]
    return wrap(values, stored.pattern)
