"""The order of a kernel's axes in torch and in Flax.

layer                    torch                  Flax
linear                   [out, in]              [in, out]; attention cuts one of them into heads
convolution              [out, in, *window]     [*window, in, out]
transposed convolution   [in, out, *window]     [*window, out, in] with transpose_kernel=True, or else
                                                [*window reversed, in, out]
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.csr.matrix import CSC
from jaxsparse._src.ops.conform import with_kernel_shape
from jaxsparse._src.ops.convert import asarray
from jaxsparse._src.ops.quantized import Quantized
from jaxsparse._src.ops.trees import is_matrix

_CONVOLUTIONS = (nnx.Conv, nnx.ConvTranspose)


def kernel(weight: Any, from_torch: bool, shape: tuple[int, ...], like: Any, layer: Any) -> Any:
    """The weight as a kernel of that shape, if it can be one. A matrix stays one, and notes the kernel's shape."""
    if from_torch and weight.ndim > 2 and _is_convolution(weight, shape, like, layer):
        weight = weight.to_dense() if is_matrix(weight) else weight
        return _reversed_if_needed(jnp.moveaxis(weight, (1, 0), (-2, -1)), layer)
    if from_torch and weight.ndim >= 2:
        weight = weight.mT
    if is_matrix(like):
        headed = not is_matrix(weight) and weight.shape == (*shape[:-2], *(like.kernel_shape or shape[-2:]))
        return weight.reshape(shape) if headed else weight
    batch = weight.shape[:-2]
    heads = shape[len(batch) :]
    inputs = [len(layer.in_features)] if isinstance(layer, nnx.LinearGeneral) else range(1, len(heads))
    cuts = [(*batch, math.prod(heads[:i]), math.prod(heads[i:])) for i in inputs]
    if len(heads) <= 2 or weight.shape not in cuts or shape[: len(batch)] != batch:
        return with_kernel_shape(weight, None) if is_matrix(weight) else weight
    return with_kernel_shape(weight, heads) if is_matrix(weight) else weight.reshape(shape)


def torch_weight(kernel: Any, layer: Any) -> Any:
    """The reverse, for an NNX layer."""
    if isinstance(layer, _CONVOLUTIONS):
        return jnp.moveaxis(_reversed_if_needed(kernel, layer), (-2, -1), (1, 0))
    if isinstance(layer, nnx.LinearGeneral):
        batch = kernel.shape[: -len(layer.in_features + layer.out_features)]
        kernel = kernel.reshape(*batch, math.prod(layer.in_features), math.prod(layer.out_features))
    return kernel.mT


def _is_convolution(weight: Any, shape: tuple[int, ...], like: Any, layer: Any) -> bool:
    """Or else a stack of linear weights. Linen's variables do not say, so shapes must."""
    if layer is not None or is_matrix(like):
        return isinstance(layer, _CONVOLUTIONS)
    stacked = shape == (*weight.shape[:-2], weight.shape[-1], weight.shape[-2])
    if is_matrix(weight) and weight.ndim == 3:
        return not stacked and shape == weight.shape[::-1]
    return not stacked or shape == (*weight.shape[2:], weight.shape[1], weight.shape[0])


def _reversed_if_needed(kernel: jax.Array, layer: Any) -> jax.Array:
    if isinstance(layer, nnx.ConvTranspose) and not layer.transpose_kernel:
        return jnp.flip(kernel, range(kernel.ndim - 2)).mT
    return kernel


def third(weight: Any, i: int, name: str) -> Any:
    """Of the rows of a weight or a bias, in its format."""
    if weight.ndim not in (1, 2) or weight.shape[0] % 3:
        raise ValueError(f"{name!r} is {describe(weight)}, which cannot be cut into query, key and value")
    rows = slice(i * weight.shape[0] // 3, (i + 1) * weight.shape[0] // 3)
    if isinstance(weight, Quantized):
        scale = weight.scale if len(weight.scale) == 1 else weight.scale[rows]
        return weight.with_matrix(third(weight.matrix, i, name), scale)
    if not is_matrix(weight):
        return weight[rows]
    options = {
        "semi": {"format": "2:4", "axis": -1 if weight.pattern.transposed else -2},
        "block": {"format": "block", "block_shape": weight.pattern.arguments().get("block_shape")},
        "csr": {"format": "csc" if isinstance(weight, CSC) else "csr"},
    }[weight.pattern.format]
    return asarray(weight.to_dense()[rows], **options, mask=weight.mask()[rows])
