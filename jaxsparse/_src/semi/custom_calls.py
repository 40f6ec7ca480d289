"""The 2:4 custom calls, which ffi/semi/handlers.h lists. No operand may be empty."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core import native
from jaxsparse._src.core.epilogue import ACTIVATIONS
from jaxsparse._src.core.pattern import Product
from jaxsparse._src.semi import layout


def _call(
    name: str, results: list[tuple[tuple[int, ...], Any]], *operands: jax.Array, **attributes: Any
) -> Any:
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in results]
    return jax.ffi.ffi_call(f"jaxsparse_semi_{name}", types)(*operands, **attributes)


def _in_runs(meta: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """Handlers let a run of consecutive matrices share a pattern. Any other sharing is spelled out."""
    own = list(meta.shape[:-2])
    while own and own[-1] == 1:
        own.pop()
    return jnp.broadcast_to(meta, (*batch[: len(own)], *meta.shape[len(own) :]))


def matmul(
    platform: str, x: jax.Array, values: jax.Array, meta: jax.Array, bias: jax.Array | None, product: Product
) -> jax.Array:
    """`activation(x @ w + bias)` with features last. `product.dtype` is x's or that of its sums."""
    batch = values.shape[:-2]
    results = [((*x.shape[:-1], values.shape[-1]), product.dtype)]
    if platform == "cpu":
        tokens = math.prod(x.shape[len(batch) : -1])
        size = native.cpu.semi_scratch_bytes(math.prod(batch), tokens, x.shape[-1], x.dtype.itemsize)
        results.append(((size,), jnp.uint8))
    operands = (x, values, _in_runs(meta, batch), *([] if bias is None else [bias]))
    activation = np.int32(list(ACTIVATIONS).index(product.activation))
    return _call("matmul", results, *operands, activation=activation, portable=product.backend == "portable")[
        0
    ]


def pack(dense: jax.Array) -> list[jax.Array]:
    *batch, k, n = dense.shape
    count = layout.words(k)
    return _call("pack", [((*batch, 8 * count, n), dense.dtype), ((*batch, count, n), jnp.uint16)], dense)


def gather(dense: jax.Array, meta: jax.Array) -> jax.Array:
    *batch, k, n = dense.shape
    result = ((*batch, 8 * layout.words(k), n), dense.dtype)
    return _call("gather", [result], dense, _in_runs(meta, dense.shape[:-2]))[0]


def expand(values: jax.Array, meta: jax.Array, k: int) -> jax.Array:
    *batch, _, n = values.shape
    return _call("expand", [((*batch, k, n), values.dtype)], values, _in_runs(meta, values.shape[:-2]))[0]
