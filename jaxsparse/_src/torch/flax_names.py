"""The names of weights, and the paths in a Flax model that they stand for."""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from flax import nnx, traverse_util
from flax.core import meta

from jaxsparse._src.core.arguments import as_values
from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.flax.holders import SparseParam
from jaxsparse._src.flax.nnx import SparseLayer
from jaxsparse._src.flax.variables import Pattern, holds_stored_values
from jaxsparse._src.io.tree_codec import name_of
from jaxsparse._src.ops.conform import dense_weight
from jaxsparse._src.ops.trees import is_matrix, merge
from jaxsparse._src.torch import flax_layouts

# What Flax calls torch's leaves, and the projections of its attention.
LEAVES = {"weight": ("kernel", "embedding", "scale"), "running_mean": ("mean",), "running_var": ("var",)}
_PROJECTIONS = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "out", "out_proj": "out"}

# The Linen collections that must be filled, and then the collections and NNX variables that belong to one run.
REQUIRED_COLLECTIONS = ("params", "batch_stats")
_PASSING_COLLECTIONS = ("cache", "intermediates", "perturbations")
_NO_BUFFERS = (Pattern, nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation)


class Named(NamedTuple):
    name: str
    read: Callable[[], Any]
    from_torch: bool  # it is laid out as in torch
    optional: bool = False  # it is neither a parameter nor a statistic, and may go nowhere


def is_variables(tree: Mapping[Any, Any]) -> bool:
    """Whether it holds Linen's collections. A model of quantised layers may have no "params"."""
    return any(isinstance(tree.get(collection), Mapping) for collection in ("params", "sparsity"))


def nnx_weights(model: nnx.Module) -> dict[tuple[Any, ...], tuple[Any, Any]]:
    """Maps the path of each parameter and statistic to it and its layer. A sparse layer's variables make one kernel."""
    nodes, weights = dict(nnx.iter_graph(model)), {}
    for path, node in nodes.items():
        if isinstance(node, SparseParam):
            weights[path] = dense_weight(node.matrix), nodes.get(path[:-1])
        elif isinstance(node, nnx.Param | nnx.BatchStat) and not isinstance(
            nodes.get(path[:-1]), SparseParam
        ):
            weights[path] = node.get_value(), nodes.get(path[:-1])
    kernels = {
        (*path, "kernel"): (node.matrix, node)
        for path, node in nodes.items()
        if isinstance(node, SparseLayer)
    }
    return weights | kernels


def in_own_order(matrix: Any) -> Any:
    """Expands a matrix whose axes lie in another order than its weight's, which names alone would not tell."""
    return dense_weight(matrix) if matrix.kernel_axes else matrix


def with_patterns(tree: Mapping[Any, Any]) -> Any:
    """Joins the "sparsity" collection of Linen variables to the values in "params". Other trees stay as they are."""
    if not isinstance(tree.get("sparsity"), Mapping):
        return tree
    rest = {name: collection for name, collection in tree.items() if name != "sparsity"}
    return rest | {"params": merge(meta.unbox(tree.get("params", {})), meta.unbox(tree["sparsity"]))}


def named(weights: Any) -> list[Named]:
    def entry(path: tuple[Any, ...], leaf: Any, from_torch: bool = False, optional: bool = False) -> Named:
        if holds_stored_values(leaf):
            raise TypeError(
                "to_flax takes an NNX model with sparse layers whole, not its state: use nnx.merge first"
            )
        leaf = leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
        return Named(
            name_of(path),
            lambda: in_own_order(leaf) if is_matrix(leaf) else as_values(leaf, "to_flax"),
            from_torch,
            optional,
        )

    def leaves(tree: Any) -> list[tuple[tuple[Any, ...], Any]]:
        flat = traverse_util.flatten_dict(dict(tree))
        return [
            (path, leaf) for path, leaf in flat.items() if not str(path[-1]).endswith("num_batches_tracked")
        ]

    if isinstance(weights, nnx.Module):
        required = nnx_weights(weights)
        buffers = nnx.to_flat_state(nnx.state(weights, nnx.All(nnx.Variable, nnx.Not(_NO_BUFFERS))))
        return [
            *(entry(path, leaf) for path, (leaf, _) in required.items()),
            *(
                entry(path, leaf, optional=True)
                for path, leaf in buffers
                if path not in required and not holds_stored_values(leaf)
            ),
        ]
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"to_flax: weights must be a mapping, such as load_torch returns, or an NNX model, not {describe(weights)}"
        )
    if isinstance(weights, nnx.State):
        return [entry(*pair) for pair in nnx.to_flat_state(nnx.filter_state(weights, nnx.Not(nnx.RngState)))]
    if not is_variables(weights):
        return [entry(path, leaf, _is_torch_name(path)) for path, leaf in leaves(weights)]
    entries = []
    for collection, tree in with_patterns(meta.unbox(weights)).items():
        if collection in REQUIRED_COLLECTIONS:
            entries += [
                entry(path, leaf, "." in str(path[-1]) and _is_torch_name(path))
                for path, leaf in leaves(tree)
            ]
        elif isinstance(tree, Mapping) and collection not in _PASSING_COLLECTIONS:
            entries += [entry((collection, *path), leaf, optional=True) for path, leaf in leaves(tree)]
    return entries


def _is_torch_name(path: tuple[Any, ...]) -> bool:
    """Whether a leaf of a plain mapping is laid out as in torch. Below the top, its name must show that."""
    last = str(path[-1])
    if re.search(r"(^|[./])kernel$", last):
        return False
    return len(path) == 1 or "." in last or last == "weight" or last.endswith("_weight")


def torch_names(paths: Iterable[tuple[Any, ...]]) -> dict[tuple[Any, ...], str]:
    """Gives each path its torch name. If several leaves of a layer would share one, the first in `LEAVES` takes it."""
    layers: dict[tuple[Any, ...], dict[Any, Any]] = collections.defaultdict(dict)
    for *parents, leaf in paths:
        layers[tuple(parents)][leaf] = leaf
    for leaves in layers.values():
        for theirs, ours in LEAVES.items():
            if first := next((leaf for leaf in (theirs, *ours) if leaf in leaves), None):
                leaves[first] = theirs
    return {
        (*parents, leaf): ".".join(map(str, [*parents, name]))
        for parents, leaves in layers.items()
        for leaf, name in leaves.items()
    }


class Paths:
    """The leaves of a model, by any spelling."""

    def __init__(self, aliases: Mapping[str, str]) -> None:
        """Takes `aliases`, which maps each name that a leaf goes by to its path."""
        self._paths = {_unnumbered(alias): path for alias, path in aliases.items()} | dict(aliases)

    def destinations(self, wanted: str, weight: Named) -> dict[str, Named]:
        """Finds where a weight goes, if anywhere. torch's `MultiheadAttention` keeps three weights in one."""
        *parents, leaf = re.split(r"[./]", wanted)
        if path := self._paths.get(wanted) or self._find(parents, leaf):
            # Flax layers that call a parameter "weight" lay it out either way, so only torch's goes to a kernel.
            unknown = leaf == "weight" and not weight.from_torch and path.rpartition("/")[2] == "kernel"
            return {} if unknown else {path: weight}
        if leaf == "value" and parents:  # as Orbax restores an NNX variable
            return self.destinations("/".join(parents), weight)
        if not (match := re.fullmatch(r"(in|q|k|v)_proj_(weight|bias)", leaf)):
            return {}
        if match[1] != "in":
            return {path: weight} if (path := self._find([*parents, f"{match[1]}_proj"], match[2])) else {}

        def third(i: int) -> Any:
            return flax_layouts.third(weight.read(), i, weight.name)

        paths = [self._find([*parents, layer], match[2]) for layer in ("query", "key", "value")]
        parts = {
            path: weight._replace(read=functools.partial(third, i)) for i, path in enumerate(paths) if path
        }
        return parts if len(parts) == 3 else {}

    def _find(self, parents: list[str], leaf: str) -> str | None:
        layers = [
            parents,
            *([*parents[:-1], _PROJECTIONS[last]] for last in parents[-1:] if last in _PROJECTIONS),
        ]
        spellings = ["/".join([*layer, last]) for layer in layers for last in (leaf, *LEAVES.get(leaf, ()))]
        found = (self._paths.get(path) for path in (*spellings, *map(_unnumbered, spellings)))
        return next(filter(None, found), None)


def _unnumbered(path: str) -> str:
    """Spells Linen's `layers_0/` as NNX and torch do."""
    return re.sub(r"_(\d+)(?=/)", r"/\1", path)
