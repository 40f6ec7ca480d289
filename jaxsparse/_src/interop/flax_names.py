"""The names of weights, and the paths in a Flax model that they stand for."""

import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx, traverse_util
from flax.core import meta

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.interop import flax_layouts
from jaxsparse._src.interop.tree_codec import name_of
from jaxsparse._src.layers.nnx import SparseLayer
from jaxsparse._src.ops.trees import is_matrix, merge

# What Flax calls torch's leaves, and the projections of its attention.
LEAVES = {"weight": ("kernel", "embedding", "scale"), "running_mean": ("mean",), "running_var": ("var",)}
_PROJECTIONS = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "out", "out_proj": "out"}


class Named(NamedTuple):
    name: str
    read: Callable[[], Any]
    from_torch: bool  # it is laid out as in torch


def is_variables(tree: Mapping[Any, Any]) -> bool:
    """Whether it holds Linen's collections. A model of quantised layers may have no "params"."""
    return any(isinstance(tree.get(collection), Mapping) for collection in ("params", "sparsity"))


def nnx_weights(model: nnx.Module) -> dict[tuple[Any, ...], tuple[Any, Any]]:
    """Each parameter and statistic by its path, with its layer. A sparse layer's variables make one kernel."""
    nodes, weights = dict(nnx.iter_graph(model)), {}
    for path, node in nodes.items():
        if isinstance(node, nnx.Param | nnx.BatchStat):
            weights[path] = node.get_value(), nodes.get(path[:-1])
    kernels = {
        (*path, "kernel"): (node.matrix, node)
        for path, node in nodes.items()
        if isinstance(node, SparseLayer)
    }
    return weights | kernels


def named(weights: Any) -> list[Named]:
    def entry(path: tuple[Any, ...], leaf: Any, from_torch: bool = False) -> Named:
        leaf = leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
        return Named(name_of(path), lambda: leaf if is_matrix(leaf) else jnp.asarray(leaf), from_torch)

    if isinstance(weights, nnx.Module):
        return [entry(path, leaf) for path, (leaf, _) in nnx_weights(weights).items()]
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"to_flax: weights must be a mapping, such as load_torch returns, or an NNX model, not {describe(weights)}"
        )
    trees = [weights]
    if isinstance(weights, nnx.State):
        trees = [nnx.to_pure_dict(nnx.filter_state(weights, nnx.Not(nnx.RngState)))]
    elif is_variables(weights):
        variables = meta.unbox(weights)
        trees = [
            merge(variables.get("params", {}), variables.get("sparsity")),
            variables.get("batch_stats", {}),
        ]
    return [
        entry(
            path, leaf, tree is weights and len(path) == 1 and not re.search(r"(^|[./])kernel$", str(path[0]))
        )
        for tree in trees
        for path, leaf in traverse_util.flatten_dict(dict(tree)).items()
        if not str(path[-1]).endswith("num_batches_tracked")
    ]


class Paths:
    """The leaves of a model, by any spelling."""

    def __init__(self, paths: Collection[str]) -> None:
        self._paths = {_unnumbered(path): path for path in paths} | {path: path for path in paths}

    def destinations(self, wanted: str, weight: Named) -> dict[str, Named]:
        """Where a weight goes, if anywhere. torch's `MultiheadAttention` keeps three in one."""
        *parents, leaf = re.split(r"[./]", wanted)
        if path := self._paths.get(wanted) or self._find(parents, leaf):
            return {path: weight}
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
