"""Lists of indices cut into lines by an `indptr`, as block and compressed-row formats keep them."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.diagnostics import first_true, in_matrix


def lines_of(indptr: jax.Array, count: int) -> jax.Array:
    """The line of each of `count` entries. Padding gets the line after the last."""
    ends = jnp.zeros(count, jnp.int32)
    return ends.at[jnp.maximum(indptr[1:], 0)].add(1, mode="drop").cumsum(dtype=jnp.int32) if count else ends


def is_broken(indptr: jax.Array, indices: jax.Array, bound: int) -> jax.Array:
    """Whether `check_lines` would raise for one matrix, order aside."""
    live = jnp.arange(len(indices), dtype=indptr.dtype) < indptr[-1]
    outside = live & ((indices < 0) | (indices >= bound))
    return (indptr[0] != 0) | (indptr[1:] < indptr[:-1]).any() | (indptr[-1] > len(indices)) | outside.any()


def check_lines(
    indptr: np.ndarray,
    indices: np.ndarray,
    bound: int,
    names: tuple[str, ...],
    context: str,
    ordered: bool = False,
) -> None:
    """Raises `ValueError` at the first fault. `names` are those of a line and of what an index picks."""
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
    if ordered:
        starts = np.zeros((*indices.shape[:-1], count + 1), bool)
        np.put_along_axis(starts, indptr, True, axis=-1)
        falls = live & ~starts[..., :-1] & (indices <= np.roll(indices, 1, axis=-1))
        checks.append((falls, f"the indices of a {names[0]} must rise"))
    for faults, rule in checks:
        if faults.any():
            *batch, at = index = first_true(faults)
            line = np.searchsorted(indptr[tuple(batch)][1:], at, side="right")
            raise ValueError(
                f"{context}: indices[{at}], in {names[0]} {line}{in_matrix(batch)}, "
                f"is {indices[index]}, but {rule}"
            )
