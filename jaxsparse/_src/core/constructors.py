"""What the constructors of all formats share: reading a dense argument, and finishing the matrix."""

from typing import Any, cast

import jax
import numpy as np

from jaxsparse._src.core.arguments import as_values
from jaxsparse._src.core.format import wrap
from jaxsparse._src.core.matrix import DENSE, Matrix, SparseMatrix
from jaxsparse._src.core.validity import trust


def as_matrices(w: Any, caller: str) -> jax.Array:
    """Converts a dense `[..., rows, columns]` argument to a JAX array, or raises an error that names `caller`."""
    if isinstance(w, SparseMatrix) or hasattr(w, "todense"):
        expand = "to_dense" if isinstance(w, SparseMatrix) else "todense"
        raise TypeError(
            f"{caller} needs a dense array, not a {type(w).__name__}. Use {expand}() first, or jaxsparse.asarray "
            "to convert it as it is."
        )
    shape = np.shape(w)
    if not shape and not isinstance(w, DENSE):
        raise TypeError(f"{caller} needs an array, not a {type(w).__name__}")
    if len(shape) < 2:
        raise ValueError(f"{caller} needs a matrix or a batch of them, not an array of shape {shape}")
    if any(isinstance(size, int) and size >= 2**31 for size in shape):
        raise ValueError(f"{caller}: dimensions must stay below 2^31, but the shape is {shape}")
    return as_values(w, caller)


def pattern_leaf(name: str) -> property:
    return property(lambda self: getattr(self.pattern, name))


def constructed(matrix: Matrix, fixed_capacity: bool) -> Matrix:
    """Finishes a matrix that a constructor has built, and records that its pattern is valid.

    Unless the caller chose its capacity, a matrix with no entries gets one place of padding, because Orbax cannot
    save an empty array.
    """
    first, *rest = matrix.pattern.values_shape
    if not fixed_capacity and first == 0 and 0 not in matrix.pattern.shape:
        matrix = cast(Matrix, wrap(*matrix.pattern.padded(matrix.values, (1, *rest))))
    trust(matrix.pattern)
    return matrix
