"""A decoder for each layout and each class of torch tensor. They read fields, so stand-ins serve as well."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.host_arrays import as_bytes, empty
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.formats.block import host as block_host
from jaxsparse._src.formats.csr import host as csr_host
from jaxsparse._src.torch import semi_layouts
from jaxsparse._src.torch.lists import check_growth, from_coordinates, tidy
from jaxsparse._src.torch.sources import Decoded, Scales, dense

_CUSPARSELT = (
    "read in the layout that cuSPARSELt 0.8 writes on an H100. The file does not say what wrote it, and another "
    "GPU or release may order the pattern differently. Check the model's outputs, or save to_dense()"
)
_TORCH_2_1 = (
    "read in the CUTLASS layout. torch 2.1 does not record whether CUTLASS or cuSPARSELt, its default, packed a "
    "weight, and the wrong choice gives a wrong pattern. Check the model's outputs"
)


def decode(tensor: Any) -> Decoded:
    if (name := type(tensor).__name__) in CLASSES:
        return CLASSES[name](tensor)
    if _is_wrapper(tensor) or str(tensor.layout) not in _LAYOUTS:
        kind = name if _is_wrapper(tensor) else f"{tensor.layout} tensor"
        raise ValueError(f"it is a {kind}, which jaxsparse cannot decode. Make it dense in torch first.")
    if tensor.is_meta:
        raise ValueError("it is a meta tensor, without data")
    return _LAYOUTS[str(tensor.layout)](tensor.detach())


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_plain(tensor: Any) -> bool:
    return not (_is_wrapper(tensor) or tensor.is_quantized or tensor.is_meta) and "strided" in str(
        tensor.layout
    )


def identity(tensor: Any) -> Any:
    """Returns a key that is equal for tied tensors."""
    if not is_plain(tensor):
        return id(tensor)
    views = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), views


def stored_bytes(tensor: Any) -> int:
    """Estimates how many bytes a tensor stores."""
    from torch import is_tensor

    if _is_wrapper(tensor):
        return sum(stored_bytes(field) for field in vars(tensor).values() if is_tensor(field))
    if "sparse" in str(tensor.layout) and not tensor.is_meta:
        values = tensor.detach()._values() if tensor.is_sparse else tensor.detach().values()
        return values.numel() * values.element_size() + 8 * tensor._nnz()
    return tensor.numel() * tensor.element_size()


def _is_wrapper(tensor: Any) -> bool:
    import torch

    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _array(tensor: Any) -> np.ndarray:
    """Returns a contiguous copy on the host."""
    import torch

    if not torch.is_tensor(tensor) or not is_plain(tensor):
        raise ValueError(f"it holds a {type(tensor).__name__} where a plain tensor belongs")
    try:
        dtype = jnp.dtype(dtype_name(tensor))
    except TypeError:
        raise ValueError(f"its dtype is {tensor.dtype}, which jaxsparse does not read") from None
    check_growth(tensor.shape, math.prod(tensor.shape) * dtype.itemsize, tensor.untyped_storage().nbytes())
    array = empty(tensor.shape, dtype)
    if array.size:
        torch.from_numpy(as_bytes(array)).view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return array


# torch's own layouts.


def _strided(tensor: Any) -> Decoded:
    if not tensor.is_quantized:
        return Decoded(_array(tensor))
    check_growth(tensor.shape, tensor.numel(), tensor.untyped_storage().nbytes())
    stored, group = _array(tensor.int_repr()), list(tensor.shape)
    if stored.shape != tensor.shape or "x" in dtype_name(tensor):
        raise ValueError(f"its dtype is {tensor.dtype}, which jaxsparse does not read")
    if "per_tensor" in str(tensor.qscheme()):
        scale, zero = np.array(tensor.q_scale()), np.array(tensor.q_zero_point())
    else:
        scale, zero = _array(tensor.q_per_channel_scales()), _array(tensor.q_per_channel_zero_points())
        group[tensor.q_per_channel_axis()] = 1
    return Decoded(stored, _scales(stored.shape, scale, zero, group))


def _coo(tensor: Any) -> Decoded:
    shape, places, values = tuple(tensor.shape), list(_array(tensor._indices())), _array(tensor._values())
    trailing = shape[len(places) :]
    if values.shape[1:] != trailing or any(len(at) != len(values) for at in places):
        raise ValueError(f"its values {describe(values)} do not fit its indices and its shape {shape}")
    if trailing:  # each value is a dense array
        check_growth(shape, math.prod(trailing), values.nbytes)
        places = [at.repeat(math.prod(trailing)) for at in places]
        places += [np.tile(at.ravel(), len(values)) for at in np.indices(trailing)]
    if len(shape) >= 2:
        return Decoded(csr_host.from_lists(from_coordinates(values.ravel(), places, shape), shape[-1]))
    lifted, first = (1, 1, *shape)[-2:], [np.zeros(values.size, np.int64)] * (2 - len(shape))
    vector = csr_host.from_lists(from_coordinates(values.ravel(), [*first, *places], lifted), lifted[1])
    return Decoded(dense(vector).reshape(shape))


def _blocks(values: Any, indices: Any, indptr: Any, shape: tuple[int, ...], by_column: bool) -> SparseMatrix:
    """Builds a block matrix from torch's three tensors. One by column is built as the transpose of one by row."""
    step, lists = (
        -1 if by_column else 1,
        (_array(values.mT if by_column else values), _array(indices), _array(indptr)),
    )
    *batch, height, width = shape
    sides, (height, width) = lists[0].shape[len(shape) - 1 :], (height, width)[::step]
    if len(sides) != 2 or 0 in sides or height % sides[0] or width % sides[1]:
        raise ValueError(f"its blocks, {describe(lists[0])}, do not tile its shape {shape}")
    grid = (*batch, height // sides[0], width // sides[1])
    check_growth(shape, 4 * math.prod(batch) * grid[-1], sum(array.nbytes for array in lists))
    matrix = block_host.from_lists(tidy(lists, grid, ("block row", "block column")[::step]), (height, width))
    return matrix.mT if by_column else matrix


def _compressed(tensor: Any) -> Decoded:
    shape, by_column = tuple(tensor.shape), str(tensor.layout).endswith("c")
    if tensor.dense_dim():
        raise ValueError(f"it is a hybrid {tensor.layout} tensor, which is no matrix. Save its to_dense().")
    indptr = tensor.ccol_indices() if by_column else tensor.crow_indices()
    indices = tensor.row_indices() if by_column else tensor.col_indices()
    if "sparse_b" in str(tensor.layout):
        return Decoded(_blocks(tensor.values(), indices, indptr, shape, by_column))
    check_growth(shape, 0, 0)
    step, lists = -1 if by_column else 1, (_array(tensor.values()), _array(indices), _array(indptr))
    stored = (*shape[:-2], *shape[-2:][::step])
    matrix = csr_host.from_lists(tidy(lists, stored, ("row", "column")[::step]), stored[-1])
    return Decoded(matrix.mT if by_column else matrix)


_LAYOUTS: dict[str, Callable[[Any], Decoded]] = {
    "torch.strided": _strided,
    "torch.sparse_coo": _coo,
    **dict.fromkeys(
        ("torch.sparse_csr", "torch.sparse_csc", "torch.sparse_bsr", "torch.sparse_bsc"), _compressed
    ),
}


# torch's semi-structured tensors.


def _either_way(
    tensor: Any, transposed: bool, unpack: Callable[[tuple[int, ...]], SparseMatrix]
) -> SparseMatrix:
    return unpack(tuple(tensor.shape)[::-1]).mT if transposed else unpack(tuple(tensor.shape))


def _cutlass(tensor: Any) -> Decoded:
    transposed = tensor.packed is None
    packed, meta = (tensor.packed_t, tensor.meta_t) if transposed else (tensor.packed, tensor.meta)
    codes = _array(meta.permute(2, 0, 1) if meta.ndim == 3 else meta)
    return Decoded(
        _either_way(tensor, transposed, lambda shape: semi_layouts.cutlass(_array(packed), codes, shape))
    )


def _cusparselt(tensor: Any) -> Decoded:
    if tensor.meta is not None or tensor.meta_t is not None:
        raise ValueError(
            "prune_dense_static_sort packed it for cuSPARSELt, in an unknown order. Save its to_dense()."
        )
    transposed = tensor.packed is None
    packed = _array(tensor.packed_t if transposed else tensor.packed)
    matrix = _either_way(tensor, transposed, lambda shape: semi_layouts.cusparselt(packed, shape))
    return Decoded(matrix, assumed=_CUSPARSELT)


def _early_semi_structured(tensor: Any) -> Decoded:
    """Decodes the class that served both layouts in torch 2.1 and 2.2. In 2.1, `t()` left the shape alone."""
    if getattr(tensor, "sparse_tensor_cutlass", None) is not None:
        parts = _array(tensor.sparse_tensor_cutlass), _array(tensor.meta_tensor_cutlass)
        shape = len(parts[0]), 2 * parts[0].shape[1]
        if sorted(shape) != sorted(tensor.shape):
            raise ValueError(f"its shape {tuple(tensor.shape)} does not fit its data, {describe(parts[0])}")
        matrix, assumed = semi_layouts.cutlass(*parts, shape), ""
    elif getattr(tensor, "compressed_tensor_cusparselt", None) is not None:
        shape = tuple(tensor.shape)[:: -1 if tensor.transposed else 1]
        matrix, assumed = (
            semi_layouts.cusparselt(_array(tensor.compressed_tensor_cusparselt), shape),
            _CUSPARSELT,
        )
    else:
        shape = tuple(tensor.shape)
        matrix = semi_layouts.cutlass(
            *semi_layouts.split_buffer(_array(tensor.compressed_tensor), shape), shape
        )
        assumed = _TORCH_2_1
    return Decoded(matrix.mT if tensor.transposed else matrix, assumed=assumed)


# torchao and xformers.


def _scales(shape: tuple[int, ...], scale: np.ndarray, zero: np.ndarray | None, group: Any) -> Scales:
    counts = [size // max(1, side) for size, side in zip(shape, group, strict=True)]
    if scale.size != math.prod(counts) or math.prod(counts) * math.prod(group) != math.prod(shape):
        raise ValueError(
            f"its scales, {describe(scale)}, do not fit its shape {shape} in groups of {tuple(group)}"
        )
    return Scales(scale.reshape(counts), None if zero is None else zero.reshape(counts), tuple(group))


def _scaled(tensor: Any, inner: Decoded, fields: Any) -> Decoded:
    shape, zero = tuple(tensor.shape), getattr(fields, "zero_point", None)
    if inner.stored.shape != shape:
        raise ValueError(f"its shape {shape} does not fit its data, {describe(inner.stored)}")
    if zero is not None and zero.is_floating_point() and zero.any():
        raise ValueError(
            "its zero points are floats, which jaxsparse does not read. Dequantise it in torch first."
        )
    zero = None if zero is None else _array(zero)
    return inner._replace(scales=_scales(shape, _array(fields.scale), zero, tensor.block_size))


def _affine(tensor: Any) -> Decoded:
    inner = tensor.tensor_impl
    if type(inner).__name__ == "SemiSparseAQTTensorImpl":  # whose own shape is that of its buffer
        matrix = semi_layouts.cusparselt(_array(inner.int_data), tuple(tensor.shape))
        return _scaled(tensor, Decoded(matrix, assumed=_CUSPARSELT), inner)
    if type(inner).__name__ == "PlainAQTTensorImpl":
        return _scaled(tensor, Decoded(_array(inner.int_data)), inner)
    return _scaled(
        tensor, _bsr_fields(inner) if "BlockSparse" in type(inner).__name__ else decode(inner), inner
    )


def _int8(tensor: Any) -> Decoded:
    if getattr(tensor, "act_pre_scale", None) is not None:
        raise ValueError("its layer rescales its input by act_pre_scale, so the weight alone would be wrong")
    return _scaled(tensor, Decoded(_array(tensor.qdata)), tensor)


def _bsr_fields(tensor: Any) -> Decoded:
    fields = tensor.bsr_values, tensor.bsr_col_indices, tensor.bsr_crow_indices
    return Decoded(_blocks(*fields, tuple(tensor.shape), by_column=False))


def _xformers(tensor: Any) -> Decoded:
    """Decodes an xformers CSR tensor, whose batch shares one pattern."""
    values, indices, indptr = (
        getattr(tensor, f"_SparseCSRTensor__{name}") for name in ("values", "column_indices", "row_offsets")
    )
    if tensor.ndim != 3 or values.shape[:-1] != tensor.shape[:1]:
        raise ValueError(f"its values, {describe(values)}, do not fit its shape {tuple(tensor.shape)}")
    check_growth(tensor.shape, 0, 0)
    entries, *pattern = tidy(
        (_array(values).T, _array(indices), _array(indptr)), tensor.shape[1:], ("row", "column")
    )
    return Decoded(
        csr_host.from_lists((np.ascontiguousarray(entries.T), pattern[0], pattern[1]), tensor.shape[2])
    )


CLASSES: dict[str, Callable[[Any], Decoded]] = {
    "SparseSemiStructuredTensorCUTLASS": _cutlass,
    "SparseSemiStructuredTensorCUSPARSELT": _cusparselt,
    "SparseSemiStructuredTensor": _early_semi_structured,
    "BlockSparseTensor": _bsr_fields,
    "LinearActivationQuantizedTensor": lambda tensor: decode(tensor.original_weight_tensor),
    "AffineQuantizedTensor": _affine,
    "Int8Tensor": _int8,
    "SparseCSRTensor": _xformers,
}

# These open too: the first are parts of the classes above, and the rest are refused by the name of their key.
UNDECODED = (
    r"(Plain|BlockSparse|SemiSparse|MarlinSparse|Float8)AQTTensorImpl|Int4MarlinSparseTensor"
    r"|CutlassSemiSparseTensorImpl|Sparse2x4CUTLASSFloat8Tensor|Float8Sparse2x4_\w+|Float8Tensor"
)
