"""What is particular to the block products. Every matrix here has NaN in its padding."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    ACTIVATIONS,
    BACKENDS,
    assert_product,
    assert_sampled,
    block,
    normal,
    semi,
    wide,
)

from jaxsparse import BlockSparse, matmul, sampled_matmul
from jaxsparse._src.core.format import wrap


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("side", [32, 64, 128])
@pytest.mark.parametrize("m", [3, 2100])
def test_all_three_products_are_exact_on_small_integers(m, side, backend):
    w, dense = block((1024, 1536), (side, side), density=0.15)
    w, dense, mask = w.with_values(jnp.round(w.values)).astype(jnp.bfloat16), np.round(dense), dense != 0
    x, cotangent = np.round(normal((m, 1024))), np.round(normal((m, 1536)))
    half = lambda array: array.astype(jnp.bfloat16)
    y, pull = jax.vjp(lambda x, values: matmul(x, w.with_values(values), backend=backend), half(x), w.values)
    by_x, by_values = pull(half(cotangent))
    expected = x @ dense, cotangent @ dense.T, x.T @ cotangent * mask
    for mine, theirs in zip((y, by_x, w.with_values(by_values).to_dense()), expected, strict=True):
        np.testing.assert_array_equal(wide(mine), wide(half(theirs)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("activation", "m"), list(zip(ACTIVATIONS, [3, 40, 600, 5, 24], strict=True)))
def test_bias_and_activation_reach_empty_columns_too(activation, m, backend):
    w, dense = block((96, 208), (32, 32), "bfloat16")
    x, bias = normal((m, 96), "bfloat16"), normal((208,), "bfloat16")
    options = {"activation": activation, "backend": backend}
    assert not dense[:, 32:64].any()
    assert_product(matmul(x, w, bias=bias, **options), x, dense, bias, activation)
    y = matmul(w.T, x.T, bias=bias[:, None], preferred_element_type="float32", **options)
    assert_product(y, dense.T, x.T, bias[:, None], activation)


@pytest.mark.parametrize("make", [semi, block])
def test_a_bare_pattern_starts_the_batch_of_a_sampled_product(make):
    (w, _), a, b = make((2, 10, 7)), normal((2, 3, 10, 4)), normal((4, 7))
    assert_sampled(sampled_matmul(a, b, w.pattern), a, b, np.asarray(w.mask())[:, None])
    assert not sampled_matmul(a[..., :0], b[:0], w.pattern).values.any()
    with pytest.raises(ValueError, match="do not broadcast"):
        sampled_matmul(a, b, w)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda w: sampled_matmul(jnp.ones((8, 2)), jnp.ones((3, 6)), w),
            r"needs \[..., 8, depth\] @ \[..., depth, 6\]",
        ),
        (lambda w: sampled_matmul(jnp.ones((6, 2)), jnp.ones((2, 8)), w), r"float32\[6,2\] @ float32\[2,8\]"),
        (lambda w: sampled_matmul(jnp.ones(8), jnp.ones(6), w), "it needs"),
        (lambda w: sampled_matmul(jnp.ones((8, 2)), jnp.ones((2, 6)), jnp.ones((8, 6))), "or its pattern"),
        (lambda w: sampled_matmul(w, jnp.ones((6, 6)), w), "not a BlockSparse"),
    ],
)
def test_bad_operands_of_a_sampled_product(call, message):
    with pytest.raises(TypeError, match=message):
        call(block((8, 6))[0])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("m", [2, 40, 600])
def test_nan_in_x_meets_only_the_blocks_of_its_row(m, backend):
    (w, dense), x = block((160, 144), (32, 32), "bfloat16"), normal((m, 160), "bfloat16")
    x[0, 0] = np.nan
    y = wide(matmul(x, w, backend=backend))
    assert np.isnan(y[0]).tolist() == (dense[0] != 0).tolist() and not np.isnan(y[1:]).any()


@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize(
    ("m", "block_shape"), list(itertools.product([2, 40, 600], [(5, 3), (32, 32)])), ids=str
)
def test_a_corrupt_pattern_stays_inside_its_buffers(m, block_shape, backend):
    """What a sanitizer would report is the point. Without one, no block but its own may reach a result."""
    w, _ = block((112, 80), block_shape, "bfloat16")
    rng, x = np.random.default_rng(m), jnp.ones((m, 112), "bfloat16")

    @jax.jit
    def products(values, pattern):
        y, pull = jax.vjp(lambda x, values: matmul(x, wrap(values, pattern), backend=backend), x, values)
        return y, *pull(jnp.ones_like(y))

    for low, high in (-(2**31), 2**31), (-3, 2 * w.nblocks), (0, 4):
        noise = {
            name: rng.integers(low, high, getattr(w, name).shape, np.int32) for name in w.pattern.index_names
        }
        y, by_x, _ = products(jnp.zeros_like(w.values), dataclasses.replace(w.pattern, **noise))
        assert not np.nan_to_num(wide(y)).any() and not np.nan_to_num(wide(by_x)).any()


@pytest.mark.parametrize("backend", ["xla", "native"])
def test_the_backward_pass_never_builds_the_dense_matrix(backend):
    size, diagonal = 2**17, np.arange(2**12)
    w = BlockSparse.from_bsr(
        np.ones((2**12, 32, 32), np.float32), diagonal, np.arange(2**12 + 1), (size, size)
    )
    loss = lambda x, values, pattern: matmul(x, wrap(values, pattern), backend=backend).sum()
    arguments = jnp.ones((8, size)), w.values, w.pattern
    program = jax.jit(jax.grad(loss, (0, 1))).lower(*arguments).compile()
    assert program.memory_analysis().temp_size_in_bytes < 100e6  # the dense matrix would take 69 GB
    by_x, by_values = program(*arguments)
    assert (by_x == 32).all() and (by_values == 8).all()
