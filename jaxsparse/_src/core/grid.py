"""Views of a dense matrix as a grid of blocks, or as a stack of parts."""

import functools
import math

import jax
import jax.numpy as jnp

from jaxsparse._src.core.sharding import replicate


def grid_of(shape: tuple[int, ...], block_shape: tuple[int, int]) -> tuple[int, int]:
    return -(-shape[-2] // block_shape[0]), -(-shape[-1] // block_shape[1])


def in_blocks(dense: jax.Array, block_shape: tuple[int, int]) -> jax.Array:
    """Reshapes `[..., k, n]` to `[..., rows, h, columns, w]`, padding it with zeros."""
    (*batch, k, n), (h, w) = dense.shape, block_shape
    rows, columns = grid_of(dense.shape, block_shape)
    padded = jnp.pad(dense, [*[(0, 0)] * len(batch), (0, rows * h - k), (0, columns * w - n)])
    by_row = padded.reshape(
        *batch, rows, h, columns * w
    )  # with Explicit axes, JAX splits one dimension at a time
    return by_row.reshape(*batch, rows, h, columns, w)


def check_block_count(nblocks: int, block_shape: tuple[int, int]) -> None:
    if nblocks * math.prod(block_shape) >= 2**31:
        raise ValueError(
            f"a matrix may store fewer than 2^31 entries, so not {nblocks} blocks of {block_shape}"
        )


@functools.partial(jax.jit, static_argnums=(1, 2))
def block_scores(scores: jax.Array, block_shape: tuple[int, int], norms: bool) -> jax.Array:
    scores = jnp.abs(scores) if jnp.iscomplexobj(scores) else scores
    scores = scores.astype(scores.dtype if scores.dtype == jnp.float64 else jnp.float32)
    # Dividing by a power of two is exact, and keeps sums and squares in range.
    largest = jnp.abs(scores).max((-2, -1), keepdims=True, initial=0, where=jnp.isfinite(scores))
    scaled = scores * jnp.ldexp(jnp.ones((), scores.dtype), -jnp.frexp(largest)[1].clip(-126, 126))
    return in_blocks(scaled * scaled if norms else scaled, block_shape).sum((-3, -1))


def in_parts(dense: jax.Array, count: int, axis: int, width: int | None = None, at: int = -3) -> jax.Array:
    """Splits a negative axis into equally wide parts, filled up with zeros, and counts them in dimension `at`."""
    width = -(-dense.shape[axis] // count) if width is None else width
    if short := count * width - dense.shape[axis]:
        widths = [(0, 0)] * dense.ndim
        widths[axis] = 0, short
        dense = jnp.pad(replicate(dense, axis), widths)
    shape = list(dense.shape)
    shape[dense.ndim + axis : dense.ndim + axis + 1] = count, width
    return jnp.moveaxis(dense.reshape(shape), axis - 1, at)


def from_parts(parts: jax.Array, axis: int, size: int, at: int = -3) -> jax.Array:
    """Undoes `in_parts`, for an array of this size along the axis."""
    array = jax.lax.collapse(jnp.moveaxis(parts, at, axis - 1), parts.ndim + axis - 1, parts.ndim + axis + 1)
    return (
        array
        if array.shape[axis] == size
        else jax.lax.slice_in_dim(replicate(array, axis), 0, size, axis=axis)
    )


def repeated(array: jax.Array, times: int, axis: int, size: int) -> jax.Array:
    """Repeats each entry along the axis, and keeps the first `size`."""
    return jax.lax.slice_in_dim(jnp.repeat(array, min(times, size), axis), 0, size, axis=axis)
