"""The public `shardings`, which takes any tree, including Linen variables with their boxes."""

from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.flax.boxes import unboxed
from jaxsparse._src.ops.panels import Panels
from jaxsparse._src.ops.shardings import leaf_shardings
from jaxsparse._src.ops.trees import is_matrix, merge, path_name, split


def shardings(tree: Any, logical: Any) -> Any:
    """Returns a sharding for each leaf of `tree`, for `jax.device_put`, `jit` or a checkpoint's target.

    A leaf is replicated along a dimension that its axes do not divide. Block, bitmap and CSR matrices are sharded
    only along batch dimensions, unless they are held in `Panels`.

    Args:
        tree: Matrices and arrays, real or abstract. Or Linen variables with a "sparsity" collection.
        logical: The same tree or a prefix of it, with the `NamedSharding` or `PartitionSpec` that each array would
            have if it were dense. For Linen variables it leaves "sparsity" out.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxsparse
        >>> w = jaxsparse.quantize(jaxsparse.prune(jnp.ones((256, 64))), jnp.int8)
        >>> mesh = jax.sharding.AbstractMesh((2, 4), ("data", "model"))
        >>> each = jaxsparse.shardings(w, jax.NamedSharding(mesh, jax.P("data", "model")))
        >>> tuple(each.values.spec), tuple(each.scale.spec)
        (('data', 'model'), (None, 'model'))
    """
    if _has(tree, "params") and _has(tree, "sparsity") and not _has(logical, "sparsity"):
        rest = {name: part for name, part in tree.items() if name != "sparsity"}
        rest["params"] = merge(unboxed(tree["params"]), unboxed(tree["sparsity"]))
        result = shardings(rest, dict(logical) if isinstance(logical, Mapping) else logical)
        result["params"], result["sparsity"] = split(result["params"])
        return type(tree)(result)

    def spread(path: tuple[Any, ...], sharding: Any, subtree: Any) -> Any:
        return jax.tree.map_with_path(
            lambda rest, node: _of_node(node, sharding, path_name((*path, *rest))), subtree, is_leaf=_is_unit
        )

    return jax.tree.map_with_path(spread, logical, tree, is_leaf=lambda node: node is None)


def _has(tree: Any, collection: str) -> bool:
    return isinstance(tree, Mapping) and collection in tree


def _is_unit(node: Any) -> bool:
    return isinstance(node, SparseMatrix | Pattern) or (isinstance(node, Panels) and is_matrix(node.parts))


def _of_node(node: Any, sharding: Any, name: str) -> Any:
    if not isinstance(sharding, jax.sharding.Sharding | PartitionSpec | None):
        raise TypeError(f"shardings: {name!r} needs a NamedSharding or a PartitionSpec, not {sharding!r}")
    if not isinstance(sharding, NamedSharding | PartitionSpec):
        return jax.tree.map(lambda _: sharding, node)
    try:
        return jax.tree.unflatten(jax.tree.structure(node), leaf_shardings(unboxed(node), sharding))
    except ValueError as error:
        raise ValueError(f"shardings: at {name!r}, {error}") from None
