"""Finds, replaces and taps the kernels of an NNX model."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxsparse._src.flax.features import joined
from jaxsparse._src.flax.nnx import SparseLayer, kernel_variable
from jaxsparse._src.flax.replacements import has_replacement, normalised, with_replacements
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.pruning import names
from jaxsparse._src.pruning.statistics import Tap
from jaxsparse._src.pruning.weights import Weight

_structure: Any = jax.tree.structure
_LINEAR = (nnx.Linear, nnx.LinearGeneral, SparseLayer)


class NnxModel:
    """A module, or any container of modules."""

    def __init__(self, model: Any) -> None:
        self._model = model
        wrappers = normalised(model)
        self.weights = [_weight(*found, wrappers.get(key)) for key, found in _holders(model).items()]
        self.weights = names.with_experts(self.weights, _of_stock_layers(model))

    def leaves(self) -> list[Any]:
        return jax.tree.leaves(nnx.state(self._model, nnx.Not(nnx.RngState)))

    def rebuilt(self, values: Mapping[str, Any]) -> Any:
        """Returns a copy with these kernels, by path."""
        model, matrices = nnx.clone(self._model), {}
        for paths, (layer, *_) in _holders(model).values():
            if (value := values.get(paths[0])) is None:
                continue
            if not is_matrix(value):
                (layer if isinstance(layer, nnx.Variable) else layer.kernel).set_value(value)
            elif isinstance(layer, SparseLayer) and _structure(value) == _structure(layer.matrix):
                layer._store(value)
            else:
                matrices[id(kernel_variable(layer))] = value
        return with_replacements(model, matrices) if matrices else model

    @contextlib.contextmanager
    def tapped(self, values: Mapping[str, Any], taps: Mapping[str, Tap]) -> Iterator[Any]:
        model = self.rebuilt(values)
        for paths, layers in _holders(model).values():
            for layer in layers if paths[0] in taps else ():
                if isinstance(layer, nnx.Variable):
                    raise ValueError(
                        f"prune_model: {paths[0]!r} is a bare parameter, whose inputs calibrate cannot see. "
                        "Prune it with method='magnitude', and leave it out here with where=."
                    )
                layer.__class__ = _tapped_class(layer.__class__)
                layer.jaxsparse_digits = nnx.Param(taps[paths[0]].digits)
                layer.jaxsparse_tap = nnx.static(_Fixed(taps[paths[0]].path, taps[paths[0]].recorder))
        yield model


@dataclasses.dataclass(frozen=True)
class _Fixed:
    """What a tap holds beside its digits."""

    path: str
    recorder: Any


def _holders(model: Any) -> dict[int, tuple[list[str], list[Any]]]:
    """Finds each weight's paths, and what holds it at each: a linear layer, or else the bare variable."""
    found: dict[int, tuple[list[str], list[Any]]] = {}
    nodes = dict(nnx.iter_graph(model))
    layers = {path: node for path, node in nodes.items() if isinstance(node, _LINEAR)}
    held: list[tuple[tuple[Any, ...], Any, Any]] = []
    for path, layer in layers.items():
        held.append(
            ((*path, "kernel"), layer if kernel_variable(layer) is None else kernel_variable(layer), layer)
        )
    for path, node in nodes.items():
        if isinstance(node, nnx.Module):
            held += [
                ((*path, name), variable, variable)
                for name, variable in vars(node).items()
                if isinstance(variable, nnx.Param)
                and (getattr(variable.get_value(), "ndim", 0) >= 2 and name != "bias")
                and not (path in layers and name == "kernel")
            ]
    for path, owner, holder in held:
        paths, holders = found.setdefault(id(owner), ([], []))
        paths.append("/".join(map(str, path)))
        holders.append(holder)
    return found


def _of_stock_layers(model: Any) -> set[str]:
    """Returns the paths of the weights that Flax's convolutions and embeddings hold."""
    return {
        "/".join(map(str, (*path, name)))
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Conv | nnx.ConvTranspose | nnx.Embed)
        for name in vars(node)
    }


def _weight(paths: list[str], holders: list[Any], wrapper: str | None) -> Weight:
    layer = holders[0]
    if isinstance(layer, nnx.Variable):
        return Weight(tuple(paths), layer.get_value(), linear=False)
    value = layer.matrix if isinstance(layer, SparseLayer) else layer.kernel.get_value()
    inputs, outputs = (
        (len(layer.in_features), len(layer.out_features)) if isinstance(layer, nnx.LinearGeneral) else (1, 1)
    )
    odd = next((holder for holder in holders if not has_replacement(holder)), None)
    obstacle = wrapper and f"a {wrapper} reads it"
    return Weight(
        tuple(paths),
        value,
        linear=all(isinstance(holder, _LINEAR) for holder in holders)
        and jnp.issubdtype(value.dtype, jnp.floating),
        axes=(value.ndim - inputs - outputs, inputs, outputs),
        obstacle=obstacle if odd is None else f"this {type(odd).__name__} has a product of its own",
    )


@functools.cache
def _tapped_class(cls: type) -> type:
    """Records just before the stock layer's `__call__`, so after whatever a subclass does to the inputs."""
    stock: Any = next(base for base in _LINEAR if issubclass(cls, base))
    if cls is not stock:
        return type(cls)(cls.__name__, (cls, _tapped_class(stock)), {})  # type: ignore[misc]

    def call(self: Any, inputs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        axis, batch_axes = getattr(self, "axis", (-1,)), sorted(getattr(self, "batch_axis", ()))
        fixed = self.jaxsparse_tap
        tap = Tap(self.jaxsparse_digits.get_value(), fixed.path, fixed.recorder)
        tap.record(joined(inputs, axis), batch_axes)
        return stock.__call__(self, inputs, *args, **kwargs)

    return type(stock)(stock.__name__, (stock,), {"__call__": call})
