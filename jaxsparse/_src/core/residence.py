"""Work on concrete arrays runs in NumPy, because XLA would compile it anew for each count of entries."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.diagnostics import eagerly

Tree = TypeVar("Tree")
Function = TypeVar("Function", bound=Callable[..., Any])


def on_host(*trees: Any) -> bool:
    """Whether no leaf is an array or a tracer of JAX's."""
    leaves = jax.tree_util.tree_leaves(trees)
    return not any(isinstance(leaf, jax.Array) for leaf in leaves if type(leaf) is not np.ndarray)


def namespace(*trees: Any) -> Any:
    return np if on_host(*trees) else jnp


def host_or_jit(*static: int) -> Callable[[Function], Function]:
    """Jits a function, except when it is called on NumPy's arrays alone. These arguments are static."""

    def decorate(fn: Function) -> Function:
        compiled = jax.jit(fn, static_argnums=static)
        return cast(Function, functools.wraps(fn)(lambda *args: (fn if on_host(args) else compiled)(*args)))

    return decorate


def mapped(fn: Callable[..., Any], *trees: Any) -> Any:
    """Computes `jax.vmap(fn)(*trees)`, by a loop if they are on the host."""
    if not on_host(trees):
        return jax.vmap(fn)(*trees)
    count = len(jax.tree.leaves(trees)[0])
    if not count:
        return jax.tree.map(
            lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(jax.vmap(fn), *trees)
        )
    results = (fn(*jax.tree.map(lambda leaf, i=i: leaf[i], trees)) for i in range(count))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def is_readable(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer):
        return False
    return isinstance(leaf, np.ndarray) or (isinstance(leaf, jax.Array) and leaf.is_fully_addressable)


def fetched(values: Any) -> Any:
    """Brings an array to the host, unless it is traced or lies on several devices."""
    spread = isinstance(values, jax.Array) and (not is_readable(values) or len(values.devices()) > 1)
    return values if spread else np.asarray(values)


def returned(tree: Tree, *sources: Any) -> Tree:
    """Puts NumPy's leaves on the device that a source is committed to, or else on the default one."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = (leaf for leaf in sources if isinstance(leaf, jax.Array) and is_readable(leaf))
    homes = next((array.devices() for array in arrays if array.committed), ())
    with eagerly():
        moved = jax.device_put(
            [leaf for leaf in leaves if on_host(leaf)], *(homes if len(homes) == 1 else ())
        )
    return jax.tree.unflatten(structure, [moved.pop(0) if on_host(leaf) else leaf for leaf in leaves])
