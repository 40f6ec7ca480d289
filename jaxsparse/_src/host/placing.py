"""Puts an array where the one that it replaces was."""

from typing import Any

import jax

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.ops.quantized import Quantized


def replicated(like: Any) -> Any:
    """For leaves that the sharding of `like` does not suit."""
    sharding = getattr(like, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        return like
    return jax.ShapeDtypeStruct((), like.dtype, sharding=sharding.update(spec=jax.P()))


def place_like(array: Any, like: Any) -> jax.Array:
    """`like` may be real or abstract."""
    sharding = getattr(like, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and isinstance(sharding.mesh, jax.sharding.AbstractMesh):
        sharding = None if sharding.mesh.empty else sharding.spec  # on the mesh in use
    return jax.device_put(array, sharding if getattr(like, "committed", True) else None)


def shards_like_dense(matrix: SparseMatrix) -> bool:
    """Whether every leaf can take the sharding of the dense kernel."""
    return matrix.pattern.shards_like_dense and not isinstance(matrix, Quantized) and not matrix.kernel_shape


def place_matrix(matrix: SparseMatrix, dense: Any) -> SparseMatrix:
    """Where that dense kernel is."""
    like = dense if shards_like_dense(matrix) else replicated(dense)
    return jax.tree.map(lambda leaf: place_like(leaf, like), matrix)
