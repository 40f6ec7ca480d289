"""Tells a cast that only rounds from one that would change a weight."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.diagnostics import is_traced
from jaxsparse._src.ops.trees import is_matrix


def cast_loses_values(weight: Any, dtype: Any) -> bool:
    """Whether a cast would do more than round floats: drop a fraction or an imaginary part, or overflow."""
    if weight.dtype == dtype or is_traced(*jax.tree.leaves(weight)):
        return False
    to_floats = jnp.issubdtype(dtype, jnp.inexact)
    if jnp.issubdtype(weight.dtype, jnp.complexfloating) and not jnp.issubdtype(dtype, jnp.complexfloating):
        return True
    if to_floats and jnp.finfo(dtype).maxexp >= jnp.finfo(jnp.float32).maxexp:
        return False
    values = weight.pattern.cleared(weight._plain().values) if is_matrix(weight) else weight
    cast = values.astype(dtype)
    if to_floats:
        return bool((jnp.isfinite(values) & ~jnp.isfinite(cast)).any())
    return bool(((cast.astype(values.dtype) != values) | ((cast < 0) != (values < 0))).any())
