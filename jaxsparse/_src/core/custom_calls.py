"""What every format's custom calls have in common."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core import native
from jaxsparse._src.core.epilogue import ACTIVATIONS, EpilogueArgs
from jaxsparse._src.core.kernels import Grouping, Product


def call(
    name: str, results: Sequence[tuple[Sequence[int], Any]], *operands: jax.Array, **attributes: Any
) -> Any:
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in results]
    return jax.ffi.ffi_call(f"jaxsparse_{name}", types)(*operands, **attributes)


def broadcast_for_handlers(leaf: jax.Array, core_ndim: int, batch: tuple[int, ...]) -> jax.Array:
    """Broadcasts a pattern's leaf as far as handlers need: they let only consecutive matrices share a pattern."""
    own = list(leaf.shape[:-core_ndim])
    while own and own[-1] == 1:
        own.pop()
    return jnp.broadcast_to(leaf, (*batch[: len(own)], *leaf.shape[len(own) :]))


def options(product: Product, epilogue_args: EpilogueArgs) -> dict[str, Any]:
    """Builds the attribute that `Options` in ffi/common/xla.h decodes."""
    return {
        "activation": np.int32(list(ACTIVATIONS).index(product.activation)),
        "scales": np.int32((epilogue_args.scale is not None) + (epilogue_args.x_scale is not None)),
        "portable": product.backend == "portable",
    }


def ragged_call(
    name: str,
    result: tuple[Sequence[int], Any],
    operands: Sequence[jax.Array],
    grouping: Grouping,
    product: Product,
    cpu_scratch: int | None = None,
    *,
    layer: jax.Array | None = None,
    scale: jax.Array | None = None,
    group_size: int = 0,
) -> jax.Array:
    """Adds what ffi/common/xla_ragged.h reads. With no `group_size`, `scale` has a number for each output."""
    sizes, starts, all_groups = grouping
    scratch = (
        native.cpu.ragged_scratch_bytes(len(operands[0]), all_groups, result[0][-1])
        if cpu_scratch is None
        else cpu_scratch
    )
    return call(
        name,
        [result, ((scratch,), jnp.uint8)],
        *operands,
        *jax.tree.leaves([sizes, starts[:1] if len(sizes) < all_groups else None, layer, scale]),
        options=options(product, EpilogueArgs(None if group_size else scale)),
        ragged={
            "all_groups": np.int32(all_groups),
            "layered": layer is not None,
            "group_size": np.int32(group_size),
        },
    )[0]
