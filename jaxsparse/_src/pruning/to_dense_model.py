"""Undoing `reformat_model`."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from jaxsparse._src.flax.annotations import dense_box
from jaxsparse._src.flax.boxes import is_box, unboxed
from jaxsparse._src.flax.copying import unshared
from jaxsparse._src.flax.holders import MatrixHolder
from jaxsparse._src.flax.replacements import with_stock_layers
from jaxsparse._src.ops.conform import dense_weight
from jaxsparse._src.ops.panels import with_panels_joined
from jaxsparse._src.ops.placing import place_dense
from jaxsparse._src.ops.trees import is_matrix, merge
from jaxsparse._src.pruning.models import opened
from jaxsparse._src.pruning.nnx_models import NnxModel


def to_dense_model(model: Any) -> Any:
    """Returns a new model with each sparse matrix expanded to the weight that it stands for, zeros included.

    Sparse NNX layers and parameters get back their stock classes. Linen variables lose their "sparsity" collection.
    A quantised matrix is multiplied out. What was shared stays shared, and shardings are kept.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> sparse = jaxsparse.reformat_model(jaxsparse.prune_model({"w": jnp.arange(128.0).reshape(64, 2)}))
        >>> jaxsparse.to_dense_model(sparse)["w"][:4, 0].tolist()
        [0.0, 0.0, 4.0, 6.0]
    """
    made: dict[Any, tuple[Any, jax.Array]] = {}

    def expanded(matrix: Any) -> jax.Array:
        if (key := (jax.tree.structure(matrix), *map(id, jax.tree.leaves(matrix)))) not in made:
            made[key] = matrix, place_dense(dense_weight(matrix), matrix)
        return made[key][1]

    def dense(node: Any) -> Any:
        if not is_matrix(node):
            return node
        matrix = unboxed(node)
        box = dense_box(node, matrix)
        return box.replace_boxed(expanded(matrix)) if is_box(box) else expanded(matrix)

    if not isinstance(opened(model, "to_dense_model"), NnxModel):
        return unshared(jax.tree.map(dense, with_panels_joined(_merged(model)), is_leaf=is_matrix), model)
    result = with_stock_layers(nnx.clone(model), expanded)
    for path, node in nnx.iter_graph(result):
        if isinstance(node, MatrixHolder):
            raise ValueError(
                f"to_dense_model: the {type(node).__name__} at {'/'.join(map(str, path))!r} has an activation or code "
                "of its own, so no stock layer can take its place. Read its kernel, which is dense."
            )
        if isinstance(node, nnx.Variable) and is_matrix(node.get_raw_value()):
            node.set_raw_value(expanded(node.get_raw_value()))
    return unshared(result, model)


def _merged(tree: Any) -> Any:
    """Joins the "sparsity" collection of Linen variables to the values in "params", which keep their boxes."""
    if not (isinstance(tree, Mapping) and isinstance(tree.get("sparsity"), Mapping)):
        return tree
    rest = {name: part for name, part in tree.items() if name != "sparsity"}
    return type(tree)(rest | {"params": merge(tree.get("params", {}), tree["sparsity"])})  # type: ignore[call-arg]
