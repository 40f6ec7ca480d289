"""How a sparse layer starts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxsparse._src.core.format import FORMATS
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.quant.quantize import quantize
from jaxsparse._src.quant.scheme import as_options

UNSTRUCTURED = {"csc": "csr", "bitmap": "bitmap"}


def random_pattern(format: str, panels: Any = None, **sizes: Any) -> Callable[..., Pattern]:
    """Returns the function of a key, a shape and the layer's name that draws a layer's first pattern."""
    of_part = functools.partial(FORMATS[format].random_pattern, **sizes)
    return functools.partial(FORMATS["panels"].random_pattern, panels=panels, of_part=of_part)


def unstructured_format(format: Any, layer: Any) -> str:
    """Returns the name of the record that serves a layer's `format`."""
    if format not in tuple(UNSTRUCTURED):
        raise ValueError(f"{type(layer).__name__}: format must be 'csc' or 'bitmap', not {format!r}")
    return UNSTRUCTURED[format]


def initial_values(kernel: jax.Array, pattern: Pattern) -> jax.Array:
    """Returns a fresh dense kernel's entries at a random pattern, scaled to keep the dense layer's output variance."""
    return pattern.gather(kernel.mT if pattern.transposed else kernel) * math.sqrt(1 / (pattern.density or 1))


def quantized(matrix: SparseMatrix, layer: Any) -> SparseMatrix:
    """Quantises the matrix if the layer's `quantize` asks for it."""
    name = type(layer).__name__
    dtype, group_size = as_options(layer.quantize, layer.group_size, name)
    if dtype is None:
        if layer.quantize_activations:
            raise ValueError(f"{name}: quantize_activations needs quantize=, the dtype of the weights")
        return matrix
    return quantize(matrix, dtype, activations=layer.quantize_activations, group_size=group_size)
