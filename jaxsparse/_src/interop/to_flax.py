"""Fills a Flax model with named weights."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.host.placing import place_like, place_matrix
from jaxsparse._src.interop import flax_layouts
from jaxsparse._src.interop.flax_names import Named, Paths, is_variables, named
from jaxsparse._src.interop.tree_codec import name_of
from jaxsparse._src.layers.annotations import reboxed
from jaxsparse._src.layers.nnx import Pattern, SparseLayer
from jaxsparse._src.layers.twins import has_twin, with_twins
from jaxsparse._src.ops.conform import as_kernel, conform, recompressed, with_kernel_shape
from jaxsparse._src.ops.convert import asarray
from jaxsparse._src.ops.shardings import unboxed
from jaxsparse._src.ops.trees import is_fixed, is_matrix, merge, split, stack

Rename = Callable[[str], str | tuple[str, int] | None]


@dataclasses.dataclass(frozen=True)
class _Slot:
    """A leaf to fill. `like` is an array or a matrix, real or abstract."""

    like: Any
    required: bool = True
    kernel: bool = False
    layer: Any = None  # that owns it, in NNX


def to_flax(weights: Any, like: Any, *, rename: Rename | None = None) -> Any:
    """Returns a new NNX model, or new Linen variables, like `like` and filled with `weights`.

    `layers.0.fc.weight` goes to `layers/0/fc` or `layers_0/fc`, as its `kernel`, `embedding` or `scale`, with its
    axes in Flax's order. Each leaf takes the format, dtype and sharding that it has in `like`. A sparse weight for
    a stock linear layer stays sparse: in NNX the layer is replaced by a sparse one, and in Linen it then needs
    `jaxsparse.intercept()`.

    Args:
        weights: Torch names, as from `load_torch`; or a nested Flax tree, an NNX state or an NNX model.
        like: An NNX model or Linen variables, real or from `eval_shape`. It is not changed.
        rename: Maps a weight's name to a "/"-joined path (without `params/`), to `(path, index)` for one layer
            of a stack, or to None to skip it.

    Raises:
        ValueError: Lists everything that is missing, left over, of the wrong shape or not sparse enough.
    """
    fill = _fill_nnx if isinstance(like, nnx.Module) else _fill_linen
    return fill(like, lambda slots: _fill(slots, named(weights), rename or (lambda name: name)))


Filler = Callable[[dict[str, _Slot]], dict[str, Any]]


def _fill_linen(like: Any, fill: Filler) -> dict[str, Any]:
    if not isinstance(like, Mapping):
        raise TypeError(f"to_flax: like must be an NNX module or Linen variables, not {describe(like)}")
    collections = like if is_variables(like) else {"params": like}
    boxes = traverse_util.flatten_dict(dict(collections))
    flat = {path: unboxed(box) for path, box in boxes.items()}
    slots = {}
    for (collection, *path), leaf in flat.items():
        if is_fixed(fixed := flat.get(("sparsity", *path))):
            slots[name_of(tuple(path))] = _Slot(merge(flat.get(("params", *path)), fixed), kernel=True)
        elif collection != "sparsity":
            required = collection in ("params", "batch_stats")
            slots[name_of(tuple(path))] = _Slot(leaf, required, kernel=path[-1] == "kernel")
    filled = fill(slots)
    for key, box in boxes.items():
        leaf = filled.get(name_of(key[1:]))
        if leaf is not None and ("sparsity", *key[1:]) in flat:
            leaf = split(leaf)[key[0] == "sparsity"]
        if leaf is not None:
            boxes[key] = reboxed(box, leaf)
    variables = traverse_util.unflatten_dict(boxes)
    return variables if is_variables(like) else variables.get("params", {})


def _fill_nnx(like: nnx.Module, fill: Filler) -> nnx.Module:
    model = nnx.clone(like)
    nodes = dict(nnx.iter_graph(model))
    variables = {
        path: node
        for path, node in nodes.items()
        if isinstance(node, nnx.Variable) and not isinstance(node, Pattern)
    }
    slots = {
        name_of(path): _Slot(
            variable.get_value(),
            required=isinstance(variable, nnx.Param | nnx.BatchStat),
            kernel=path[-1] == "kernel",
            layer=nodes.get(path[:-1]),
        )
        for path, variable in variables.items()
    }
    kernels = {(*path, "kernel"): node for path, node in nodes.items() if isinstance(node, SparseLayer)}
    slots |= {name_of(path): _Slot(layer.matrix, kernel=True, layer=layer) for path, layer in kernels.items()}
    filled = fill(slots)
    for path, layer in kernels.items():
        layer._store(filled.pop(name_of(path)))
    matrices = {}
    for path, variable in variables.items():
        if isinstance(leaf := filled.get(name_of(path)), SparseMatrix) and not is_matrix(
            variable.get_value()
        ):
            matrices[id(variable)] = leaf
        elif leaf is not None:
            variable.set_value(leaf)
    return with_twins(model, matrices)


def _fill(slots: dict[str, _Slot], weights: list[Named], rename: Rename) -> dict[str, Any]:
    paths = Paths(slots)
    sources: dict[str, dict[int | None, Named]] = {}
    left_over, problems = {}, []
    for weight in weights:
        target = rename(weight.name)
        if target is None:
            continue
        wanted, index = (target, None) if isinstance(target, str) else target
        if not (found := paths.destinations(wanted, weight)):
            left_over[weight.name] = wanted
        for path, part in found.items():
            if (earlier := sources.setdefault(path, {}).setdefault(index, part)) is not part:
                problems.append(f"{earlier.name!r} and {weight.name!r} both go to {path!r}")
    missing = [path for path, slot in slots.items() if slot.required and path not in sources]
    for name, wanted in left_over.items():
        near = difflib.get_close_matches(wanted.replace(".", "/"), missing, n=1, cutoff=0.4)
        problems.append(f"{name!r} is left over" + "".join(f" (is it {path!r}?)" for path in near))
    problems += [f"{path!r} is missing" for path in missing]

    filled = {}
    for path, parts in sources.items():
        try:
            filled[path] = _assemble(path, slots[path], parts)
        except ValueError as error:
            problems.append(str(error))
    if problems:
        raise ValueError(
            "to_flax: the weights do not fit the model. Use rename= for names that differ.\n  "
            + "\n  ".join(problems)
        )
    return filled


def _assemble(path: str, slot: _Slot, parts: dict[int | None, Named]) -> Any:
    """One leaf, from a whole weight (index None) or from each layer of a stack."""
    shape = tuple(getattr(slot.like, "shape", ()))
    if set(parts) == {None}:
        leaf = _convert(path, slot, shape, parts[None])
    elif shape and set(parts) == set(range(shape[0])):
        layers = [_convert(path, slot, shape[1:], parts[i]) for i in range(shape[0])]
        if len(set(map(is_matrix, layers))) > 1:
            raise ValueError(
                f"{path!r} would stack sparse and dense layers. Pass their to_dense(), or load with compress=False."
            )
        leaf = _stacked(layers) if is_matrix(layers[0]) else jnp.stack(layers)
    else:
        raise ValueError(
            f"{path!r} of shape {shape} got the layers {list(parts)}, not one for each index of its first axis"
        )
    if is_matrix(leaf) and not is_matrix(slot.like):
        return place_matrix(as_kernel(leaf), slot.like)
    placed = list(map(place_like, jax.tree.leaves(leaf), jax.tree.leaves(slot.like)))
    return jax.tree.unflatten(jax.tree.structure(leaf), placed)


def _stacked(layers: list[Any]) -> SparseMatrix:
    """Each layer of a checkpoint has its own smallest format, and a stack needs one that holds them all."""
    if all(layer.pattern.is_like(layers[0].pattern) for layer in layers):
        return stack(layers)
    formats = {layer.pattern.format for layer in layers}
    options: dict[str, Any] = {"format": "2:4" if "semi" in formats else "csc"}
    if formats == {"block"}:
        sides = zip(*(layer.block_shape for layer in layers), strict=True)
        options = {"format": "block", "block_shape": tuple(math.gcd(*side) for side in sides)}
    try:
        alike = [asarray(layer, **options) for layer in layers]
    except ValueError:  # not all are 2:4
        alike = [asarray(layer, "csc") for layer in layers]
    return stack(with_kernel_shape(layer, layers[0].kernel_shape) for layer in alike)


def _convert(path: str, slot: _Slot, shape: tuple[int, ...], source: Named) -> Any:
    name, weight, like = source.name, source.read(), slot.like
    dtype = like.dtype if hasattr(like, "dtype") else jnp.result_type(like)
    if slot.kernel and jnp.issubdtype(weight.dtype, jnp.integer) and jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"{name!r} is {weight.dtype}, so it is quantised and {path!r} would lack its scale")
    if slot.kernel:
        weight = flax_layouts.kernel(weight, source.from_torch, shape, like, slot.layer)
    elif is_matrix(weight) and not is_matrix(like):
        weight = weight.to_dense()  # an embedding, say
    elif path.rpartition("/")[2] == "bias" and weight.shape == (math.prod(shape),):
        weight = weight.reshape(shape)  # into heads
    headed = is_matrix(weight) and weight.kernel_shape and (*weight.shape[:-2], *weight.kernel_shape)
    if shape not in (weight.shape, headed):
        raise ValueError(f"{name!r} gives shape {weight.shape}, but {path!r} needs {shape}")
    if is_matrix(weight) and not (is_matrix(like) or slot.layer is None or has_twin(slot.layer)):
        raise ValueError(
            f"{name!r} is sparse, but the {type(slot.layer).__name__} that holds {path!r} needs a dense one. "
            "Pass its to_dense(), or load with compress=False."
        )
    try:
        if is_matrix(like):
            return conform(recompressed(weight, like) if is_matrix(weight) else weight, like)
        if is_matrix(weight):
            return with_kernel_shape(as_kernel(weight), weight.kernel_shape).astype(dtype)
        return weight.astype(dtype)
    except ValueError as error:
        advice = " Pass its to_dense()." * (is_matrix(weight) and not is_matrix(like))
        raise ValueError(
            f"{name!r}, as [in, out], does not fit {path!r}: {str(error).rstrip('.')}.{advice}"
        ) from None
