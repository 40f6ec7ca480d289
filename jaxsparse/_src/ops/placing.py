"""Puts a new array or matrix on the devices that held the one it replaces."""

from typing import Any

import jax

from jaxsparse._src.core.diagnostics import is_traced
from jaxsparse._src.core.format import format_of
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.sharding import count_shards
from jaxsparse._src.ops.panels import in_panels
from jaxsparse._src.ops.shardings import dense_spec, leaf_shardings, matrix_spec
from jaxsparse._src.ops.trees import is_matrix


def replicated(like: Any) -> Any:
    """Returns a replicated stand-in for `like`, for leaves that its sharding does not suit."""
    sharding = getattr(like, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        return like
    return jax.ShapeDtypeStruct((), like.dtype, sharding=sharding.update(spec=jax.P()))


def place_like(array: Any, like: Any) -> jax.Array:
    """Puts an array on the devices of `like`, which may be real or abstract."""
    return _place(array, getattr(like, "sharding", None) if getattr(like, "committed", True) else None)


def _place(array: Any, sharding: Any) -> jax.Array:
    if isinstance(sharding, jax.NamedSharding) and isinstance(sharding.mesh, jax.sharding.AbstractMesh):
        sharding = None if sharding.mesh.empty else sharding.spec  # on the mesh in use
    return jax.device_put(array, sharding)


def place_matrix(matrix: SparseMatrix, old: Any) -> SparseMatrix:
    """Puts a matrix on the devices of the kernel `old`, which may be dense or sparse.

    Where that is sharded along a side which the matrix's leaves cannot follow, the matrix is split into panels.
    """
    like = old.values if is_matrix(old) else old
    sharding = getattr(like, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        return jax.tree.map(lambda leaf: place_like(leaf, like), matrix)
    if is_matrix(old):
        sharding = sharding.update(spec=jax.P(*dense_spec(old, tuple(sharding.spec))))
    matrix = _in_shards(matrix, sharding)
    return jax.tree.map(
        lambda leaf, own: _place(leaf, own if getattr(like, "committed", True) else None),
        matrix,
        jax.tree.unflatten(jax.tree.structure(matrix), leaf_shardings(matrix, sharding)),
    )


def _in_shards(matrix: SparseMatrix, sharding: jax.NamedSharding) -> SparseMatrix:
    """Splits the side that has the most shards, if they are equal and hold whole blocks."""
    if format_of(matrix.pattern).panels is None:
        return matrix
    entries = matrix_spec(matrix.pattern, matrix.shape[:-2], tuple(sharding.spec))[1]
    block = matrix.pattern.arguments().get("block_shape", (1, 1))
    counts = {axis: count_shards(entries[axis], sharding.mesh) for axis in (-1, -2)}
    even = [
        axis for axis, count in counts.items() if count > 1 and not matrix.shape[axis] % (count * block[axis])
    ]
    axis = max(even, key=counts.__getitem__, default=None)
    return matrix if axis is None else in_panels(matrix, counts[axis], axis)


def place_dense(weight: jax.Array, matrix: SparseMatrix) -> jax.Array:
    """Shards the weight that a matrix stands for as the matrix is."""
    sharding = None if is_traced(matrix.values) else getattr(matrix.values, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        return weight
    spec = jax.P(*dense_spec(matrix, tuple(sharding.spec)))
    return _place(weight, *leaf_shardings(weight, sharding.update(spec=spec)))
