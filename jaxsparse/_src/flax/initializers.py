"""How a sparse layer starts."""

import math
from typing import Any

import jax

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.quant.quantized import quantize
from jaxsparse._src.quant.scheme import as_code_dtype


def initial_values(kernel: jax.Array, pattern: Pattern) -> jax.Array:
    """Returns a fresh dense kernel's entries at a random pattern, scaled to keep the dense layer's output variance."""
    return pattern.gather(kernel.mT if pattern.transposed else kernel) * math.sqrt(1 / (pattern.density or 1))


def quantized(matrix: SparseMatrix, layer: Any) -> SparseMatrix:
    """Quantises the matrix if the layer's `quantize` asks for it."""
    name = type(layer).__name__
    if layer.quantize is None:
        if layer.quantize_activations:
            raise ValueError(f"{name}: quantize_activations needs quantize=, the dtype of the weights")
        return matrix
    return quantize(
        matrix, as_code_dtype(layer.quantize, f"{name}: quantize"), activations=layer.quantize_activations
    )
