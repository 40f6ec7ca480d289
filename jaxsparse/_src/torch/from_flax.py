"""Names a Flax model's weights and lays them out as torch does, which undoes `to_flax`."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.io import near_matches
from jaxsparse._src.ops.conform import dense_weight
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.torch import flax_layouts
from jaxsparse._src.torch.flax_names import Named, torch_names
from jaxsparse._src.torch.slots import (
    Layers,
    LinenLeaves,
    Place,
    Rename,
    Slot,
    nnx_slots,
    paths_of,
    places_of,
    settled,
)
from jaxsparse._src.torch.to_torch import state_dict

Readers = dict[str, Callable[[], Any]]


def from_flax(
    model: Any,
    like: Mapping[str, Any] | None = None,
    *,
    rename: Rename | None = None,
    layers: Layers | None = None,
) -> dict[str, jax.Array]:
    """Returns a model's weights by their torch names, dense and laid out as in torch. It undoes `to_flax`.

    Args:
        model: An NNX model or Linen variables, dense or converted.
        like: The weights that the model was filled with, or anything else with their names and shapes. A name that
            `rename` skips keeps its value from here. Without `like`, names follow the model's paths.
        rename: As in `to_flax`, from torch's names to the model's.
        layers: As in `to_flax`.

    Raises:
        ValueError: Lists every name that the model lacks, every weight that no name takes, and every wrong shape.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> weights = {"fc.weight": jnp.ones((2, 8))}
        >>> params = jaxsparse.to_flax(weights, {"fc": {"kernel": jnp.zeros((8, 2))}})
        >>> jaxsparse.from_flax(params, weights)["fc.weight"].shape
        (2, 8)
    """
    found = readers(model, like, rename, layers, "from_flax")
    return {name: _dense(found[name]() if name in found else (like or {})[name]) for name in like or found}


def _dense(weight: Any) -> Any:
    return dense_weight(weight) if is_matrix(weight) else weight


def readers(model: Any, like: Any, rename: Rename | None, layers: Layers | None, caller: str) -> Readers:
    """Returns a function for each name that the model has a weight for, so that one at a time may be dense."""
    if isinstance(model, nnx.State) or not isinstance(model, nnx.Module | Mapping):
        raise TypeError(f"{caller} takes an NNX model or Linen variables, not a {type(model).__name__}")
    if like is None:
        if rename is not None:
            raise TypeError(f"{caller}: rename goes from torch's names to the model's, so it needs like=")
        return _by_own_names(model, layers, caller)
    if not isinstance(like, Mapping) or not all(hasattr(weight, "shape") for weight in like.values()):
        raise TypeError(f"{caller}: like must map torch's names to weights, as load_torch does")
    slots = nnx_slots(model) if isinstance(model, nnx.Module) else LinenLeaves(model).slots()
    paths, found, left_over, problems = paths_of(slots), Readers(), {}, []
    taken: dict[str, set[tuple[int, ...]]] = {}
    places: list[Place] = []
    for name in like:
        target = None if name.endswith("num_batches_tracked") else rename(name) if rename else name
        if target is None:
            continue
        named = Named(name, functools.partial(like.__getitem__, name), from_torch=True)
        places += (own := places_of(target, named, paths, slots))
        if not own:
            left_over[name] = (target if isinstance(target, str) else target[0]).replace(".", "/")
    for name, group in itertools.groupby(settled(places, caller), lambda place: place.part.name):
        weight, own = like[name], list(group)
        # There are three for torch's attention, which keeps query, key and value in one weight.
        shape = (weight.shape[0] // len(own), *weight.shape[1:]) if len(own) > 1 else weight.shape
        part = weight if len(own) == 1 else jax.ShapeDtypeStruct(shape, weight.dtype)
        try:
            parts = [_reader(name, part, place, layers) for place in own]
            found[name] = parts[0] if len(parts) == 1 else functools.partial(_joined, parts)
        except ValueError as error:
            problems.append(str(error))
        for place in own:
            taken.setdefault(place.path, set()).add(place.index)
    missing = [
        path
        for path, slot in slots.items()
        if slot.required and not _is_covered(slot, taken.get(path, set()))
    ]
    problems += near_matches.left_over(left_over, missing)
    if problems := problems + [f"no name takes {'all of ' * (path in taken)}{path!r}" for path in missing]:
        raise ValueError(
            f"{caller}: the model does not fit like. Use rename= for names that differ.\n  "
            + "\n  ".join(problems)
        )
    ties = {id(like[name]): read for name, read in found.items()}
    return {name: ties[id(weight)] for name, weight in like.items() if id(weight) in ties} | found


def _joined(parts: list[Callable[[], Any]]) -> jax.Array:
    return jnp.concatenate([read() for read in parts])


def _is_covered(slot: Slot, indices: set[tuple[int, ...]]) -> bool:
    return any(indices >= set(np.ndindex(slot.shape[:depth])) for depth in set(map(len, indices)))


def _reader(name: str, like: Any, place: Place, layers: Layers | None) -> Callable[[], Any]:
    """Checks that `to_flax` would give a weight of this shape that of the slot, and returns the way back."""
    path, index, slot = place.path, place.index, place.slot
    shape = slot.shape
    if len(index) > len(shape) or not all(0 <= i < size for i, size in zip(index, shape, strict=False)):
        raise ValueError(
            f"{name!r} is layer {', '.join(map(str, index))} of {path!r}, which has the shape {shape}"
        )
    shape = shape[len(index) :]
    layer = slot.layer_for(like, name, path, shape, layers) if slot.kernel and slot.flips is None else None
    if slot.flips is not None:
        fits = shape == ((*like.shape[:-2], *like.shape[:-3:-1]) if slot.flips else like.shape)
    elif slot.kernel:
        abstract = jax.ShapeDtypeStruct(like.shape, jnp.float32)
        fits = (
            jax.eval_shape(lambda w: flax_layouts.kernel(w, True, shape, None, layer), abstract).shape
            == shape
        )
    else:
        fits = like.shape == shape or (
            path.rpartition("/")[2] == "bias" and like.shape == (math.prod(shape),)
        )
    if not fits:
        raise ValueError(f"{name!r} is {describe(like)}, which does not fit {path!r} of shape {shape}")

    def read() -> Any:
        weight = slot.like
        depth = len(index)
        if (
            is_matrix(weight)
            and weight._weight_axes()[1][:depth] == tuple(range(depth))
            and depth <= weight.ndim - 2
        ):
            weight = _dense(jax.tree.map(lambda leaf: leaf[index], weight))  # one layer alone is expanded
        else:
            weight = _dense(weight)[index] if index else _dense(weight)
        if slot.flips is not None:
            return weight.mT if slot.flips else weight
        return (
            flax_layouts.as_saved(weight, like.shape, layer)
            if slot.kernel
            else jnp.reshape(weight, like.shape)
        )

    return read


def _by_own_names(model: Any, layers: Layers | None, caller: str) -> Readers:
    if isinstance(model, nnx.Module):
        return {name: functools.partial(_dense, weight) for name, weight in state_dict(model).items()}
    slots = {path: slot for path, slot in LinenLeaves(model).slots().items() if slot.required}
    found = Readers()
    for steps, name in torch_names(tuple(path.split("/")) for path in slots).items():
        slot = slots[path := "/".join(steps)]
        layer = layers and slot.kernel and len(slot.shape) > 2 and layers(path)
        if slot.kernel and len(slot.shape) > 2 and not layer:
            raise ValueError(
                f"{caller}: {path!r} has the shape {slot.shape}, and Linen's variables do not say how torch lays "
                "that out. Pass like=, or for a convolution layers=."
            )
        found[name] = functools.partial(_by_layer, slot, layer)
    return found


def _by_layer(slot: Slot, layer: Any) -> Any:
    weight = _dense(slot.like)
    return flax_layouts.torch_weight(weight, layer) if slot.kernel and weight.ndim > 1 else weight
