"""Validates each concrete pattern once, when it is first used.

A traced pattern cannot be validated. Kernels test a sample of it instead, and give NaN if that is broken.
"""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.residence import is_readable

# The leaves of valid patterns. An entry goes when its leaf does, so an `id` that is used again matches nothing.
_VALID: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()

_CAUSE = (
    "Arithmetic on every leaf of a tree, as in jax.tree.map or psum, changes its patterns too. "
    "Use the matrix's own operators, or jaxsparse.split on the tree."
)


def _entries(pattern: Pattern) -> dict[Any, Any]:
    """Returns the pattern's entries in `_VALID`, or none if its leaves cannot be read here."""
    leaves = jax.tree.leaves(pattern)
    if not all(map(is_readable, leaves)):
        return {}
    key = *map(id, leaves), pattern.sizes
    return {(i, key): leaf for i, leaf in enumerate(leaves)}


def trust(pattern: Pattern) -> None:
    """Records that a constructor has just made this pattern, so that it needs no validation."""
    _VALID.update(_entries(pattern))


def ensure_valid(pattern: Pattern, *operands: Any) -> bool:
    """Raises `ValueError` if the pattern is concrete and corrupt. Returns whether it is known to be valid.

    A pattern that carries the mark of bad traced input passes if a result can show that as NaN, because one of the
    `operands`, which are arrays, dtypes or None, is inexact.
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
    elif not any(each is not None and jnp.issubdtype(jnp.result_type(each), np.inexact) for each in operands):
        on_host.validate()
    return unmarked is on_host
