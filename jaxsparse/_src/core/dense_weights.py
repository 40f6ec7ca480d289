"""How the axes of a model's dense weight make the stack of matrices `[..., in, out]` that stands for it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Axes = tuple[int, ...]


class Label:
    """Names a weight in messages. All labels are equal, so that layers which differ only by name share one trace."""

    def __init__(self, name: str = "") -> None:
        self.name = name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Label)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "Label()"


class Roles(NamedTuple):
    """The axes of a dense weight that become the stack's axes, the matrix's rows and its columns, major first."""

    batch: Axes
    inputs: Axes
    outputs: Axes

    @classmethod
    def counted(cls, batch: int, inputs: int, outputs: int, outputs_first: bool = False) -> "Roles":
        """Describes a weight whose stack's axes come first."""
        axes = tuple(range(batch + inputs + outputs))
        if outputs_first:
            return cls(axes[:batch], axes[batch + outputs :], axes[batch : batch + outputs])
        return cls(axes[:batch], axes[batch : batch + inputs], axes[batch + inputs :])

    @property
    def order(self) -> Axes:
        return *self.batch, *self.inputs, *self.outputs

    @property
    def is_transpose(self) -> bool:
        """Whether the weight is `[..., out, in]`, so that a transposed matrix has its shape."""
        return self == Roles.counted(len(self.batch), 1, 1, outputs_first=True)

    def matrix_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        sides = (math.prod(shape[axis] for axis in side) for side in (self.inputs, self.outputs))
        return *(shape[axis] for axis in self.batch), *sides

    def as_matrices(self, weight: Any) -> Any:
        return weight.transpose(self.order).reshape(self.matrix_shape(weight.shape))

    def as_weight(self, matrices: Any, shape: Sequence[int]) -> Any:
        return matrices.reshape([shape[axis] for axis in self.order]).transpose(inverse(self.order))

    def unstacked(self) -> "Roles":
        """Returns the roles in what is left of the weight once each axis of the stack is indexed."""
        left = sorted((*self.inputs, *self.outputs))
        return Roles((), tuple(map(left.index, self.inputs)), tuple(map(left.index, self.outputs)))

    def recorded(self, shape: Sequence[int]) -> tuple[Axes | None, Axes | None]:
        """Returns the `kernel_shape` and the `kernel_axes` of a matrix that is not transposed."""
        own = (*self.inputs, *self.outputs)
        in_order = self.order == tuple(range(len(shape)))
        return (
            None if in_order and len(own) == 2 else tuple(shape[axis] for axis in own),
            None if in_order else tuple(axis - len(shape) for axis in own),
        )


def inverse(order: Sequence[int]) -> Axes:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def places(batch_ndim: int, count: int, kernel_axes: Axes | None) -> Axes:
    """Returns where the axes of a stack, and then the `count` of its `kernel_shape`, lie in the dense weight.

    The stack's axes fill the places that `kernel_axes` leaves. If a slice has taken some, the first gaps close.
    """
    if kernel_axes is None:
        return tuple(range(batch_ndim + count))
    gaps = [place for place in range(-1, min(kernel_axes) - batch_ndim - 1, -1) if place not in kernel_axes]
    wanted = (*reversed(gaps[:batch_ndim]), *kernel_axes)
    return tuple(map(sorted(wanted).index, wanted))
