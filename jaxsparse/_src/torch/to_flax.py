"""Fills a Flax model with named weights."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.format import FORMATS
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.flax.annotations import reboxed
from jaxsparse._src.flax.copying import copied, unshared
from jaxsparse._src.flax.holders import SparseParam
from jaxsparse._src.flax.nnx import SparseLayer
from jaxsparse._src.flax.replacements import has_replacement, with_replacements
from jaxsparse._src.io import near_matches
from jaxsparse._src.ops.conform import as_kernel, conform, recompressed, standing_like
from jaxsparse._src.ops.convert import asarray
from jaxsparse._src.ops.placing import place_like, place_matrix
from jaxsparse._src.ops.trees import is_matrix, split, stack
from jaxsparse._src.torch import flax_layouts
from jaxsparse._src.torch.casts import cast_loses_values
from jaxsparse._src.torch.flax_names import Named, is_variables, named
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


def to_flax(weights: Any, like: Any, *, rename: Rename | None = None, layers: Layers | None = None) -> Any:
    """Returns a new NNX model, or new Linen variables, like `like` and filled with `weights`.

    `layers.0.fc.weight` goes to `layers/0/fc` or `layers_0/fc`, as its `kernel`, `embedding` or `scale`, with its
    axes in Flax's order. Each leaf takes the format, dtype and sharding that it has in `like`. A sparse weight for
    a stock linear layer stays sparse: in NNX the layer is replaced by a sparse one, and in Linen it then needs
    `jaxsparse.intercept()`. Experts fill a stack, from names such as `experts.3.up_proj.weight` or from one fused
    tensor. A sparse stack needs `rewrite`, or a model that calls `jaxsparse.ragged_dot`.

    Args:
        weights: Torch names, as from `load_torch`; or a nested Flax tree, an NNX state or an NNX model.
        like: An NNX model or Linen variables, real or from `eval_shape`. It is not changed, and the result shares no
            memory with it or with `weights`. It cannot be a model that needs `rewrite`.
        rename: Maps a weight's name to a "/"-joined path (without `params/`), to `(path, index)` for one layer
            of a stack, or to None to skip it.
        layers: Maps the path of a Linen kernel to its layer, such as `nn.ConvTranspose(8, (3, 3))`, or to None. It is
            asked only of weights with over two axes, and is needed where their shapes fit several kinds of layer.

    Raises:
        ValueError: Lists everything that is missing, left over, of the wrong shape or not sparse enough.
    """
    if not (layers is None or callable(layers)):
        raise TypeError(
            f"to_flax: layers must be a function of a kernel's path, not a {type(layers).__name__}"
        )
    fill = _fill_nnx if isinstance(like, nnx.Module) else _fill_linen
    filled = fill(like, lambda slots: _fill(slots, named(weights), rename or (lambda name: name), layers))
    return unshared(filled, like)


Filler = Callable[[dict[str, Slot]], dict[str, Any]]


def _fill_linen(like: Any, fill: Filler) -> dict[str, Any]:
    if not isinstance(like, Mapping):
        raise TypeError(f"to_flax: like must be an NNX module or Linen variables, not {describe(like)}")
    leaves = LinenLeaves(like)
    filled, boxes = fill(leaves.slots()), dict(leaves.boxes)
    for key, box in boxes.items():
        leaf = filled.get(leaves.name(*key))
        if leaf is not None and key[0] in ("params", "sparsity") and ("sparsity", *key[1:]) in boxes:
            leaf = split(leaf)[key[0] == "sparsity"]
        if leaf is not None:
            boxes[key] = reboxed(box, leaf)
    variables = traverse_util.unflatten_dict(boxes)
    return variables if is_variables(like) else variables.get("params", {})


def _fill_nnx(like: nnx.Module, fill: Filler) -> nnx.Module:
    model = nnx.clone(like)
    slots, matrices = nnx_slots(model), {}
    for path, leaf in fill(slots).items():
        holder = slots[path].holder
        if isinstance(holder, SparseLayer):
            holder._store(leaf)
        elif is_matrix(leaf) and not is_matrix(holder.get_value()):
            matrices[id(holder)] = leaf
        else:
            holder.set_value(leaf)
    return with_replacements(model, matrices)


def _fill(
    slots: dict[str, Slot], weights: list[Named], rename: Rename, layers: Layers | None
) -> dict[str, Any]:
    for path, slot in slots.items():
        if isinstance(slot.holder, SparseParam) or (is_matrix(slot.like) and slot.like.kernel_axes):
            raise TypeError(
                f"to_flax: reformat_model has made {path!r} sparse for rewrite. Fill the dense model, as from "
                "to_dense_model, and reformat that."
            )
    paths = paths_of(slots)
    sources: dict[str, dict[tuple[int, ...], Place]] = {}
    left_over, problems, places = {}, [], []
    for weight in weights:
        target = rename(weight.name)
        if target is None:
            continue
        places += (found := places_of(target, weight, paths, slots))
        if not found and not weight.optional:
            left_over[weight.name] = (target if isinstance(target, str) else target[0]).replace(".", "/")
    for place in settled(places, "to_flax"):
        if (earlier := sources.setdefault(place.path, {}).setdefault(place.index, place)) is not place:
            problems.append(f"{earlier.part.name!r} and {place.part.name!r} both go to {place.path!r}")
    missing = [path for path, slot in slots.items() if slot.required and path not in sources]
    problems += near_matches.left_over(left_over, missing)
    problems += [f"{path!r} is missing" for path in missing]

    filled = {}
    for path, parts in sources.items():
        try:
            filled[path] = jax.tree.map(copied, _assemble(slots[path], parts, layers))
        except ValueError as error:
            problems.append(str(error))
    if problems:
        raise ValueError(
            "to_flax: the weights do not fit the model. Use rename= for names that differ.\n  "
            + "\n  ".join(problems)
        )
    return filled


def _assemble(slot: Slot, parts: dict[tuple[int, ...], Place], layer_of: Layers | None) -> Any:
    """Builds one leaf, from a whole weight or from each matrix of a stack."""
    shape, first = tuple(getattr(slot.like, "shape", ())), next(iter(parts.values()))
    depth = len(first.index)
    if depth > len(shape) or set(parts) != set(np.ndindex(shape[:depth])):
        got = [index[0] if len(index) == 1 else index or None for index in parts]
        kind = "layers" if first.slot.flips is None else "experts"
        axes = "axis" if depth < 2 else f"{depth} axes"
        raise ValueError(
            f"{first.path!r} of shape {shape} got the {kind} {got}, not one for each index of its first {axes}"
        )
    layers = [_convert(parts[index], shape[depth:], layer_of) for index in sorted(parts)]
    if len(set(map(is_matrix, layers))) > 1:
        dense = parts[sorted(parts)[list(map(is_matrix, layers)).index(False)]].part.name
        raise ValueError(
            f"{first.path!r} would stack sparse and dense layers, since {dense!r} is dense. Prune that one, pass the "
            "others' to_dense(), or load with compress=False."
        )
    leaf: Any = layers[0] if not depth else _stacked(layers) if is_matrix(layers[0]) else jnp.stack(layers)
    if depth > 1:
        leaf = jax.tree.map(lambda array: array.reshape(*shape[:depth], *array.shape[1:]), leaf)
    if is_matrix(leaf) and not is_matrix(slot.like):
        return place_matrix(_oriented(leaf, first.slot), slot.like)
    placed = list(map(place_like, jax.tree.leaves(leaf), jax.tree.leaves(slot.like)))
    return jax.tree.unflatten(jax.tree.structure(leaf), placed)


def _stacked(layers: list[Any]) -> SparseMatrix:
    """Stacks layers in a format that holds them all, since each layer of a checkpoint has its own smallest one."""
    if all(layer.pattern.is_like(layers[0].pattern) for layer in layers):
        return stack(layers)
    for format in FORMATS.values():
        if options := format.common_options([layer.pattern for layer in layers]):
            with contextlib.suppress(ValueError):
                alike = [asarray(layer, **options) for layer in layers]
                break
    else:
        alike = [asarray(layer, "csc") for layer in layers]  # which raises, with the cause
    return stack(standing_like(layer, layers[0]) for layer in alike)


def _oriented(matrix: SparseMatrix, slot: Slot) -> SparseMatrix:
    """Experts that keep torch's layout under a name of their own are no kernel, and keep their orientation."""
    return matrix if slot.flips is False and not slot.kernel else as_kernel(matrix)


def _convert(place: Place, shape: tuple[int, ...], layer_of: Layers | None) -> Any:
    path, slot, source = place.path, place.slot, place.part
    is_experts = slot.flips is not None
    name, weight, like = source.name, source.read(), slot.like
    dtype = like.dtype if hasattr(like, "dtype") else jnp.result_type(like)
    if (
        (slot.kernel or is_experts)
        and jnp.issubdtype(weight.dtype, jnp.integer)
        and jnp.issubdtype(dtype, jnp.floating)
    ):
        raise ValueError(f"{name!r} is {weight.dtype}, so it is quantised and {path!r} would lack its scale")
    if cast_loses_values(weight, dtype):
        raise ValueError(f"{name!r} is {weight.dtype}, and holds values that the {dtype} of {path!r} cannot")
    if is_experts:
        weight = weight.mT if slot.flips else weight
    elif slot.kernel:
        layer = slot.layer_for(weight, name, path, shape, layer_of) if source.from_torch else slot.layer
        weight = flax_layouts.kernel(weight, source.from_torch, shape, like, layer)
    elif is_matrix(weight) and not is_matrix(like):
        weight = weight.to_dense()  # an embedding, say
    elif path.rpartition("/")[2] == "bias" and weight.shape == (math.prod(shape),):
        weight = weight.reshape(shape)  # into heads
    headed = is_matrix(weight) and weight.kernel_shape and weight.weight_shape
    if shape not in (weight.shape, headed):
        raise ValueError(f"{name!r} gives shape {weight.shape}, but {path!r} needs {shape}")
    if is_matrix(weight) and not (
        is_matrix(like) or is_experts or slot.layer is None or has_replacement(slot.layer)
    ):
        raise ValueError(
            f"{name!r} is sparse, but the {type(slot.layer).__name__} that holds {path!r} needs a dense one. "
            "Pass its to_dense(), or load with compress=False."
        )
    try:
        if is_matrix(like):
            return conform(recompressed(weight, like) if is_matrix(weight) else weight, like)
        if is_matrix(weight):
            return standing_like(_oriented(weight, slot), weight).astype(dtype)
        return weight.astype(dtype)
    except ValueError as error:
        advice = " Pass its to_dense()." * (is_matrix(weight) and not is_matrix(like))
        raise ValueError(
            f"{name!r}, as [in, out], does not fit {path!r}: {str(error).rstrip('.')}.{advice}"
        ) from None
