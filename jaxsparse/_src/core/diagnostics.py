"""How jaxsparse says that something is wrong or slow."""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class SparseEfficiencyWarning(UserWarning):
    """A product gives the right answer by a slow route, and a change would make it fast."""


@functools.cache
def warn_slow(message: str) -> None:
    """Warns once in the life of the process."""
    warnings.warn(message, SparseEfficiencyWarning, stacklevel=1)


def describe(array: Any) -> str:
    """Describes anything with a shape and a dtype as in `float32[3,4]`, and anything else by its class."""
    if not hasattr(array, "shape") or not hasattr(array, "dtype"):
        return type(array).__name__
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def first_true(flags: jax.Array | np.ndarray) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(np.asarray(flags)), flags.shape))


def in_matrix(batch_index: Sequence[int]) -> str:
    """Returns the words that place a fault in one matrix of a stack."""
    return f" of matrix {list(batch_index)}" if batch_index else ""


def is_traced(*arrays: Any) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def eagerly(*trees: Any) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which work on these trees runs at once, even inside `jit`, unless a leaf is traced.

    Unlike `jax.ensure_compile_time_eval`, it does not break up the jitted functions that it calls. Nothing runs at
    once inside `shard_map`, which could not take the results in.
    """
    staged = is_traced(*jax.tree.leaves(trees)) or jax.sharding.get_abstract_mesh().manual_axes
    return contextlib.nullcontext() if staged else jax.core.eval_context()


def poison(values: jax.Array, bad: jax.Array, unchecked: str) -> jax.Array:
    """Makes `values` NaN where a check on traced data failed, since nothing can be raised there.

    It multiplies, because a `where` would leave a silent zero in the gradient.
    """
    if not jnp.issubdtype(values.dtype, jnp.inexact):
        raise TypeError(
            f"{unchecked} while tracing, and {values.dtype} has no NaN to mark a failure with. "
            "Do this outside jit and vmap, or in a float dtype."
        )
    return values * jnp.where(bad, jnp.nan, 1).astype(values.dtype)


def spoil(array: jax.Array, bad: jax.Array) -> jax.Array:
    """Makes a float array NaN where `bad`, whose dimensions start its own. The other elements keep their bits."""
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return array
    bad = jnp.expand_dims(bad, range(bad.ndim, array.ndim))
    return jnp.where(bad, poison(array, bad, ""), array)


def poison_matrices(values: jax.Array, bad: jax.Array, unchecked: str) -> jax.Array:
    """Makes NaN of each matrix in which a check failed. The dimensions of `bad` start those of `values`."""
    return poison(values, jnp.expand_dims(bad, range(bad.ndim, values.ndim)), unchecked)
