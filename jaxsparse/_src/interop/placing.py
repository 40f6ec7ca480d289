"""Puts an array where the one that it replaces was."""

from typing import Any

import jax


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
