"""Lists of indices that an `indptr` divides into lines (rows or columns), as the block and CSR formats keep them.

Where a function takes `Any`, it gives NumPy's arrays for NumPy's, and JAX's for JAX's.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.diagnostics import describe, first_true, in_matrix
from jaxsparse._src.core.grid import grid_of
from jaxsparse._src.core.indexing import clipped, scatter, unfolded, zero_unless
from jaxsparse._src.core.residence import mapped, namespace, on_host

Lists = tuple[Any, Any, Any]  # NumPy's values, indices and indptr

# References go through a list in chunks. What one gathers of the dense arrays is no larger than this, or than they.
CHUNK_ELEMENTS = 1 << 20

_MARK = -1  # at the start of an indptr, says that the matrix was built from bad traced input


def lines_of(indptr: Any, count: int) -> Any:
    """Returns the line of each of `count` entries. Padding gets the line after the last."""
    if indptr.ndim > 1:
        return mapped(lambda indptr: lines_of(indptr, count), indptr)
    if on_host(indptr):
        return np.bincount(indptr[1:].clip(0, count), minlength=count)[:count].cumsum(dtype=np.int32)
    ends = scatter(jnp.zeros(count, jnp.int32), jnp.maximum(unfolded(indptr)[1:], 0), 1, "add")
    return ends.cumsum(dtype=jnp.int32)


def spread_over(index: Any, ndim: int) -> Any:
    """Lets a list `[..., size]` broadcast with one of `ndim` dimensions, whose batch dimensions its own start."""
    return index[(..., *[None] * (ndim - index.ndim), slice(None))]


def is_live(indptr: Any, count: int, ndim: int) -> Any:
    """Returns a mask that is False at the padding of a list of `count` entries with `ndim` dimensions."""
    if on_host(indptr):
        return np.arange(count, dtype=np.int32) < spread_over(indptr[..., -1:], ndim)
    position = jax.lax.broadcasted_iota(jnp.int32, (*[1] * (ndim - 1), count), ndim - 1)
    return position < spread_over(unfolded(indptr)[..., -1:], ndim)


def take(entries: Any, at: Any) -> Any:
    if not entries.shape[-1]:
        return namespace(entries, at).zeros((*entries.shape[:-1], at.shape[-1]), entries.dtype)
    if on_host(entries, at):
        if at.ndim == 1:
            return entries.take(at, -1, mode="clip")
        return np.take_along_axis(entries, spread_over(at.clip(0, entries.shape[-1] - 1), entries.ndim), -1)
    at = clipped(unfolded(at), entries.shape[-1])
    return jnp.take_along_axis(entries, spread_over(at, entries.ndim), axis=-1, mode="clip")


def inverse(order: jax.Array) -> jax.Array:
    if order.ndim > 1:
        return jax.vmap(inverse)(order)
    return (
        jnp.zeros_like(order).at[unfolded(order)].set(jnp.arange(len(order), dtype=order.dtype))
        if len(order)
        else order
    )


def resized(entries: jax.Array, count: int) -> jax.Array:
    """Truncates each list to `count` entries, or fills it up with zeros."""
    if count <= entries.shape[-1]:
        return entries[..., :count]
    return namespace(entries).pad(entries, [*[(0, 0)] * (entries.ndim - 1), (0, count - entries.shape[-1])])


def add_at(acc: jax.Array, at: Any, terms: jax.Array) -> jax.Array:
    """Drops the terms whose place is past the end."""
    return (acc.at[at].max if acc.dtype == bool else acc.at[at].add)(terms, mode="drop")


def in_chunks(most: int, places: Any, past_the_end: int, *values: jax.Array) -> list[jax.Array]:
    """Divides lists into `[chunks, at most that many, ...]`. The last is filled up with padding."""
    length = len(places[0])
    count = -(-length // max(1, most))
    size = -(-length // count)

    def cut(array: jax.Array, fill: int) -> jax.Array:
        widths = [(0, count * size - length), *[(0, 0)] * (array.ndim - 1)]
        padded = jnp.pad(array, widths, constant_values=jnp.asarray(fill, array.dtype))
        return padded.reshape(count, size, *array.shape[1:])

    return [*(cut(at, past_the_end) for at in places), *(cut(array, 0) for array in values)]


def narrow(index: Any) -> jax.Array:
    """Converts indices to int32. An index that does not fit stays out of range."""
    if index.dtype.itemsize > 4 or index.dtype == np.uint32:
        index = index.clip(-1 if jnp.issubdtype(index.dtype, jnp.signedinteger) else 0, 2**31 - 1)
    return index.astype(np.int32)


def listed(indptr: np.ndarray, indices: np.ndarray) -> list[tuple[int, ...]]:
    """Returns the line and the index of each entry of one matrix."""
    lines = np.searchsorted(indptr[1:], np.arange(min(indptr[-1], len(indices))), side="right")
    return list(zip(lines.tolist(), indices.tolist(), strict=False))


def is_broken(indptr: jax.Array, indices: jax.Array, bound: int) -> jax.Array:
    """Whether `check_lines` would raise for each matrix, order aside."""
    count = indices.shape[-1]
    if not on_host(indptr, indices):
        indptr, indices = unfolded(indptr), unfolded(indices)
    outside = is_live(indptr, count, indices.ndim) & ((indices < 0) | (indices >= bound))
    falls = indptr[..., 1:] < indptr[..., :-1]
    return (indptr[..., 0] != 0) | falls.any(-1) | (indptr[..., -1] > count) | outside.any(-1)


def marked_indptr(indptr: Any, bad: Any) -> Any:
    """Starts with the mark in each list that is `bad`."""
    if on_host(indptr, bad):
        return np.where((np.arange(indptr.shape[-1]) == 0) & bad[..., None], _MARK, indptr)
    first = jax.lax.broadcasted_iota(jnp.int32, (*[1] * bad.ndim, indptr.shape[-1]), bad.ndim) == 0
    return jnp.where(first & bad[..., None], _MARK, indptr)


def marked(pattern: Any, bad: jax.Array) -> Any:
    """Implements `Pattern.marked` for a format of lists."""
    names = [name for name in pattern.index_names if name.startswith("indptr")]
    return dataclasses.replace(
        pattern, **{name: marked_indptr(getattr(pattern, name), bad) for name in names}
    )


def unmarked(pattern: Any) -> Any:
    """Implements `Pattern.unmarked` for a format of lists."""
    cleared = {}
    for name in pattern.index_names:
        if name.startswith("indptr"):
            indptr = np.asarray(getattr(pattern, name))
            if (indptr[..., 0] == _MARK).any():
                cleared[name] = np.where((np.arange(indptr.shape[-1]) == 0) & (indptr == _MARK), 0, indptr)
    return dataclasses.replace(pattern, **cleared) if cleared else pattern


def check_count(nse: int) -> None:
    if nse >= 2**31:
        raise ValueError(f"a matrix may store fewer than 2^31 entries, so not {nse}")


def leaf_problem(pattern: Any) -> str | None:
    """Says what is wrong with the dtypes and shapes of a pattern's lists, or returns None."""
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
    """Computes `indptr_t`, `indices_t` and `order_t` of valid lists, in NumPy."""

    def running_counts(numbers: np.ndarray, count: int) -> np.ndarray:
        """Counts how many of each list's numbers are at most 0, 1 and so on. None exceeds `count`."""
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


@jax.jit
def search(lists: Any, rows: jax.Array, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Bisects one matrix's rows. Returns the first entry at each of these positions, and whether there is one."""

    def halve(_: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        beyond = (low < high) & (take(lists.indices, middle) < columns)
        return jnp.where(beyond, middle + 1, low), jnp.where(beyond, high, middle)

    ends = take(lists.indptr, rows + 1)
    steps = 32 - jax.lax.clz(jnp.diff(unfolded(lists.indptr)).max(initial=0))
    place, _ = jax.lax.fori_loop(jnp.int32(0), steps, halve, (take(lists.indptr, rows), ends))
    return place, (place < ends) & (take(lists.indices, place) == columns)


def find(values: jax.Array, lists: Any, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Looks up the values at these rows and columns. Missing ones are zero."""
    place, found = search(lists, rows, columns)
    picked = jnp.take(values, clipped(place, len(values)), 0, mode="clip")
    return zero_unless(jnp.expand_dims(found, range(1, values.ndim)), picked)


def split_lists(
    values: jax.Array, pattern: Any, unit: tuple[int, int], count: int, axis: int
) -> tuple[jax.Array, np.ndarray, np.ndarray, tuple[int, ...]]:
    """Splits one concrete matrix along a stored axis into `count` equally wide parts, between blocks of `unit`.

    Returns each part's values, the rows and columns of its blocks in their old order, and the shape of a part.
    Padding has the row after the last.
    """
    live = int(pattern.indptr[-1])
    places = np.stack(pattern.places())[:, :live]
    width = -(-grid_of(pattern.stored_shape, unit)[axis] // count)
    shape = list(pattern.stored_shape)
    shape[axis] = width * unit[axis]
    height = grid_of(tuple(shape), unit)[0]

    part, places[axis] = np.divmod(places[axis], max(1, width))
    order, sizes = np.argsort(part, kind="stable"), np.bincount(part, minlength=count)
    slots = part[order], np.arange(live) - np.repeat(sizes.cumsum() - sizes, sizes)
    rows, columns = (np.full((count, max(1, sizes.max())), fill, np.int32) for fill in (height, 0))
    sources = np.full(rows.shape, len(values), np.int32)
    rows[slots], columns[slots], sources[slots] = *places[:, order], order
    values = jnp.take(pattern.cleared(jnp.asarray(values)), sources, axis=0, fill_value=0)
    values = values.reshape(
        *sources.shape, *pattern.values_shape[1:]
    )  # `take` loses the shape if there are none
    return values, rows, columns, tuple(shape)


def with_some_capacity(lists: Lists, columns: int) -> Lists:
    """Gives empty lists one place of padding, as the constructors do."""
    values, indices, indptr = lists
    if indices.shape[-1] or not columns or indptr.shape[-1] == 1:
        return lists
    axis = values.ndim - 1 if values.shape[-1] == 0 else values.ndim - 3  # a block's sides are never 0
    values = np.zeros((*values.shape[:axis], 1, *values.shape[axis + 1 :]), values.dtype)
    return values, np.zeros((*indices.shape[:-1], 1), indices.dtype), indptr


def host_lists(pattern: Any, part: slice) -> tuple[np.ndarray, np.ndarray]:
    """Returns the line and the index of each entry in a part of one matrix's lists, in NumPy."""
    at = np.arange(part.start, part.stop, dtype=np.int32)
    return np.searchsorted(pattern.indptr[1:], at, side="right"), pattern.indices[part]
