"""The order of a kernel's axes in torch and in Flax.

layer                    torch                  Flax
linear                   [out, in]              [in, out]; attention divides one of them into heads
convolution              [out, in, *window]     [*window, in, out]
transposed convolution   [in, out, *window]     [*window, out, in] with transpose_kernel=True, or else
                                                [*window reversed, in, out]
"""

import math
import re
import weakref
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.format import format_of
from jaxsparse._src.ops.conform import with_kernel_shape
from jaxsparse._src.ops.convert import asarray
from jaxsparse._src.ops.trees import is_matrix

_CONVOLUTIONS = (nnx.Conv, nnx.ConvTranspose, nn.Conv, nn.ConvTranspose)

# The weights that `from_torch` took from convolutions, by their `id` and by whether the convolution is transposed.
_NOTED: weakref.WeakValueDictionary[tuple[int, bool], jax.Array] = weakref.WeakValueDictionary()


def note_convolution(weight: jax.Array, transposed: bool) -> None:
    _NOTED[id(weight), transposed] = weight


def linen_layer(weight: Any, name: str, path: str, shape: tuple[int, ...], like: Any) -> Any:
    """Returns a Linen layer that lays out its kernel as the one at `path` must, or None if this is no convolution.

    Linen's variables do not name their layers. With as many inputs as outputs, a convolution and both kinds of
    transposed convolution have one shape, and then this raises unless the weight is known to be of the first.
    """
    if weight.ndim <= 2 or not _is_convolution(weight, shape, like, None):
        return None
    first, second, *window = weight.shape
    noted = [transposed for transposed in (False, True) if _NOTED.get((id(weight), transposed)) is weight]
    if first != second:
        transposed = noted == [True] or "ConvTranspose" in path
        if shape != (*window, first, second) or noted == [False]:
            return nn.Conv(first, window)
        if not transposed:
            raise ValueError(
                f"{name!r} is {describe(weight)}, which fits {path!r} only if that belongs to a ConvTranspose. If so, "
                "pass layers=, a function from that path to its Linen layer."
            )
        return nn.ConvTranspose(second, window)
    # Linen's automatic name gives the class. A name that the user chose, even `conv1`, does not.
    if noted == [False] or (not noted and re.search(r"(^|/)Conv_\d+/kernel$", path)):
        return nn.Conv(first, window)
    raise ValueError(
        f"{name!r} is {describe(weight)}, and Linen's variables do not say whether {path!r} belongs to a Conv or to a "
        "ConvTranspose, or with which transpose_kernel. Pass layers=, a function from that path to its Linen layer. "
        "If the model has no ConvTranspose, that can be `lambda path: nn.Conv(1, 1)`."
    )


def kernel(weight: Any, from_torch: bool, shape: tuple[int, ...], like: Any, layer: Any) -> Any:
    """Lays out a weight as a kernel of that shape, if it can be one. A matrix stays one, and notes that shape."""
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
    """Lays out the kernel of an NNX layer as torch's weight."""
    if isinstance(layer, _CONVOLUTIONS):
        return jnp.moveaxis(_reversed_if_needed(kernel, layer), (-2, -1), (1, 0))
    if isinstance(layer, nnx.LinearGeneral):
        batch = kernel.shape[: -len(layer.in_features + layer.out_features)]
        kernel = kernel.reshape(*batch, math.prod(layer.in_features), math.prod(layer.out_features))
    return kernel.mT


def as_saved(kernel: Any, shape: tuple[int, ...], layer: Any) -> Any:
    """Lays out a dense kernel as torch's weight of that shape."""
    if isinstance(layer, _CONVOLUTIONS) and len(shape) > 2:
        return torch_weight(kernel, layer)
    return kernel.reshape(*shape[:-2], shape[-1], shape[-2]).mT if len(shape) > 1 else kernel


def _is_convolution(weight: Any, shape: tuple[int, ...], like: Any, layer: Any) -> bool:
    """Whether a weight is a convolution's, and not a stack of linear ones. In Linen, only shapes can tell."""
    if layer is not None or is_matrix(like):
        return isinstance(layer, _CONVOLUTIONS)
    stacked = shape == (*weight.shape[:-2], weight.shape[-1], weight.shape[-2])
    if is_matrix(weight) and weight.ndim == 3:
        return not stacked and shape == weight.shape[::-1]
    return not stacked or shape == (*weight.shape[2:], weight.shape[1], weight.shape[0])


def _reversed_if_needed(kernel: jax.Array, layer: Any) -> jax.Array:
    if isinstance(layer, nnx.ConvTranspose | nn.ConvTranspose) and not layer.transpose_kernel:
        return jnp.flip(kernel, range(kernel.ndim - 2)).mT
    return kernel


def third(weight: Any, i: int, name: str) -> Any:
    """Returns the i-th third of the rows of a weight or a bias, in its format."""
    if weight.ndim not in (1, 2) or weight.shape[0] % 3:
        raise ValueError(f"{name!r} is {describe(weight)}, which cannot be cut into query, key and value")
    rows = slice(i * weight.shape[0] // 3, (i + 1) * weight.shape[0] // 3)
    if not is_matrix(weight):
        return weight[rows]
    format = format_of(weight.pattern)
    variant, options = format.variant_of(weight.pattern), format.layout_options(weight.pattern)
    return weight._slice_storage(
        lambda stored: asarray(stored.to_dense()[rows], variant, **options, mask=stored.mask()[rows]), rows
    )
