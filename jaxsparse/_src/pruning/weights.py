"""The weights of a model, and the choice of those to work on."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxsparse._src.core.diagnostics import describe, is_traced
from jaxsparse._src.ops.placing import place_like, replicated
from jaxsparse._src.ops.trees import is_matrix, one_matrix

Where = Callable[[str], bool]
Axes = Callable[[str, Any], tuple[int, int, int] | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """An array of two or more dimensions, or a matrix."""

    paths: tuple[str, ...]  # several, if layers share it
    value: Any
    linear: bool  # it is the kernel of linear layers, and of nothing else
    axes: tuple[int, int, int] | None = None  # how many are batch, input and output axes, if that is known
    obstacle: str | None = None  # why a matrix cannot take its place
    outputs_first: bool = False  # it is `[..., out, in]`, as in torch and Equinox
    assumed_axes: bool = False  # `axes` is only a default, which the caller's function overrules

    @property
    def takes_axes(self) -> bool:
        return self.axes is None or self.assumed_axes

    @property
    def path(self) -> str:
        return self.paths[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape as `[..., in, out]`."""
        *batch, first, second = self._stored_shape
        return (*batch, second, first) if self.outputs_first else (*batch, first, second)

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        """The shape with the input axes joined, and the output axes too, in the order in which they lie."""
        assert self.axes
        shape, batch, last = self.value.shape, self.axes[0], -self.axes[1 if self.outputs_first else 2]
        return (*shape[:batch], math.prod(shape[batch:last]), math.prod(shape[last:]))

    def as_matrices(self, dense: Any, batched: bool = True) -> Any:
        """Returns the dense weight as `[..., in, out]`, or one matrix of its stack as `[in, out]`."""
        joined = dense.reshape(self._stored_shape if batched else self._stored_shape[-2:])
        return joined.mT if self.outputs_first else joined

    @property
    def count(self) -> int:
        """The number of matrices in the stack."""
        return math.prod(self.shape[:-2])

    def dense(self, i: int) -> jax.Array:
        """Returns one `[in, out]` matrix of the stack, replicated on each of its devices."""
        index, value = np.unravel_index(i, self.shape[:-2]), self.value
        one = one_matrix(value, index) if is_matrix(value) else value[index]
        one = jax.tree.map(lambda leaf: place_like(leaf, replicated(leaf)), one)
        return self.as_matrices(one.to_dense() if is_matrix(one) else one, batched=False)

    def on_host(self, i: int) -> np.ndarray:
        """Returns one matrix in NumPy: a view if the kernel is on the host, and else a copy that JAX does not keep."""
        value = self.value
        if isinstance(value, np.ndarray) or (
            not is_matrix(value) and [device.platform for device in value.devices()] == ["cpu"]
        ):
            one = np.asarray(value)[np.unravel_index(i, self.shape[:-2])]
            return np.ascontiguousarray(self.as_matrices(one, batched=False))
        return np.asarray(self.dense(i).copy())

    def name(self, i: int) -> str:
        """Names one matrix of the stack, for errors."""
        index = [int(at) for at in np.unravel_index(i, self.shape[:-2])]
        return f"{self.path!r}{index or ''}"


def kernels(
    weights: Sequence[Weight], where: Where | None, axes: Axes | None, caller: str, to_replace: bool = False
) -> list[Weight]:
    """Lists the linear kernels that `where` picks, with their axes counted, and with `layers/2` before `layers/10`.

    With `to_replace`, those that no matrix can stand in for are left out.
    """
    for name, fn in ("where", where), ("axes", axes):
        if fn is not None and not callable(fn):
            raise TypeError(f"{caller}: {name} must be a function of a kernel's path, not {fn!r}")
    linear = sorted((weight for weight in weights if weight.linear), key=in_natural_order)
    if not linear:
        raise ValueError(f"{caller}: the model has no linear layer")
    picked = [weight for weight in linear if where is None or any(map(where, weight.paths))]
    if not picked:
        some = ", ".join(repr(weight.path) for weight in linear[:5])
        raise ValueError(f"{caller}: where matches none of the {len(linear)} kernels, such as {some}")
    for weight in picked:
        check_concrete(weight, caller)
    picked = [weight for weight in picked if not (to_replace and weight.obstacle)]
    counted = [with_axes(weight, axes, caller) if weight.takes_axes else weight for weight in picked]
    return [weight for weight in counted if weight.axes and not (to_replace and weight.obstacle)]


def in_natural_order(weight: Weight) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", weight.path))]


def check_concrete(weight: Weight, caller: str) -> None:
    if any(
        is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(weight.value)
    ):
        raise TypeError(
            f"{caller} reads the values of {weight.path!r}, so call it on a real model, outside jit and eval_shape"
        )


def with_axes(weight: Weight, axes: Axes | None, caller: str) -> Weight:
    if axes is None and weight.axes:
        return weight
    if axes is None:
        raise ValueError(
            f"{caller}: {weight.path!r} is {describe(weight.value)}, and the model does not say which of its axes "
            "are inputs. Pass axes=, a function of the path and the kernel that counts its (batch, in, out) axes: "
            "(1, 1, 1) in a scan or for experts, (0, 1, 2) for attention's query, key and value, "
            "(0, 2, 1) for its output, or None to leave it alone, as for a convolution."
        )
    if (counts := axes(weight.path, weight.value)) is None:
        return dataclasses.replace(weight, axes=None)
    found = np.asarray(counts)
    if (
        found.shape != (3,)
        or found.dtype.kind != "i"
        or (found < (0, 1, 1)).any()
        or found.sum() != weight.value.ndim
    ):
        raise ValueError(
            f"{caller}: axes gave {counts!r} for {weight.path!r}, which is {describe(weight.value)}. It must count "
            f"(batch, in, out) axes, {weight.value.ndim} in all, with at least one in and one out."
        )
    if weight.outputs_first and found[1:].sum() > 2:
        weight = dataclasses.replace(weight, obstacle="it has its outputs first, on several axes")
    return dataclasses.replace(weight, axes=tuple(found.tolist()), assumed_axes=False)
