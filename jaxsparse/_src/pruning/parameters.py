"""Any model as a list of arrays that `jit` takes, with the paths of those that are parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxsparse._src.ops.trees import path_name
from jaxsparse._src.pruning.tree_models import has_collections, is_whole, value_of
from jaxsparse._src.transform.static_leaves import hidden, revealed


class Flattened:
    """A model's `arrays`, and in `places` the index of each floating-point parameter, by its path.

    Batch statistics, random keys and Flax's other collections are among the arrays, but are no parameters.
    """

    def __init__(self, model: Any) -> None:
        nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module))
        has_modules = any(isinstance(node, nnx.Module) for node in nodes)
        self._graph: Any
        self._graph, tree = nnx.split(model) if has_modules else (None, model)
        self.arrays, self._structure = jax.tree.flatten(hidden(tree))
        self.places: dict[str, int] = {}
        in_collections, place = not has_modules and has_collections(tree), 0
        for keys, node in jax.tree.leaves_with_path(tree, is_leaf=is_whole):
            is_parameter = isinstance(node, nnx.Param) or not (has_modules or isinstance(node, nnx.Variable))
            if is_parameter and _is_float(value_of(node)) and (not in_collections or keys[0].key == "params"):
                self.places[path_name(keys[in_collections:])] = place
            place += len(jax.tree.leaves(hidden(node)))

    def rebuilt(self, arrays: Sequence[Any], parameters: Mapping[str, Any]) -> Any:
        """Returns a model like the given one, of these arrays, with some parameters replaced."""
        replaced = {self.places[path]: value for path, value in parameters.items()}
        leaves = [replaced.get(i, array) for i, array in enumerate(arrays)]
        tree = revealed(jax.tree.unflatten(self._structure, leaves))
        return tree if self._graph is None else nnx.merge(self._graph, tree)


def _is_float(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and jnp.issubdtype(value.dtype, jnp.floating)
