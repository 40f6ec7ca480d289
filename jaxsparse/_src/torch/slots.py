"""The leaves of a Flax model that stand for weights, by the names under which torch's are matched to them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from flax import linen as nn
from flax import nnx, traverse_util

from jaxsparse._src.flax.boxes import unboxed
from jaxsparse._src.flax.holders import MatrixHolder, SparseParam
from jaxsparse._src.flax.variables import Pattern
from jaxsparse._src.io.tree_codec import name_of
from jaxsparse._src.ops.trees import is_fixed, merge
from jaxsparse._src.torch import flax_layouts
from jaxsparse._src.torch.flax_names import REQUIRED_COLLECTIONS, Paths, is_variables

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
