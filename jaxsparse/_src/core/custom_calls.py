"""What every format's custom calls have in common."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.epilogue import ACTIVATIONS, Extras
from jaxsparse._src.core.pattern import Product


def call(
    name: str, results: Sequence[tuple[Sequence[int], Any]], *operands: jax.Array, **attributes: Any
) -> Any:
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in results]
    return jax.ffi.ffi_call(f"jaxsparse_{name}", types)(*operands, **attributes)


def in_runs(leaf: jax.Array, core_ndim: int, batch: tuple[int, ...]) -> jax.Array:
    """Handlers let a run of consecutive matrices share a pattern. Any other sharing is spelled out."""
    own = list(leaf.shape[:-core_ndim])
    while own and own[-1] == 1:
        own.pop()
    return jnp.broadcast_to(leaf, (*batch[: len(own)], *leaf.shape[len(own) :]))


def options(product: Product, extras: Extras) -> dict[str, Any]:
    """`Options` in ffi/common/xla.h."""
    return {
        "activation": np.int32(list(ACTIVATIONS).index(product.activation)),
        "scales": np.int32((extras.scale is not None) + (extras.x_scale is not None)),
        "portable": product.backend == "portable",
    }
