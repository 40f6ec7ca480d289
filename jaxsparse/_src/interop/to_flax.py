"""Fills a Flax model with named weights."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from flax.core import meta

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.layers.nnx import Pattern, SparseLayer, sparse_twin
from jaxsparse._src.ops.conform import as_kernel, conform
from jaxsparse._src.ops.trees import is_fixed, is_matrix, merge, split, stack

Rename = Callable[[str], str | tuple[str, int] | None]

# What Flax calls torch's leaves.
_LEAF_NAMES = {"weight": ("kernel", "embedding", "scale"), "running_mean": ("mean",), "running_var": ("var",)}


@dataclasses.dataclass(frozen=True)
class _Slot:
    """A leaf to fill. `like` is an array or a matrix, real or abstract."""

    like: Any
    required: bool = True
    stock_kernel: bool = False  # it takes a sparse weight as it comes


def to_flax(weights: Mapping[str, Any], like: Any, *, rename: Rename | None = None) -> Any:
    """Returns a new NNX model, or new Linen variables, like `like` and filled with `weights`.

    `layers.0.fc.weight` goes to `layers/0/fc` or `layers_0/fc`, as its `kernel` (transposed), `embedding` or
    `scale`. Each leaf takes the format, dtype and sharding that it has in `like`. A sparse weight for a stock
    layer stays sparse: an `nnx.Linear` is replaced by a sparse layer, and an `nn.Dense` then needs
    `jaxsparse.intercept()`.

    Args:
        weights: Torch names, as from `load_torch`, or a nested Flax tree; dense or sparse.
        like: An NNX model or Linen variables, real or from `eval_shape`. It is not changed.
        rename: Maps a weight's name to a "/"-joined path (without `params/`), to `(path, index)` for one layer
            of a stack, or to None to skip it.

    Raises:
        ValueError: Lists everything that is missing, left over, of the wrong shape or not 2:4.
    """
    fill = _fill_nnx if isinstance(like, nnx.Module) else _fill_linen
    return fill(like, lambda slots: _fill(slots, _named(weights), rename or (lambda name: name)))


Filler = Callable[[dict[str, _Slot]], dict[str, Any]]


def _join(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def _is_variables(tree: Mapping[str, Any]) -> bool:
    """Whether it holds Linen's collections. A model of quantised layers may have no "params"."""
    return any(isinstance(tree.get(collection), Mapping) for collection in ("params", "sparsity"))


def _fill_linen(like: Any, fill: Filler) -> dict[str, Any]:
    if not isinstance(like, Mapping):
        raise TypeError(f"to_flax: like must be an NNX module or Linen variables, not {describe(like)}")
    collections = like if _is_variables(like) else {"params": like}
    boxes = traverse_util.flatten_dict(dict(collections))
    flat = {
        path: box.unbox(apply_constraint=False) if isinstance(box, meta.Partitioned) else box
        for path, box in boxes.items()
    }
    slots = {}
    for (collection, *path), leaf in flat.items():
        if is_fixed(fixed := flat.get(("sparsity", *path))):
            slots[_join(tuple(path))] = _Slot(merge(flat.get(("params", *path)), fixed), stock_kernel=True)
        elif collection != "sparsity":
            required = collection in ("params", "batch_stats")
            slots[_join(tuple(path))] = _Slot(leaf, required, stock_kernel=path[-1] == "kernel")
    filled = fill(slots)
    for key, box in boxes.items():
        leaf = filled.get(_join(key[1:]))
        if leaf is not None and ("sparsity", *key[1:]) in flat:
            leaf = split(leaf)[key[0] == "sparsity"]
        if leaf is not None:
            boxes[key] = box.replace_boxed(leaf) if isinstance(box, meta.AxisMetadata) else leaf
    variables = traverse_util.unflatten_dict(boxes)
    return variables if _is_variables(like) else variables.get("params", {})


def _fill_nnx(like: nnx.Module, fill: Filler) -> nnx.Module:
    model = nnx.clone(like)
    nodes = dict(nnx.iter_graph(model))
    variables = {
        path: node
        for path, node in nodes.items()
        if isinstance(node, nnx.Variable) and not isinstance(node, Pattern)
    }
    slots = {
        _join(path): _Slot(
            variable.get_value(), isinstance(variable, nnx.Param | nnx.BatchStat), path[-1] == "kernel"
        )
        for path, variable in variables.items()
    }
    kernels = {(*path, "kernel"): node for path, node in nodes.items() if isinstance(node, SparseLayer)}
    slots |= {_join(path): _Slot(layer.matrix, stock_kernel=True) for path, layer in kernels.items()}
    filled = fill(slots)
    for path, layer in kernels.items():
        layer._store(filled.pop(_join(path)))
    twins = {}
    for path, variable in variables.items():
        layer, leaf = nodes[path[:-1]], filled.get(_join(path))
        if isinstance(leaf, SparseMatrix):
            if type(layer) is not nnx.Linear:
                raise ValueError(
                    f"to_flax: the weight for {_join(path)!r} is sparse, but {type(layer).__name__} needs a dense "
                    "one. Pass its to_dense(), or load with compress=False."
                )
            twins[path[:-1]] = sparse_twin(layer, leaf)
        elif leaf is not None:
            variable.set_value(leaf)
    by_kernel = {id(nodes[path].kernel): twin for path, twin in twins.items()}
    return nnx.recursive_map(
        lambda _, node: by_kernel.get(id(node.kernel), node) if type(node) is nnx.Linear else node, model
    )


def _named(weights: Mapping[str, Any]) -> dict[str, tuple[Any, bool]]:
    """Each weight by its name, with whether it is laid out as in torch."""
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"to_flax: weights must be a mapping, such as load_torch returns, not {describe(weights)}"
        )
    trees = [weights]
    if _is_variables(weights):
        variables = meta.unbox(weights)
        trees = [
            merge(variables.get("params", {}), variables.get("sparsity")),
            variables.get("batch_stats", {}),
        ]
    leaves = {path: leaf for tree in trees for path, leaf in traverse_util.flatten_dict(dict(tree)).items()}
    return {
        _join(path): (
            leaf,
            trees[0] is weights and len(path) == 1 and not re.search(r"(^|[./])kernel$", path[0]),
        )
        for path, leaf in leaves.items()
        if not str(path[-1]).endswith("num_batches_tracked")
    }


def _unnumbered(path: str) -> str:
    """Spells Linen's `layers_0/` as NNX and torch do."""
    return re.sub(r"_(\d+)(?=/)", r"/\1", path)


def _find(name: str, paths: Mapping[str, str]) -> str | None:
    """`paths` maps each path, in both spellings, to itself."""
    *parents, leaf = re.split(r"[./]", name)
    spellings = [name, *("/".join([*parents, last]) for last in (leaf, *_LEAF_NAMES.get(leaf, ())))]
    return next((paths[path] for path in (*spellings, *map(_unnumbered, spellings)) if path in paths), None)


def _fill(slots: dict[str, _Slot], weights: dict[str, tuple[Any, bool]], rename: Rename) -> dict[str, Any]:
    paths = {_unnumbered(path): path for path in slots} | {path: path for path in slots}
    sources: dict[str, dict[int | None, str]] = {}
    left_over, problems = {}, []
    for name in weights:
        target = rename(name)
        if target is None:
            continue
        wanted, index = (target, None) if isinstance(target, str) else target
        if (path := _find(wanted, paths)) is None:
            left_over[name] = wanted
        elif (earlier := sources.setdefault(path, {}).setdefault(index, name)) != name:
            problems.append(f"{earlier!r} and {name!r} both go to {path!r}")
    missing = [path for path, slot in slots.items() if slot.required and path not in sources]
    for name, wanted in left_over.items():
        near = difflib.get_close_matches(wanted.replace(".", "/"), missing, n=1, cutoff=0.4)
        problems.append(f"{name!r} is left over" + "".join(f" (is it {path!r}?)" for path in near))
    problems += [f"{path!r} is missing" for path in missing]

    filled = {}
    for path, names in sources.items():
        try:
            filled[path] = _assemble(
                path, slots[path], {index: (name, *weights[name]) for index, name in names.items()}
            )
        except ValueError as error:
            problems.append(str(error))
    if problems:
        raise ValueError(
            "to_flax: the weights do not fit the model. Use rename= for names that differ.\n  "
            + "\n  ".join(problems)
        )
    return filled


def _assemble(path: str, slot: _Slot, parts: dict[int | None, tuple[str, Any, bool]]) -> Any:
    """One leaf, from a whole weight (index None) or from each layer of a stack."""
    shape = tuple(slot.like.shape)
    if set(parts) == {None}:
        leaf = _convert(path, slot, shape, *parts[None])
    elif shape and set(parts) == set(range(shape[0])):
        layers = [_convert(path, slot, shape[1:], *parts[i]) for i in range(shape[0])]
        if len(set(map(is_matrix, layers))) > 1:
            raise ValueError(f"{path!r} would stack sparse and dense layers. Load with compress=False.")
        leaf = stack(layers) if is_matrix(layers[0]) else jnp.stack(layers)
    else:
        raise ValueError(
            f"{path!r} of shape {shape} got the layers {list(parts)}, not one for each index of its first axis"
        )
    likes = jax.tree.leaves(slot.like)
    if is_matrix(leaf) and not is_matrix(slot.like):
        leaf = as_kernel(leaf)
        shards = leaf.pattern.shards_like_dense and not is_fixed(leaf)
        likes = [slot.like if shards else _replicated(slot.like)] * len(jax.tree.leaves(leaf))
    placed = list(map(_place, jax.tree.leaves(leaf), likes))
    return jax.tree.unflatten(jax.tree.structure(leaf), placed)


def _convert(path: str, slot: _Slot, shape: tuple[int, ...], name: str, weight: Any, from_torch: bool) -> Any:
    weight = weight if is_matrix(weight) else jnp.asarray(weight)
    if from_torch and path.rpartition("/")[2] == "kernel":
        if weight.ndim != 2:
            raise ValueError(
                f"{name!r} is {describe(weight)}, and only a linear layer's weight can become a kernel"
            )
        weight = weight.mT
    if weight.shape != shape:
        raise ValueError(f"{name!r} gives shape {weight.shape}, but {path!r} needs {shape}")
    if (
        jnp.issubdtype(weight.dtype, jnp.integer)
        and jnp.issubdtype(slot.like.dtype, jnp.floating)
        and slot.stock_kernel
    ):
        raise ValueError(f"{name!r} is {weight.dtype}, so it is quantised and {path!r} would lack its scale")
    if is_matrix(weight) and not (slot.stock_kernel or is_matrix(slot.like)):
        weight = weight.to_dense()  # an embedding, say
    try:
        if is_matrix(slot.like):
            return conform(weight, slot.like)
        return (as_kernel(weight) if is_matrix(weight) else weight).astype(slot.like.dtype)
    except ValueError as error:
        advice = " Pass its to_dense()." * is_matrix(weight)
        raise ValueError(
            f"{name!r}, as [in, out], does not fit {path!r}: {str(error).rstrip('.')}.{advice}"
        ) from None


def _replicated(like: Any) -> Any:
    """For leaves that the dense kernel's sharding does not suit."""
    sharding = getattr(like, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        return like
    return jax.ShapeDtypeStruct((), like.dtype, sharding=sharding.update(spec=jax.P()))


def _place(array: jax.Array, like: Any) -> jax.Array:
    sharding = getattr(like, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and isinstance(sharding.mesh, jax.sharding.AbstractMesh):
        sharding = None if sharding.mesh.empty else sharding.spec  # on the mesh in use
    return (
        array if sharding is None or not getattr(like, "committed", True) else jax.device_put(array, sharding)
    )
