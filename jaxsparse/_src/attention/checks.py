"""Checks attention's arguments, and lays them out as its `Operands`."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.attention.mask import AttentionMask, broadcasts
from jaxsparse._src.core.diagnostics import describe, eagerly, is_traced
from jaxsparse._src.core.matrix import DENSE, SparseMatrix

Mask = AttentionMask | SparseMatrix


def dense_operands(q: Any, k: Any, v: Any) -> list[jax.Array]:
    if not all(isinstance(array, DENSE) for array in (q, k, v)):
        raise TypeError(
            f"attention: q, k and v must be arrays, not {', '.join(type(x).__name__ for x in (q, k, v))}"
        )
    got = f"Got q {describe(q)}, k {describe(k)} and v {describe(v)}."
    if not all(jnp.issubdtype(array.dtype, jnp.floating) for array in (q, k, v)):
        raise TypeError(f"attention: q, k and v must be real floats. {got}")
    if min(q.ndim, k.ndim) < 3 or (q.shape[:-3], q.shape[-1], k.shape[:-1]) != (
        k.shape[:-3],
        k.shape[-1],
        v.shape[:-1],
    ):
        raise ValueError(
            "attention: q, k and v must be [..., tokens, heads, head_dim] with one batch shape, q and k of one "
            f"head_dim, and k and v of the same tokens and heads. {got}"
        )
    if q.shape[-2] and (k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]):
        raise ValueError(f"attention: the heads of q must be a multiple of those of k. {got}")
    dtype = jnp.result_type(q, k, v)
    return [jnp.asarray(array, dtype) for array in (q, k, v)]


def check_mask(mask: Any, wanted: tuple[int, ...], has_offset: bool) -> None:
    """`wanted` is `[..., heads, queries, keys]`."""
    if not isinstance(mask, Mask):
        raise TypeError(
            f"attention: the mask must be an AttentionMask or a sparse matrix, not {describe(mask)}. "
            "AttentionMask.from_dense makes one of an array."
        )
    is_larger = all(mine >= theirs for mine, theirs in zip(mask.shape[-2:], wanted[-2:], strict=True))
    if not (is_larger if has_offset else mask.shape[-2:] == wanted[-2:]) or not broadcasts(
        mask.shape[:-2], wanted[:-2]
    ):
        hint = ""
        if is_larger and not has_offset:
            hint = (
                " If the queries are only part of its sequence, pass the first one's place as query_offset."
            )
        elif mask.shape[-2] == 1:
            hint = " A mask has a row for each query. To pad the keys, pass key_lengths or a bias."
        raise ValueError(
            f"attention: the mask has shape {mask.shape}, but must end in {'at least ' * has_offset}{wanted[-2:]} and "
            f"broadcast to [..., heads, queries, keys] = {wanted}, for q of [..., queries, heads, head_dim].{hint}"
        )
    if isinstance(mask, SparseMatrix) and not is_traced(*jax.tree.leaves(mask)):
        with eagerly():
            plain = mask._plain()
            if (plain.pattern.cleared(jnp.asarray(plain.values)).real < 0).any():
                raise ValueError(
                    f"attention: the mask {mask} has negative entries, but only says which keys a query sees. "
                    "To add numbers to the scores, pass them as bias."
                )


def floats(given: Any, name: str, shape: tuple[int, ...], dtypes: tuple[Any, ...]) -> Any:
    """Reads an optional operand that broadcasts to `shape`, in the first of these dtypes unless it has another."""
    if given is None:
        return None
    if not isinstance(given, (*DENSE, list, tuple)) or not jnp.issubdtype(
        (array := jnp.asarray(given)).dtype, jnp.floating
    ):
        raise TypeError(f"attention: {name} must be an array of real floats, not {describe(given)}")
    if not broadcasts(array.shape, shape):
        raise ValueError(f"attention: {name} is {describe(array)}, which does not broadcast to {shape}")
    return jnp.expand_dims(
        array.astype(array.dtype if array.dtype in dtypes else dtypes[0]), range(len(shape) - array.ndim)
    )


def places(given: Any, name: str, batch: tuple[int, ...], most: int) -> Any:
    """Reads an optional integer from 0 to `most` for each batch item, as int32 `[*batch, 1]`.

    A traced one may lie outside.
    """
    if given is None:
        return None
    readable = not is_traced(*jax.tree.leaves(given)) and getattr(given, "is_fully_addressable", True)
    array: Any = np.asarray(given) if readable else jnp.asarray(given)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"attention: {name} must be integers, not {describe(array)}")
    if not broadcasts(array.shape, batch):
        raise ValueError(
            f"attention: {name} must be a scalar or have the batch shape {batch}, not {describe(array)}"
        )
    if readable and ((array < 0) | (array > most)).any():
        raise ValueError(f"attention: {name} must lie from 0 to {most}, but is {array.tolist()}")
    if not readable and jnp.iinfo(array.dtype).max > jnp.iinfo(jnp.int32).max:
        array = jnp.where(array < 0, -1, jnp.minimum(array, most + 1).astype(jnp.int32))
    return array.astype(np.int32).reshape(*[1] * (len(batch) - array.ndim), *array.shape, 1)


def soft_cap(cap: Any) -> float:
    if cap is not None and not (isinstance(cap, numbers.Real) and 1e-30 < float(cap) < 1e30):
        raise ValueError(
            f"attention: logits_soft_cap must be None or a positive, finite Python number, not {cap!r}"
        )
    return float(cap or 0)


def dropped_share(rate: Any, key: Any) -> int:
    """Returns how many of 2^32 weights are dropped."""
    if not (isinstance(rate, numbers.Real) and 0 <= float(rate) < 1):
        raise ValueError(
            f"attention: dropout_rate must be a Python number from 0 up to but not including 1, not {rate!r}"
        )
    if rate and (key is None or isinstance(key, numbers.Number)):
        raise TypeError(f"attention: dropout_rate needs a dropout_key, such as jax.random.key(0), not {key}")
    return int(float(rate) * 2**32)
