"""The 2:4 custom calls, which ffi/semi/handlers.h lists. No operand may be empty."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core import dtypes, native
from jaxsparse._src.core.custom_calls import broadcast_for_handlers, call, options
from jaxsparse._src.core.epilogue import EpilogueArgs
from jaxsparse._src.core.kernels import Product
from jaxsparse._src.formats.semi import layout


class Weight(NamedTuple):
    """What a product reads of its matrix."""

    values: jax.Array
    meta: jax.Array
    scale: jax.Array | None = None  # for each group of rows
    group_size: int = 0
    place: tuple[jax.Array, ...] | None = (
        None  # its index in a stack and that stack's leaves, to read instead
    )

    def padded(self, k: int, multiple: int) -> "Weight":
        """Pads the columns, for an x whose features are padded too. Packed codes are finite, and need no clearing."""
        values = self.values if self.values.dtype == jnp.uint8 else layout.clear_padding(self.values, k)
        leaves = jax.tree.map(
            lambda leaf: layout.pad_columns(leaf, multiple), (values, self.meta, self.scale)
        )
        return Weight(leaves[0], leaves[1], leaves[2], self.group_size)


def matmul(
    platform: str, x: jax.Array, weight: Weight, epilogue_args: EpilogueArgs, product: Product
) -> jax.Array:
    """Computes `x @ w`, with the features last."""
    values, batch = weight.values, weight.values.shape[:-2]
    results = [((*x.shape[:-1], values.shape[-1]), dtypes.written(x.dtype, product.dtype))]
    matrices, tokens = math.prod(batch), math.prod(x.shape[len(batch) : -1])
    if platform == "cpu":
        size = native.cpu.semi_scratch_bytes(matrices, tokens, x.shape[-1], x.dtype.itemsize)
        results.append(((size,), jnp.dtype(jnp.uint8)))
    elif x.dtype.itemsize <= 2 and product.backend != "portable" and native.on_hopper():
        sizes = matrices, tokens, x.shape[-1], values.shape[-1]
        if size := native.cpu.semi_hopper_scratch_bytes(*sizes, native.multiprocessors()):
            results.append(((size,), jnp.dtype(jnp.uint8)))
    name = f"semi_{'layer_' * bool(weight.place)}{'group_' * bool(weight.group_size)}matmul"
    own = None, values, broadcast_for_handlers(weight.meta, 2, batch), weight.scale
    layer, stored, meta, *scale = weight.place or own
    operands = jax.tree.leaves([layer, scale, x, stored, meta, epilogue_args.present()])
    groups = {"group_size": np.int32(weight.group_size)} if weight.group_size else {}
    y = call(name, results, *operands, options=options(product, epilogue_args), **groups)[0]
    return y.astype(product.dtype)


def pack(dense: jax.Array) -> list[jax.Array]:
    *batch, k, n = dense.shape
    count = layout.words(k)
    return call("semi_pack", [((*batch, 8 * count, n), dense.dtype), ((*batch, count, n), jnp.uint16)], dense)


def gather(dense: jax.Array, meta: jax.Array) -> jax.Array:
    *batch, k, n = dense.shape
    result = ((*batch, 8 * layout.words(k), n), dense.dtype)
    return call("semi_gather", [result], dense, broadcast_for_handlers(meta, 2, dense.shape[:-2]))[0]


def expand(values: jax.Array, meta: jax.Array, k: int) -> jax.Array:
    *batch, _, n = values.shape
    return call(
        "semi_expand",
        [((*batch, k, n), values.dtype)],
        values,
        broadcast_for_handlers(meta, 2, values.shape[:-2]),
    )[0]


def sparsify(dense: jax.Array) -> list[jax.Array]:
    *batch, k, n = dense.shape
    results = [
        ((*batch, length // rows, lines), dtype)
        for length, lines in ((k, n), (n, k))
        for rows, dtype in ((2, dense.dtype), (layout.WORD, jnp.uint16))
    ]
    return call("semi_sparsify", results, dense)


def transpose(values: jax.Array, meta: jax.Array, meta_t: jax.Array) -> jax.Array:
    k, n = meta_t.shape[-1], meta.shape[-1]
    operands = [
        layout.pad_columns(array, layout.WORD) for array in (layout.clear_padding(values, k), meta, meta_t)
    ]
    result = ((*values.shape[:-2], 8 * layout.words(n), operands[2].shape[-1]), values.dtype)
    return layout.clear_padding(call("semi_transpose", [result], *operands)[0][..., :k], n)
