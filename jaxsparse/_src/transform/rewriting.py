"""Calls a function of dense arrays with sparse matrices in their place."""

from collections.abc import Callable
from typing import Any

import jax

from jaxsparse._src.ops.panels import Panels
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.transform import matrix_views
from jaxsparse._src.transform.rerouter import Rerouter
from jaxsparse._src.transform.static_leaves import hidden, revealed
from jaxsparse._src.transform.views import View, joined


def rerouted(fn: Callable[[Any], Any], tree: Any, name: Callable[[Any], str]) -> Any:
    """Returns `fn(tree)`, under `jit`. `name(path)` names a weight. One that `fn` returns untouched stays a matrix.

    `Panels` stay as they are, since only code that knows them can use them.
    """
    paths, structure = jax.tree.flatten_with_path(
        tree, is_leaf=lambda node: is_matrix(node) or isinstance(node, Panels)
    )
    matrices = {i: leaf for i, (_, leaf) in enumerate(paths) if is_matrix(leaf)}
    if not matrices:
        return fn(tree)

    def of_weights(*weights: Any) -> Any:
        given = dict(zip(matrices, weights, strict=True))
        return hidden(
            fn(jax.tree.unflatten(structure, (given.get(i, leaf) for i, (_, leaf) in enumerate(paths))))
        )

    views = [
        matrix_views.view_of(matrix, repr(name(paths[i][0]))) if 0 not in matrix.shape else matrix.to_dense()
        for i, matrix in matrices.items()
    ]
    stand_ins = [matrix_views.stand_in(view) if isinstance(view, View) else view for view in views]
    jaxpr, shapes = jax.make_jaxpr(of_weights, return_shape=True)(*stand_ins)
    rerouter, untouched = Rerouter(), dict(zip(map(_identity, views), matrices.values(), strict=True))
    results = [untouched.get(_identity(result), result) for result in rerouter.run(jaxpr, views)]
    return revealed(
        jax.tree.unflatten(
            jax.tree.structure(shapes), rerouter.dense(results, jaxpr.jaxpr.outvars, "a result")
        )
    )


def _identity(value: Any) -> Any:
    """Is equal for views that show the same, as a weight does after NNX's `scan` has moved an axis there and back."""
    if not isinstance(value, View):
        return id(value)
    return (
        id(value.source),
        *map(joined, value.dims),
        value.starts,
        *map(id, value.offsets),
        value.casts,
        id(value.picks),
    )
