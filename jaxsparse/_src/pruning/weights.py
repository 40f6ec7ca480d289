"""The weights of a model, and the choice of those to work on."""

import dataclasses
import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxsparse._src.core.dense_weights import Roles
from jaxsparse._src.core.diagnostics import describe, is_traced
from jaxsparse._src.ops.placing import place_like, replicated
from jaxsparse._src.ops.trees import at_index, is_matrix, one_matrix

Where = Callable[[str], bool]
Axes = Callable[[str, Any], tuple[int, int, int] | None]

_NOTABLE = 0.05  # of the entries of the linear kernels


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """An array of two or more dimensions, or a matrix."""

    paths: tuple[str, ...]  # several, if layers share it
    value: Any
    linear: bool  # it is the kernel of linear layers, and of nothing else
    roles: Roles | None = None  # of its axes, if they are known
    obstacle: str | None = None  # why a matrix cannot take its place
    spared: str | None = None  # why it is left alone unless `where` picks it
    outputs_first: bool = False  # its name says that it is `[..., out, in]`, as in torch and Equinox
    annotation: Any = None  # the partitioning that Flax keeps beside it
    is_unknown: bool = False  # neither its layer nor its name says what it is for
    assumed_axes: bool = False  # `roles` is only a default, which the caller's function overrules

    @property
    def takes_axes(self) -> bool:
        return self.roles is None or self.assumed_axes

    @property
    def known_roles(self) -> Roles:
        assert self.roles
        return self.roles

    @property
    def path(self) -> str:
        return self.paths[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape as `[..., in, out]`."""
        return self.known_roles.matrix_shape(self.value.shape)

    def index(self, i: int) -> tuple[Any, ...]:
        """Returns the index of the part that is one matrix of the stack."""
        places = dict(zip(self.known_roles.batch, np.unravel_index(i, self.shape[:-2]), strict=True))
        return tuple(places.get(axis, slice(None)) for axis in range(max(places, default=-1) + 1))

    @property
    def count(self) -> int:
        """The number of matrices in the stack."""
        return math.prod(self.shape[:-2])

    def dense(self, i: int) -> jax.Array:
        """Returns one `[in, out]` matrix of the stack, replicated on each of its devices."""
        index, value = self.index(i), self.value
        one = one_matrix(value, index) if is_matrix(value) else at_index(value, index)
        one = jax.tree.map(lambda leaf: place_like(leaf, replicated(leaf)), one)
        return self.known_roles.unstacked().as_matrices(one.to_dense() if is_matrix(one) else one)

    def on_host(self, i: int) -> np.ndarray:
        """Returns one matrix in NumPy: a view if the kernel is on the host, and else a copy that JAX does not keep."""
        value = self.value
        if isinstance(value, np.ndarray) or (
            not is_matrix(value) and [device.platform for device in value.devices()] == ["cpu"]
        ):
            return np.ascontiguousarray(
                self.known_roles.unstacked().as_matrices(np.asarray(value)[self.index(i)])
            )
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
    picked = chosen(weights, where, axes, caller)
    if where is None and not to_replace:
        _warn_of_unknown(sorted(weights, key=in_natural_order), caller)
    for weight in picked:
        check_concrete(weight, caller)
    picked = [weight for weight in picked if not (to_replace and weight.obstacle)]
    counted = [with_axes(weight, axes, caller) if weight.takes_axes else weight for weight in picked]
    return [weight for weight in counted if weight.roles and not (to_replace and weight.obstacle)]


def chosen(weights: Sequence[Weight], where: Where | None, axes: Axes | None, caller: str) -> list[Weight]:
    """Lists the linear kernels that `where` picks, and raises if there are none."""
    for name, fn in ("where", where), ("axes", axes):
        if fn is not None and not callable(fn):
            raise TypeError(f"{caller}: {name} must be a function of a kernel's path, not {fn!r}")
    ordered = sorted(weights, key=in_natural_order)
    linear = [weight for weight in ordered if weight.linear]
    picked = [weight for weight in linear if (any(map(where, weight.paths)) if where else not weight.spared)]
    if not picked:
        left = [
            weight for weight in ordered if weight.spared and (where is None or any(map(where, weight.paths)))
        ]
        reasons = "".join(f"\n  {weight.path!r} stays dense: {weight.spared}" for weight in left[:5])
        if any(weight.is_unknown for weight in ordered):
            reasons += ". Pass apply= and data= to find the weights that the model multiplies by"
        if where is None or not linear:
            raise ValueError(
                f"{caller}: the model has no linear layer{' to work on' * bool(linear)}{reasons}"
            )
        some = ", ".join(repr(weight.path) for weight in linear[:5])
        raise ValueError(
            f"{caller}: where matches none of the {len(linear)} kernels, such as {some}{reasons}"
        )
    return picked


def _warn_of_unknown(weights: Sequence[Weight], caller: str) -> None:
    unknown = [weight for weight in weights if weight.is_unknown]
    left, known = (
        sum(math.prod(weight.value.shape) for weight in each)
        for each in (unknown, [w for w in weights if w.linear])
    )
    if left > _NOTABLE * known:
        warnings.warn(
            f"{caller} leaves {len(unknown)} weights alone that belong to no linear layer, such as "
            f"{unknown[0].path!r}. Pass apply= and data=, from which it learns whether the model multiplies by them.",
            stacklevel=4,
        )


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
    if axes is None and weight.roles:
        return weight
    if axes is None:
        raise ValueError(
            f"{caller}: {weight.path!r} is {describe(weight.value)}, and the model does not say which of its axes "
            "are inputs. Pass axes=, a function of the path and the kernel that counts its (batch, in, out) axes: "
            "(1, 1, 1) in a scan or for experts, (0, 1, 2) for attention's query, key and value, "
            "(0, 2, 1) for its output, or None to leave it alone, as for a convolution. Or pass apply= and data=, "
            "from which the axes are learnt."
        )
    if (counts := axes(weight.path, weight.value)) is None:
        return dataclasses.replace(weight, roles=None)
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
    batch, inputs, outputs = found.tolist()
    return dataclasses.replace(
        weight, roles=Roles.counted(batch, inputs, outputs, weight.outputs_first), assumed_axes=False
    )
