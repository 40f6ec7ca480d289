"""The general linear layers of Flax have features on several axes, and a matrix has them on one."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp


def has_stock_product(layer: Any) -> bool:
    return (
        layer.dot_general in (None, jax.lax.dot_general) and getattr(layer, "dot_general_cls", None) is None
    )


def as_tuple(sizes: int | Iterable[int]) -> tuple[int, ...]:
    return tuple(sizes) if isinstance(sizes, Iterable) else (sizes,)


def joined(inputs: jax.Array, axis: int | Iterable[int]) -> jax.Array:
    """Moves these axes last and merges them into one. Flax pairs them with the kernel's in rising order."""
    axes = sorted(i % jnp.ndim(inputs) for i in as_tuple(axis))
    moved = jnp.moveaxis(inputs, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: -len(axes)], math.prod(moved.shape[-len(axes) :]))
