"""How a matrix is quantised. Other code asks `scheme_of`, and never tests for a class."""

import dataclasses
import numbers
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxsparse._src.core import dtypes
from jaxsparse._src.core.matrix import SparseMatrix

GROUP_MULTIPLE = 32  # the inputs that one tensor-core instruction takes


class Groups(NamedTuple):
    """Runs of `size` entries along `axis` share a scale."""

    size: int
    axis: int
    # What the last group lacks. A shard keeps this, so one that starts within a group never fits its scales.
    short: int

    @classmethod
    def of(cls, size: int, axis: int, shape: tuple[int, ...]) -> "Groups":
        return cls(size, axis, -shape[axis] % size)

    def flipped(self) -> "Groups":
        return self._replace(axis=-3 - self.axis)

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(-(-shape[axis] // (self.size if axis == self.axis else 1)) for axis in (-2, -1))


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The static description of a quantised matrix, whose entries are `code * scale`."""

    code_dtype: jnp.dtype
    scale_axes: tuple[int, ...]  # those of -2 and -1 along which the scale changes
    groups: Groups | None
    activations: bool = False  # products also quantise each row of their dense operand

    @property
    def group_size(self) -> int | None:
        return self.groups.size if self.groups else None

    @property
    def layer_options(self) -> dict[str, Any]:
        """The keywords with which a sparse layer is quantised in this way."""
        return {
            "quantize": self.code_dtype,
            "group_size": self.group_size,
            "quantize_activations": self.activations,
        }

    def __str__(self) -> str:
        return self.code_dtype.name + f" in groups of {self.group_size}" * bool(self.groups)


def scheme_of(node: Any) -> Scheme | None:
    """Returns the scheme of a quantised matrix, and None for anything else."""
    return node._scheme if isinstance(node, SparseMatrix) else None


def scale_key(group_size: int | None) -> str:
    """Names the leaf of scales. Two sizes may give one count of groups, and a restore into the other must fail."""
    return f"scale_per_{group_size}" if group_size else "scale"


def as_code_dtype(dtype: Any, name: str) -> jnp.dtype:
    try:
        if jnp.dtype(dtype) in (*dtypes.EIGHT_BIT, dtypes.INT4):
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise ValueError(f"{name} must be int4, int8 or float8_e4m3fn, not {getattr(dtype, '__name__', dtype)!s}")


def as_group_size(size: Any, caller: str) -> int | None:
    if size is None:
        return None
    if not isinstance(size, numbers.Integral) or not 0 < int(size) < 2**31 or int(size) % GROUP_MULTIPLE:
        raise ValueError(
            f"{caller}: group_size must be a positive multiple of {GROUP_MULTIPLE}, or None for one scale for each "
            f"output, not {size!r}"
        )
    return int(size)


def as_options(dtype: Any, group_size: Any, caller: str) -> tuple[jnp.dtype | None, int | None]:
    """Checks the keywords `quantize` and `group_size`, of a caller for which quantising is optional."""
    if dtype is None and group_size is not None:
        raise ValueError(f"{caller}: group_size needs quantize=, the dtype of the weights")
    return None if dtype is None else as_code_dtype(dtype, f"{caller}: quantize"), as_group_size(
        group_size, caller
    )
