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
from jaxsparse._src.quant.scheme import GROUP_MULTIPLE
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
    scales, holdable = scales._replace(zero=None), _for_quantized(stored.shape, scales)
    if isinstance(stored, np.ndarray) and stored.ndim > 2:
        found = choose.compress_stack(stored) if compress and scales.stacked and holdable else None
        stored = stored if found is None else found
    stored = smallest(stored, known_pruned=True)  # CSR in 8 bits is then smaller than float32
    if isinstance(stored, np.ndarray):
        return _dense_product(stored, scales), "a dense weight" if holdable or stored.ndim < 3 else _unheld(
            scales
        )
    if stored.dtype not in dtypes.EIGHT_BIT:
        return _sparse_product(stored, scales), f"{stored.dtype} values"
    if holdable is None:
        return _sparse_product(stored, scales), _unheld(scales)
    return Quantized(stored, holdable[0], group_size=holdable[1], code_dtype=scales.code_dtype), ""


def _for_quantized(shape: tuple[int, ...], scales: Scales) -> tuple[np.ndarray, int | None] | None:
    """Returns the scales and the group size that a `Quantized` takes, if it can hold these. Blocks become groups."""
    scale = scales.scale
    if scales.column_groups is not None or len(shape) < 2:
        return None
    if any(count not in (1, size) for count, size in zip(scale.shape[:-2], shape, strict=False)):
        return None

    def for_each(axis: int) -> np.ndarray:
        return scale.take(_groups(shape, scales)[axis], axis, mode="clip")

    for axis, other in (-1, -2), (-2, -1):
        if scale.shape[axis] == 1:
            return scale if scale.shape[other] == 1 else for_each(other), None
    for axis, other in (-1, -2), (-2, -1):
        if scales.group[axis] % GROUP_MULTIPLE == 0:
            return for_each(other), scales.group[axis]
    return None


def _unheld(scales: Scales) -> str:
    if scales.column_groups is not None:
        return "groups in the order of the activations"
    return f"groups that are no multiple of {GROUP_MULTIPLE}"


def _groups(shape: tuple[int, ...], scales: Scales) -> list[np.ndarray]:
    """Returns the group of each index along each axis."""
    groups = [np.arange(size) // max(1, side) for size, side in zip(shape, scales.group, strict=True)]
    return groups if scales.column_groups is None else [*groups[:-1], scales.column_groups]


def _dense_product(stored: np.ndarray, scales: Scales) -> np.ndarray:
    def spread(numbers: np.ndarray) -> np.ndarray:
        for axis, groups in enumerate(_groups(stored.shape, scales)):
            if numbers.shape[axis] > 1:
                numbers = (
                    numbers.take(groups, axis)
                    if groups.ndim == 1
                    else np.take_along_axis(numbers, groups, axis)
                )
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
