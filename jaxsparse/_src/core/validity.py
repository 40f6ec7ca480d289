"""Validates each concrete pattern once, when it is first used.

A traced pattern cannot be validated. Kernels test a sample of it instead, and give NaN if that is broken.
"""

import weakref
from typing import Any

import jax
import numpy as np

from jaxsparse._src.core.pattern import Pattern

# The leaves of valid patterns. An entry goes when its leaf does, so an `id` that is used again matches nothing.
_VALID: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()

_CAUSE = (
    "Arithmetic on every leaf of a tree, as in jax.tree.map or psum, changes its patterns too. "
    "Use the matrix's own operators, or jaxsparse.split on the tree."
)


def _is_readable(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer):
        return False
    return isinstance(leaf, np.ndarray) or (isinstance(leaf, jax.Array) and leaf.is_fully_addressable)


def _entries(pattern: Pattern) -> dict[Any, Any]:
    """Returns the pattern's entries in `_VALID`, or none if its leaves cannot be read here."""
    leaves = jax.tree.leaves(pattern)
    if not all(map(_is_readable, leaves)):
        return {}
    key = *map(id, leaves), pattern.sizes
    return {(i, key): leaf for i, leaf in enumerate(leaves)}


def trust(pattern: Pattern) -> None:
    """Records that a constructor has just made this pattern, so that it needs no validation."""
    _VALID.update(_entries(pattern))


def ensure_valid(pattern: Pattern, dtype: Any) -> bool:
    """Raises `ValueError` if the pattern is concrete and corrupt. Returns whether it is known to be valid.

    A pattern that carries the mark of bad traced input passes if results of `dtype` can show that as NaN.
    """
    entries = _entries(pattern)
    if all(_VALID.get(key) is leaf for key, leaf in entries.items()):
        return bool(entries)
    if pattern.problem():  # the caller names this fault better
        return False
    on_host = jax.device_get(pattern)
    unmarked = on_host.unmarked()
    try:
        unmarked.validate_indices()
    except ValueError as error:
        raise ValueError(f"{error}. {_CAUSE}") from None
    if unmarked is on_host:
        _VALID.update(entries)
    elif not jax.numpy.issubdtype(dtype, np.inexact):
        on_host.validate()
    return unmarked is on_host
