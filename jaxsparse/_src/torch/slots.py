"""The leaves of a Flax model that stand for weights, by the names under which torch's are matched to them."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from flax import nnx, traverse_util

from jaxsparse._src.flax.boxes import unboxed
from jaxsparse._src.flax.holders import MatrixHolder, SparseParam
from jaxsparse._src.flax.variables import Pattern
from jaxsparse._src.io.tree_codec import name_of
from jaxsparse._src.ops.trees import is_fixed, is_matrix, merge
from jaxsparse._src.torch import experts, flax_layouts
from jaxsparse._src.torch.flax_names import REQUIRED_COLLECTIONS, Named, Paths, is_variables

Rename = Callable[[str], str | tuple[str, int] | None]
Layers = Callable[[str], nn.Module | None]


@dataclasses.dataclass(frozen=True)
class Slot:
    """`like` is an array or a matrix, real or abstract."""

    like: Any
    required: bool = True
    kernel: bool = False
    layer: Any = None  # that owns it, in NNX
    alias: str | None = None  # another name for it, unless a leaf has that one
    holder: Any = None  # its NNX variable, or the module that has one for each of its leaves
    flips: bool | None = (
        None  # set for a stack of experts: whether it holds the transposes of torch's weights
    )

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the dense weight."""
        return self.like.weight_shape if is_matrix(self.like) else jnp.shape(self.like)

    def layer_for(
        self, weight: Any, name: str, path: str, shape: tuple[int, ...], layers: Layers | None
    ) -> Any:
        """Returns a layer that says how a weight of torch's is laid out as this kernel, if one is needed."""
        if self.layer is not None or weight.ndim <= 2:
            return self.layer
        stated = layers and layers(path)
        if stated is not None and not isinstance(stated, nn.Module):
            raise TypeError(
                f"layers must give a Linen layer, such as nn.Conv(8, (3, 3)), not {stated!r} for {path!r}"
            )
        return stated or flax_layouts.linen_layer(weight, name, path, shape, self.like)


def paths_of(slots: Mapping[str, Slot]) -> Paths:
    return Paths(
        {slot.alias: path for path, slot in slots.items() if slot.alias} | {path: path for path in slots}
    )


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a weight, or a part of one, goes."""

    path: str
    index: tuple[int, ...]  # along the first axes of a stack
    slot: Slot
    part: Named
    # For experts whose orientation only shapes can tell: "copy" if the name is the leaf's own, and else "guess".
    by_shape: str | None = None

    def flipping(self, flips: bool) -> "Place":
        return dataclasses.replace(self, slot=dataclasses.replace(self.slot, flips=flips))


def places_of(
    target: str | tuple[str, int], weight: Named, paths: Paths, slots: Mapping[str, Slot]
) -> list[Place]:
    """Takes what `rename` has made of a weight's name. Pass all of the results to `settled`."""
    index: tuple[int, ...]
    wanted, index = (target, ()) if isinstance(target, str) else (target[0], target[1:])
    found = [
        Place(path, index, slots[path], part) for path, part in paths.destinations(wanted, weight).items()
    ]
    if "experts" not in wanted or len(found) > 1:
        return found
    value, is_linear, expert = weight.read(), True, experts.numbered(wanted)
    if not weight.from_torch:
        is_stack = is_matrix(value) and experts.is_fused(wanted, value)
        return [place.flipping(False) if is_stack and not place.slot.kernel else place for place in found]
    if expert and not found:
        wanted, index = expert[0], (*index, expert[1])
        spellings = [wanted, wanted.removesuffix(".weight")]
    elif experts.is_fused(wanted, value):
        spellings, is_linear = [wanted, f"{wanted}.kernel"], bool(found)
    else:
        return found
    if (
        path := next((path for name in spellings for path in paths.destinations(name, weight)), None)
    ) is None:
        return []
    place = Place(path, index, slots[path], weight)
    if value.ndim < 2:
        return [place]
    if is_linear and place.slot.kernel:
        return [place.flipping(True)]
    place = dataclasses.replace(place, by_shape="copy" if found else "guess")
    is_square = value.shape[-2] == value.shape[-1]
    return [place if is_square else place.flipping(value.shape[-2:] != place.slot.shape[-2:])]


def settled(places: Sequence[Place], caller: str) -> list[Place]:
    """Orients square experts as the other stacks of their mixture are, or raises `ValueError`."""
    known = collections.defaultdict(set)
    for place in places:
        if place.by_shape and place.slot.flips is not None:
            known[experts.mixture_of(place.path)].add(place.slot.flips)

    def settle(place: Place) -> Place:
        flips = known[experts.mixture_of(place.path)] or ({False} if place.by_shape == "copy" else set())
        if len(flips) != 1:
            raise ValueError(
                f"{caller}: {place.part.name!r} is square, so the shapes do not say whether {place.path!r} holds it or "
                "its transpose. In its place, pass the whole stack under the model's own nested keys, laid out as "
                "the model has it."
            )
        return place.flipping(*flips)

    return [settle(place) if place.by_shape and place.slot.flips is None else place for place in places]


def nnx_slots(model: nnx.Module) -> dict[str, Slot]:
    nodes, slots = dict(nnx.iter_graph(model)), {}
    held = {id(node._stored) for node in nodes.values() if isinstance(node, MatrixHolder)}
    for path, node in nodes.items():
        if isinstance(node, nnx.Variable) and not isinstance(node, Pattern) and id(node) not in held:
            value, required = node.get_value(), isinstance(node, nnx.Param | nnx.BatchStat)
        elif isinstance(node, MatrixHolder):
            value, required = node.matrix, True
            path = path if isinstance(node, SparseParam) else (*path, "kernel")
        else:
            continue
        slots[name_of(path)] = Slot(value, required, path[-1] == "kernel", nodes.get(path[:-1]), holder=node)
    return slots


class LinenLeaves:
    """Linen variables, or a nested dictionary that stands for their "params"."""

    def __init__(self, tree: Mapping[Any, Any]) -> None:
        self.boxes = traverse_util.flatten_dict(dict(tree if is_variables(tree) else {"params": tree}))

    def name(self, collection: str, *path: Any) -> str:
        """Other collections may repeat the paths of the parameters, so their leaves are named in full."""
        shadowed = collection == "batch_stats" and ("params", *path) in self.boxes
        bare = collection in (*REQUIRED_COLLECTIONS, "sparsity") and not shadowed
        return name_of(path if bare else (collection, *path))

    def slots(self) -> dict[str, Slot]:
        flat, slots = {path: unboxed(box) for path, box in self.boxes.items()}, {}
        for (collection, *path), leaf in flat.items():
            name = self.name(collection, *path)
            if collection in ("params", "sparsity") and is_fixed(fixed := flat.get(("sparsity", *path))):
                slots[name] = Slot(merge(flat.get(("params", *path)), fixed), kernel=True)
            elif collection != "sparsity":
                required = collection in REQUIRED_COLLECTIONS
                slots[name] = Slot(leaf, required, path[-1] == "kernel", alias=name_of(tuple(path)))
        return slots
