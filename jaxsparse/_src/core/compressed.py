"""Lists of indices cut into lines by an `indptr`, as block and compressed-row formats keep them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.diagnostics import describe, first_true, in_matrix

# References go through a list in chunks. What one gathers of the dense arrays is no larger than this, or than they.
CHUNK_ELEMENTS = 1 << 20


def lines_of(indptr: jax.Array, count: int) -> jax.Array:
    """The line of each of `count` entries. Padding gets the line after the last."""
    if indptr.ndim > 1:
        return jax.vmap(lambda indptr: lines_of(indptr, count))(indptr)
    ends = jnp.zeros(count, jnp.int32)
    return ends.at[jnp.maximum(indptr[1:], 0)].add(1, mode="drop").cumsum(dtype=jnp.int32) if count else ends


def spread_over(index: jax.Array, ndim: int) -> jax.Array:
    """Lets a list `[..., size]` broadcast with one of `ndim` dimensions, whose batch dimensions its own start."""
    return jnp.expand_dims(index, range(index.ndim - 1, ndim - 1))


def is_live(indptr: jax.Array, count: int, ndim: int) -> jax.Array:
    """False at the padding of a list of `count` entries with `ndim` dimensions."""
    position = jax.lax.broadcasted_iota(jnp.int32, (*[1] * (ndim - 1), count), ndim - 1)
    return position < spread_over(indptr[..., -1:], ndim)


def take(entries: jax.Array, at: jax.Array) -> jax.Array:
    if not entries.shape[-1]:
        return jnp.zeros((*entries.shape[:-1], at.shape[-1]), entries.dtype)
    return jnp.take_along_axis(entries, spread_over(at, entries.ndim), axis=-1, mode="clip")


def inverse(order: jax.Array) -> jax.Array:
    if order.ndim > 1:
        return jax.vmap(inverse)(order)
    return (
        jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))
        if len(order)
        else order
    )


def resized(entries: jax.Array, count: int) -> jax.Array:
    """Cut, or filled up with zeros."""
    return jnp.pad(
        entries[..., :count], [*[(0, 0)] * (entries.ndim - 1), (0, max(0, count - entries.shape[-1]))]
    )


def add_at(sums: jax.Array, at: Any, terms: jax.Array) -> jax.Array:
    """Drops the terms whose place is past the end."""
    return (sums.at[at].max if sums.dtype == bool else sums.at[at].add)(terms, mode="drop")


def in_chunks(most: int, places: Any, past_the_end: int, *values: jax.Array) -> list[jax.Array]:
    """Cuts lists into `[chunks, at most that many, ...]`. The last is filled up with padding."""
    length = len(places[0])
    count = -(-length // max(1, most))
    size = -(-length // count)

    def cut(array: jax.Array, fill: int) -> jax.Array:
        widths = [(0, count * size - length), *[(0, 0)] * (array.ndim - 1)]
        padded = jnp.pad(array, widths, constant_values=jnp.asarray(fill, array.dtype))
        return padded.reshape(count, size, *array.shape[1:])

    return [*(cut(at, past_the_end) for at in places), *(cut(array, 0) for array in values)]


def narrow(index: Any) -> jax.Array:
    """As int32. What does not fit stays out of range."""
    if index.dtype.itemsize > 4 or index.dtype == np.uint32:
        index = index.clip(-1 if jnp.issubdtype(index.dtype, jnp.signedinteger) else 0, 2**31 - 1)
    return jnp.asarray(index.astype(np.int32))


def listed(indptr: np.ndarray, indices: np.ndarray) -> list[tuple[int, ...]]:
    """The line and the index of each entry of one matrix."""
    lines = np.searchsorted(indptr[1:], np.arange(min(indptr[-1], len(indices))), side="right")
    return list(zip(lines.tolist(), indices.tolist(), strict=False))


def is_broken(indptr: jax.Array, indices: jax.Array, bound: int) -> jax.Array:
    """Whether `check_lines` would raise for each matrix, order aside."""
    count = indices.shape[-1]
    outside = is_live(indptr, count, indices.ndim) & ((indices < 0) | (indices >= bound))
    falls = indptr[..., 1:] < indptr[..., :-1]
    return (indptr[..., 0] != 0) | falls.any(-1) | (indptr[..., -1] > count) | outside.any(-1)


def check_count(nse: int) -> None:
    if nse >= 2**31:
        raise ValueError(f"a matrix may store fewer than 2^31 entries, so not {nse}")


def leaf_problem(pattern: Any) -> str | None:
    """What is wrong with the dtypes and shapes of a pattern's lists, if anything."""
    leaves = {name: getattr(pattern, name) for name in pattern.index_names}
    for name, leaf in leaves.items():
        if getattr(leaf, "dtype", None) != jnp.int32:
            return (
                f"{name} must be int32, not {describe(leaf)}. Casting or optimising every leaf of a tree "
                "destroys its patterns: use astype on the matrix, or jaxsparse.split on the tree."
            )
    for name, leaf in leaves.items():
        if leaf.ndim < 1 or leaf.shape[:-1] != pattern.batch_shape:
            return "its leaves need the same batch dimensions"
        if not name.startswith("indptr") and leaf.shape != pattern.indices.shape:
            return f"{name} must be as long as indices"
    return None


def by_column_on_host(indptr: np.ndarray, indices: np.ndarray, width: int) -> dict[str, np.ndarray]:
    """`indptr_t`, `indices_t` and `order_t` of valid lists, in NumPy."""

    def running_counts(numbers: np.ndarray, count: int) -> np.ndarray:
        """How many of each list's numbers are at most 0, 1 and so on. None exceeds `count`."""
        batch = numbers.shape[:-1]
        offsets = np.arange(math.prod(batch)).reshape(*batch, 1) * (count + 1)
        counts = np.bincount((numbers + offsets).ravel(), minlength=offsets.size * (count + 1))
        return counts.reshape(*batch, count + 1)[..., :-1].cumsum(-1, dtype=np.int32)

    live = np.arange(indices.shape[-1]) < indptr[..., -1:]
    keys = np.where(live, indices, width)
    order = np.argsort(keys, kind="stable").astype(np.int32)
    rows = running_counts(indptr[..., 1:], indices.shape[-1])
    return {
        "indptr_t": running_counts(keys.astype(np.int64) + 1, width + 1),
        "indices_t": np.take_along_axis(rows, order, -1) * live,
        "order_t": order,
    }


def check_transpose(pattern: Any, context: str) -> None:
    """Raises `ValueError` where a pattern's lists by column differ from those that are derived anew."""
    indptr, indices = np.asarray(pattern.indptr), np.asarray(pattern.indices)
    for name, expected in by_column_on_host(indptr, indices, pattern.indptr_t.shape[-1] - 1).items():
        differs = np.asarray(getattr(pattern, name)) != expected
        if name != "indptr_t":
            differs &= np.arange(differs.shape[-1]) < indptr[..., -1:]
        if differs.any():
            *batch, at = first_true(differs)
            raise ValueError(f"{context}: {name}[{at}]{in_matrix(batch)} disagrees with indices and indptr")


def check_lines(
    indptr: np.ndarray,
    indices: np.ndarray,
    bound: int,
    names: tuple[str, ...],
    context: str,
    rise: int | None = None,
) -> None:
    """Raises `ValueError` at the first fault. `names` are those of a line and of what an index picks.

    With `rise`, each index of a line must be at least that far above the one before.
    """
    count = indices.shape[-1]
    position = np.arange(indptr.shape[-1])
    previous = np.concatenate([indptr[..., :1], indptr[..., :-1]], axis=-1)
    for faults, rule in (
        ((position == 0) & (indptr != 0), "must start at 0"),
        (indptr < previous, "must never fall"),
        (indptr > count, f"must not pass the {count} indices"),
    ):
        if faults.any():
            *batch, at = index = first_true(faults)
            after = f", after {previous[index]}, at the end of {names[0]} {at - 1}" if at else ""
            raise ValueError(
                f"{context}: indptr {rule}, but indptr[{at}]{in_matrix(batch)} is {indptr[index]}{after}"
            )

    live = np.arange(count) < indptr[..., -1:]
    checks = [(live & ((indices < 0) | (indices >= bound)), f"there are {bound} {names[1]}s")]
    if rise is not None:
        starts = np.zeros((*indices.shape[:-1], count + 1), bool)
        np.put_along_axis(starts, indptr, True, axis=-1)
        falls = live & ~starts[..., :-1] & (indices - rise < np.roll(indices, 1, axis=-1))
        checks.append((falls, f"the indices of a {names[0]} must {'rise' if rise else 'never fall'}"))
    for faults, rule in checks:
        if faults.any():
            *batch, at = index = first_true(faults)
            line = np.searchsorted(indptr[tuple(batch)][1:], at, side="right")
            raise ValueError(
                f"{context}: indices[{at}], in {names[0]} {line}{in_matrix(batch)}, "
                f"is {indices[index]}, but {rule}"
            )
