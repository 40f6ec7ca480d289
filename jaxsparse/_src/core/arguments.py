"""Reading the arguments of constructors. `caller` names the constructor in errors."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsparse._src.core.diagnostics import describe, first_true, is_traced
from jaxsparse._src.core.residence import fetched, namespace
from jaxsparse._src.core.sharding import replicate


def as_sizes(sizes: Any, name: str, caller: str, least: int) -> tuple[int, int]:
    try:
        first, second = map(operator.index, sizes)
    except (TypeError, ValueError):
        raise TypeError(f"{caller}: {name} must be two integers, not {sizes!r}") from None
    if not least <= min(first, second) <= max(first, second) < 2**31:
        raise ValueError(f"{caller}: {name} must lie between {least} and 2^31 - 1, not {sizes!r}")
    return first, second


def as_shape(shape: Any, batch: tuple[int, ...], caller: str) -> tuple[int, int]:
    """Reads the shape of one matrix, which may be given after the batch dimensions."""
    if isinstance(shape, tuple | list) and tuple(shape[:-2]) == batch:
        shape = shape[-2:]
    return as_sizes(shape, "shape", caller, least=0)


def as_integer(number: Any, name: str, caller: str) -> int:
    if is_traced(number) or not hasattr(number, "__index__"):
        raise TypeError(f"{caller}: {name} must be a static integer, not {number!r}")
    return operator.index(number)


def as_count(count: Any, name: str, caller: str) -> int:
    if (count := as_integer(count, name, caller)) < 0:
        raise ValueError(f"{caller}: {name} cannot be {count}")
    return count


def as_index(index: Any, name: str, caller: str) -> Any:
    """Reads indices as a tracer or a NumPy array, so that 64-bit ones are checked before JAX would narrow them."""
    index = replicate(jnp.asarray(index), -1) if is_traced(*jax.tree.leaves(index)) else np.asarray(index)
    if index.size and not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"{caller}: {name} must be integers, not {describe(index)}")
    return index


def as_values(values: Any, caller: str) -> jax.Array:
    return jnp.asarray(_unwrapped(values, caller))


def as_host_values(values: Any, caller: str) -> Any:
    """Reads values into NumPy, in the dtype that JAX would give them, unless they are traced or sharded."""
    if is_traced(*jax.tree.leaves(values)):
        return jnp.asarray(values)
    if isinstance(values := _unwrapped(fetched(values), caller), jax.Array):
        return values
    if not jnp.issubdtype(values.dtype, jnp.number) and values.dtype != bool:
        raise TypeError(f"{caller}: values must be numbers, not {describe(values)}")
    with np.errstate(over="ignore"):
        return values.astype(jax.dtypes.canonicalize_dtype(values.dtype.newbyteorder("=")), copy=False)


def _unwrapped(values: Any, caller: str) -> Any:
    """Raises where JAX would silently wrap NumPy's 64-bit integers round."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        dtype = jax.dtypes.canonicalize_dtype(values.dtype.newbyteorder("="))
        if dtype.itemsize < values.dtype.itemsize and (lost := values.astype(dtype) != values).any():
            at = first_true(lost)
            raise ValueError(
                f"{caller}: the value at {list(at)} is {values[at]}, which {dtype} cannot hold. "
                "Set jax_enable_x64, or cast the values to a float."
            )
    return values


def as_mask(mask: ArrayLike, w: jax.Array, caller: str) -> jax.Array:
    mask = (xp := namespace(mask, w)).asarray(mask)
    if mask.ndim < 2 or mask.shape != w.shape[-mask.ndim :]:
        raise ValueError(f"{caller}: the mask {describe(mask)} must have the shape of {describe(w)}")
    return xp.broadcast_to(mask.astype(bool), w.shape)


def is_transposed(axis: int, w: Any, caller: str) -> bool:
    if axis not in (-2, -1, w.ndim - 2, w.ndim - 1):
        raise ValueError(f"{caller}: axis must be one of the last two of {describe(w)}, not {axis}")
    return axis in (-1, w.ndim - 1)
