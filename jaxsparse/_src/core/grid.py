"""Views of a dense matrix as a grid of blocks."""

import functools
import math

import jax
import jax.numpy as jnp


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
