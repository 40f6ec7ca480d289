"""How a matrix is quantised. Other code asks `scheme_of`, and never tests for a class."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxsparse._src.core import dtypes
from jaxsparse._src.core.matrix import SparseMatrix


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The static description of a quantised matrix, whose entries are `code * scale`."""

    code_dtype: jnp.dtype
    scale_axes: tuple[int, ...]  # those of -2 and -1 along which the scale changes
    group_size: int  # how many entries of the dense matrix share each scale
    activations: bool = False  # products also quantise each row of their dense operand

    @classmethod
    def of(
        cls, code_dtype: jnp.dtype, shape: Sequence[int], scale_shape: Sequence[int], activations: bool
    ) -> "Scheme":
        """Reads the groups from the shapes of a matrix and of its scales."""
        axes = tuple(axis for axis in (-2, -1) if scale_shape[axis] != 1)
        return cls(
            code_dtype, axes, math.prod(shape[axis] for axis in (-2, -1) if axis not in axes), activations
        )

    @property
    def layer_options(self) -> dict[str, Any]:
        """The keywords with which a sparse layer is quantised in this way."""
        return {"quantize": self.code_dtype, "quantize_activations": self.activations}


def scheme_of(node: Any) -> Scheme | None:
    """Returns the scheme of a quantised matrix, and None for anything else."""
    return node._scheme if isinstance(node, SparseMatrix) else None


def as_code_dtype(dtype: Any, name: str) -> jnp.dtype:
    try:
        if jnp.dtype(dtype) in dtypes.EIGHT_BIT:
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise ValueError(f"{name} must be int8 or float8_e4m3fn, not {getattr(dtype, '__name__', dtype)!s}")
