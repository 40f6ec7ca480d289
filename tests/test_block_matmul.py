"""The three block products against float64, element by element. Every matrix here has NaN in its padding."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    ACTIVATIONS,
    BACKENDS,
    assert_multiplies_both_ways,
    assert_product,
    assert_sampled,
    assert_samples_both_ways,
    block,
    normal,
    semi,
    wide,
)

from jaxsparse import BlockSparse, matmul, sampled_matmul

# m, k, n, block: around the seams of vectors, strips, chunks, tiles and each choice of kernel.
SEAMS = [
    (1, 1, 1, (1, 1)), (2, 7, 9, (2, 3)), (7, 33, 21, (1, 1)), (3, 5, 3, (8, 8)), (4, 70, 150, (5, 37)),
    (6, 200, 64, (67, 8)), (16, 128, 96, (16, 16)), (17, 330, 190, (48, 16)), (1, 640, 384, (64, 64)),
    (40, 300, 420, (32, 64)), (137, 400, 390, (160, 96)), (520, 304, 336, (32, 32)), (600, 576, 400, (64, 128)),
]  # fmt: skip
CASES = [
    pytest.param(*seam, dtype, backend, id=f"{seam}-{dtype}-{backend}")
    for i, seam in enumerate(SEAMS)
    for dtype, backend in [
        ("bfloat16", "native"),
        ("float32", "native"),
        (("float16", "float64")[i % 2], "native"),
        (("bfloat16", "float32", "float16", "float64")[i % 4], "portable"),
        (("float32", "bfloat16")[i % 2], "xla"),
    ]
]
each_case = pytest.mark.parametrize(("m", "k", "n", "block_shape", "dtype", "backend"), CASES)


@each_case
def test_both_sides_transposed_or_not(m, k, n, block_shape, dtype, backend, x64, strict):
    assert_multiplies_both_ways(*block((k, n), block_shape, dtype), m, backend)


@each_case
def test_the_sampled_product(m, k, n, block_shape, dtype, backend, x64, strict):
    assert_samples_both_ways(*block((k, n), block_shape, dtype), m, backend)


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


@pytest.mark.parametrize("backend", ["xla", "native"])
@pytest.mark.parametrize(
    ("x_batch", "values_batch", "pattern_batch"),
    [
        ((3,), (3,), (3,)),
        ((2, 3), (), ()),
        ((3,), (3,), ()),
        ((2, 1), (2, 3), (2,)),
        ((4, 2, 3), (2, 3), (1, 3)),
    ],
    ids=str,
)
def test_batches_broadcast(x_batch, values_batch, pattern_batch, backend):
    w, _ = block((*pattern_batch, 22, 15), (4, 6))
    w = w.with_values(normal((*values_batch, *w.values.shape[-3:])))
    dense = np.empty((*values_batch, 22, 15))
    for index in np.ndindex(values_batch):
        own = tuple(min(i, size - 1) for i, size in zip(index, pattern_batch, strict=False))
        dense[index] = BlockSparse(
            w.values[index], jax.tree.map(lambda a, own=own: a[own], w.pattern)
        ).to_dense()
    x, b = normal((*x_batch, 9, 22)), normal((9, 15))
    assert_product(matmul(x, w, backend=backend), x, dense)
    assert_product(matmul(w.mT, x.mT, backend=backend), dense.mT, x.mT)
    assert_product(matmul(w, b[0], backend=backend), dense, b[0])
    result = sampled_matmul(x.mT, b, w, backend=backend)
    assert_sampled(result, np.broadcast_to(x.mT, (*result.shape[:-1], 9)), b, dense != 0)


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


@pytest.mark.parametrize("dtype", ["int8", "int32", "complex64"])
def test_other_dtypes(dtype):
    w, dense = block((20, 14))
    w, dense, x = (
        w.with_values(jnp.round(jnp.nan_to_num(w.values, nan=3) * 9)).astype(dtype),
        np.round(dense * 9),
        np.round(normal((3, 20)) * 9),
    )
    y = x.astype(dtype) @ w
    assert y.dtype == dtype.replace("int8", "int32") and (np.asarray(y) == x @ dense).all()
    result = sampled_matmul(x.T.astype(dtype), x[:, :14].astype(dtype), w)
    assert result.dtype == y.dtype and (np.asarray(result.to_dense()) == x.T @ x[:, :14] * w.mask()).all()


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
        y, pull = jax.vjp(lambda x, values: matmul(x, pattern.holding(values), backend=backend), x, values)
        return y, *pull(jnp.ones_like(y))

    for low, high in (-(2**31), 2**31), (-3, 2 * w.nblocks), (0, 4):
        noise = {
            name: rng.integers(low, high, getattr(w, name).shape, np.int32) for name in w.pattern.index_names
        }
        y, by_x, _ = products(jnp.zeros_like(w.values), dataclasses.replace(w.pattern, **noise))
        assert not wide(y).any() and not wide(by_x).any()


@pytest.mark.parametrize("backend", ["xla", "native"])
def test_the_backward_pass_never_builds_the_dense_matrix(backend):
    size, diagonal = 2**17, np.arange(2**12)
    w = BlockSparse.from_bsr(
        np.ones((2**12, 32, 32), np.float32), diagonal, np.arange(2**12 + 1), (size, size)
    )
    loss = lambda x, values, pattern: matmul(x, pattern.holding(values), backend=backend).sum()
    arguments = jnp.ones((8, size)), w.values, w.pattern
    program = jax.jit(jax.grad(loss, (0, 1))).lower(*arguments).compile()
    assert program.memory_analysis().temp_size_in_bytes < 100e6  # the dense matrix would take 69 GB
    by_x, by_values = program(*arguments)
    assert (by_x == 32).all() and (by_values == 8).all()
