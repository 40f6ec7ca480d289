"""8-bit matrices: their rounding, their products against float64, and their derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from helpers import (
    BACKENDS,
    assert_product,
    assert_trees_close,
    assert_trees_equal,
    block,
    normal,
    semi,
    wide,
)

import jaxsparse
from jaxsparse import BlockSparse, Quantized, matmul, quantize

FP8 = "float8_e4m3fn"
LIMITS = {"int8": 127, FP8: 448}
each_dtype = pytest.mark.parametrize("dtype", LIMITS)


@pytest.fixture(params=["2:4", "block"])
def make(request):
    return (
        semi
        if request.param == "2:4"
        else lambda shape, *args, **kwargs: block(shape, (32, 32), *args, **kwargs)
    )


def spoil_padding(q):
    live = q.pattern.live(q.values.ndim)
    junk = jnp.asarray(77 if q.values.dtype == jnp.int8 else np.nan, q.values.dtype)
    return q if live is None else q.with_values(jnp.where(live, q.values, junk))


def exactly(q):
    return wide(q.matrix.to_dense()) * wide(q.scale)


def on_the_grid(shape, dtype):
    """Rows that quantise without loss, each with a scale of its own. The first is zero."""
    x = wide((normal(shape).clip(-3, 3) * LIMITS[dtype] / 3).astype(jnp.dtype(dtype)))
    x[..., 0] = LIMITS[dtype]
    x *= 2.0 ** -(np.arange(shape[-2])[:, None] % 5 + 7)
    x[..., : min(1, shape[-2] - 1), :] = 0
    return x


@each_dtype
@pytest.mark.parametrize("axis", [-2, -1])
@pytest.mark.parametrize("transposed", [False, True])
def test_quantize_rounds_each_slice_to_its_own_scale(make, dtype, axis, transposed, strict):
    w, dense = make((2, 130, 140))
    w, dense = (w.mT, dense.mT) if transposed else (w, dense)
    q = jax.jit(quantize, static_argnums=(1, 2))(w, dtype, axis)
    largest = abs(dense).max(axis, keepdims=True)
    assert (q.dtype, q.values.dtype, q.scale.dtype, q.shape) == (jnp.float32, dtype, jnp.float32, dense.shape)
    np.testing.assert_allclose(q.scale, np.where(largest, largest / LIMITS[dtype], 1), rtol=1e-6)
    step = wide(q.scale) * (1 if dtype == "int8" else 2**-9) + (dtype == FP8) * abs(dense) / 8
    assert (abs(exactly(q) - dense) <= 0.5001 * step).all()
    assert abs(wide(q.values)).max() == LIMITS[dtype]
    assert_trees_close(q.to_dense(), exactly(q).astype(np.float32), 1e-7)


@each_dtype
@pytest.mark.parametrize("activations", [False, True])
def test_zeros_stay_zero_and_what_is_not_finite_becomes_nan(dtype, activations):
    dense = np.array([[0, 1, np.inf, np.nan, 1e-37], [0, 2, 1, 1, 0]], np.float32)
    q = quantize(BlockSparse.from_dense(dense, (2, 5)), dtype, activations=activations)
    y = np.asarray(np.array([[0, 0], [1, 1], [np.nan, 1]], np.float32) @ q)
    assert np.isnan(y).tolist() == [[False, False, True, True, False]] * 2 + [[True] * 5]
    assert y[:2, 0].tolist() == [0, 0] and y[0, 1] == 0 and y[1, 1] == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize("axis", [-2, -1])
def test_a_nan_in_a_large_weight_spoils_its_scale(make, axis):
    w, _ = make((512, 384))
    w = w.with_values(w.values.at[(0,) * w.values.ndim].set(np.nan))
    spoiled = np.isnan(wide(w.to_dense())).any(axis, keepdims=True)
    assert spoiled.sum() == 1
    np.testing.assert_array_equal(np.isnan(quantize(w, "int8", axis=axis).scale), spoiled)


SIZES = [(1, 70, 37), (5, 1040, 272), (16, 256, 128), (40, 333, 131), (130, 528, 400), (700, 272, 304)]


@each_dtype
@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize(("i", "size"), list(enumerate(SIZES)), ids=str)
def test_products_round_once(make, dtype, activations, i, size, strict):
    m, k, n = size
    q = spoil_padding(quantize(make((k, n))[0], dtype, activations=activations))
    for j, backend in enumerate(BACKENDS):
        x_dtype = jnp.dtype(("bfloat16", "float16", "float32")[(i + j) % 3])
        x = (on_the_grid((m, k), dtype) if activations else normal((m, k))).astype(x_dtype)
        bias = normal((n,), x_dtype)
        y = matmul(x, q, bias=bias, activation="silu", backend=backend)
        assert y.dtype == x_dtype
        assert_product(y, x, exactly(q), bias, "silu")
    assert_product(matmul(q.T, x.T, backend="native"), exactly(q).T, x.T)


@each_dtype
def test_rows_of_x_are_rounded_whole(make, dtype):
    q, x = quantize(make((96, 64))[0], dtype, activations=True), normal((9, 96))
    scale = abs(x).max(1, keepdims=True) / np.float32(LIMITS[dtype])
    rounded = wide(np.round(x / scale) if dtype == "int8" else (x / scale).astype(jnp.dtype(FP8))) * scale
    assert_product(x @ q, rounded, exactly(q))
    other = quantize(q.dequantize(), dtype, axis=-1, activations=True)  # its scales lie along the summed axis
    assert_product(x @ other, rounded, exactly(other))


@each_dtype
@pytest.mark.parametrize("x_dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("k", [20, 96, 2056])
def test_every_row_is_rounded_alone(dtype, x_dtype, k):
    q = quantize(block((k, 32), (32, 32), density=1)[0], dtype, activations=True)
    x = on_the_grid((3, 5, k), dtype).astype(jnp.dtype(x_dtype))
    assert_product(jax.vmap(lambda x: x @ q, 1, 1)(x), x, exactly(q))
    assert_product(q.T @ x[0].T, exactly(q).T, x[0].T)
    x[0, 1, -1], x[2, 3, 0] = np.inf, np.nan
    spoiled = np.isnan(wide(x @ q))
    assert np.argwhere(spoiled.all(-1)).tolist() == np.argwhere(spoiled.any(-1)).tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("m", "k", "n"), [(1, 37, 5), (9, 4096, 160), (70, 333, 131), (600, 2064, 272)])
def test_int8_times_int8_is_exact(make, m, k, n, backend):
    w, _ = make((k, n))
    rng = np.random.default_rng(0)
    w = w.with_values(rng.choice(np.array([-128, 127, 127, 126, 125], np.int8), w.values.shape))
    x, bias = rng.choice(np.array([-128, 127, 127, 126, 125], np.int8), (m, k)), np.arange(n, dtype=np.int32)
    dense = wide(w.to_dense())
    y = matmul(x, w, bias=bias, backend=backend)
    assert y.dtype == jnp.int32
    np.testing.assert_array_equal(y, wide(x) @ dense + bias)
    np.testing.assert_array_equal(matmul(w.T, x.T, backend=backend), dense.T @ wide(x).T)
    b = x[:, :1].repeat(n, 1)
    np.testing.assert_array_equal(matmul(b, w.T, backend=backend), wide(b) @ dense.T)
    assert_product(matmul(x, w, preferred_element_type="bfloat16", backend=backend), x, dense)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("m", [3, 600])
def test_inputs_that_already_have_8_bits(make, m, backend):
    q = quantize(make((128, 96), "bfloat16")[0], FP8)
    q, x = (
        q.with_values(jnp.round(q.values.astype(jnp.float32) / 64).astype(FP8)),
        np.round(normal((m, 128))).astype(jnp.dtype(FP8)),
    )
    y = matmul(
        x, q, precision="default", backend=backend
    )  # small integers survive the short sums of fp8 tensor cores
    assert y.dtype == jnp.bfloat16
    assert_product(y, x, exactly(q))
    assert_product(matmul(x, q.matrix, precision="default", backend=backend), x, q.matrix.to_dense())


@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize("x_dtype", ["bfloat16", "float16"])
@each_dtype
def test_every_8_bit_value_widens_exactly(dtype, x_dtype, backend):
    every = np.arange(256, dtype=np.uint8).view(jnp.dtype(dtype))
    for w in jaxsparse.prune(np.ones((16, 256))), BlockSparse.from_dense(np.ones((16, 256)), (16, 256)):
        values = np.zeros(w.values.shape, every.dtype)
        values[..., 0, :] = every
        y = matmul(jnp.ones(16, x_dtype), Quantized(w.with_values(values), np.ones((1, 1))), backend=backend)
        np.testing.assert_array_equal(wide(y), wide(every))


def test_a_long_int8_sum_does_not_overflow():
    w = BlockSparse.from_dense(np.ones((2**18, 1), np.float32), (2**12, 1))
    assert (jnp.ones(2**18) @ quantize(w, "int8", activations=True)).item() == pytest.approx(2**18, rel=1e-3)


@pytest.mark.parametrize(
    ("x_dtype", "expected"),
    [("int32", "bfloat16"), ("int8", "bfloat16"), ("float64", "float64"), ("complex64", "complex64")],
)
def test_other_dtypes_of_x(x_dtype, expected, x64):
    q, x = quantize(semi((24, 8), "bfloat16")[0], "int8"), np.round(normal((3, 24)) * 9)
    y = x.astype(x_dtype) @ q
    assert y.dtype == expected
    assert_product(y.real, x, exactly(q))


@pytest.mark.parametrize("activations", [False, True])
def test_batches_scan_and_vmap(make, activations):
    layers = [quantize(make((70, 40), seed=seed)[0], "int8", activations=activations) for seed in range(3)]
    q, x, bias = (
        jaxsparse.stack(layers),
        on_the_grid((2, 3, 4, 70), "int8").astype(np.float32),
        normal((3, 40)),
    )
    dense = np.stack([exactly(layer) for layer in layers])
    assert_product(x @ q, x, dense)
    assert_product(q.mT @ x.mT, dense.mT, x.mT)
    assert_product(x[0, 0, 1] @ q, x[0, 0, 1], dense)
    assert_product(jax.lax.map(lambda q: x[0, 0] @ q, q), x[0, 0], dense)
    assert_product(jax.vmap(matmul, (1, None), 1)(x, layers[0]), x, dense[0])
    assert_product(jax.vmap(matmul, (1, 0), 1)(x, q), x, dense)
    assert_product(jax.vmap(lambda q, b: matmul(x[0, 0], q, bias=b))(q, bias), x[0, 0], dense, bias[:, None])
    by_scale = jax.vmap(lambda scale: x[0, 0] @ layers[0].with_matrix(layers[0].matrix, scale))(q.scale)
    assert_product(by_scale, x[0, 0], wide(layers[0].matrix.to_dense()) * wide(q.scale))


@each_dtype
@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("axis", [-2, -1])
def test_derivatives_pass_straight_through(make, dtype, activations, axis):
    q = spoil_padding(quantize(make((70, 40))[0], dtype, axis, activations))
    arguments = on_the_grid((5, 70), dtype).astype(np.float32) / 8, q.scale, normal((40,))
    dense = q.matrix.to_dense().astype(jnp.float32)

    def derivatives(fn):
        gradient = jax.grad(lambda *args: jnp.sin(jax.checkpoint(fn)(*args)).sum(), (0, 1, 2))
        return gradient(*arguments), jax.jvp(gradient, arguments, arguments)[1]

    functions = (
        lambda x, scale, bias: matmul(x, q.with_matrix(q.matrix, scale), bias=bias, activation="gelu"),
        lambda x, scale, bias: jax.nn.gelu(x @ (dense * scale) + bias),
    )
    assert_trees_close(*(jax.jit(functools.partial(derivatives, fn))() for fn in functions), 1e-4)


def test_float16_gradients_survive_small_scales():
    w, _ = semi((64, 32))
    q, x = quantize(w * 1e-2, "int8"), normal((4, 64), "float16")
    by_x = jax.grad(lambda x: (x @ q).astype(jnp.float32).sum() * 1e-2)(x)
    assert_trees_close(by_x, np.tile(1e-2 * exactly(q).sum(1), (4, 1)).astype(np.float16), 4e-3)


def test_it_behaves_as_the_matrix_it_stands_for(make):
    w, _ = make((70, 40))
    q = spoil_padding(quantize(w, "int8"))
    dense = np.asarray(q.to_dense())
    for result, expected in (
        (q.T, dense.T),
        (-q, -dense),
        (q * 2, 2 * dense),
        (w + q, w.to_dense() + dense),
        (q * q, dense**2),
    ):
        assert_trees_close(result.to_dense(), expected)
    assert_trees_close(q.sum(0), dense.sum(0))
    np.testing.assert_array_equal(q.to_scipy().toarray(), dense)
    np.testing.assert_array_equal(q.mask(), w.mask())
    assert q.astype("bfloat16").to_dense().dtype == jnp.bfloat16 and q.astype("bfloat16").values is q.values
    assert (q.nse, q.nbytes) == (w.nse, w.nbytes - 3 * w.values.size + 4 * 40)
    assert all(getattr(q, name) is getattr(w, name) for name in w.pattern.index_names)
    assert repr(q) == f"Quantized({q.matrix}, scale=float32[1,40], float32)"
    q.validate()


def test_split_sets_it_aside_whole():
    w = jaxsparse.prune(normal((16, 4)))
    q = quantize(w, FP8, activations=True)
    tree = {"a": {"kernel": q, "bias": jnp.ones(4)}, "b": {"kernel": q}, "c": [q, w], "d": {}, "e": None}
    params, sparsity = jaxsparse.split(tree)
    assert list(params) == ["a", "c", "d", "e"] and list(params["a"]) == ["bias"] and params["c"][0] is None
    assert sparsity["a"]["kernel"] is sparsity["b"]["kernel"] is q
    assert_trees_equal(jaxsparse.merge(params, sparsity), tree)
    assert jaxsparse.merge(*jaxsparse.split(q)) is q
    assert_trees_equal(serialization.from_bytes(tree, serialization.to_bytes(tree)), tree)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w, q: quantize(w.to_dense(), "int8"), TypeError, "sparse matrix of floats"),
        (lambda w, q: quantize(q.matrix, "int8"), TypeError, "sparse matrix of floats"),
        (lambda w, q: quantize(w, "uint8"), ValueError, "int8 or float8_e4m3fn, not uint8"),
        (lambda w, q: quantize(w, "fp8"), ValueError, "int8 or float8_e4m3fn, not fp8"),
        (lambda w, q: quantize(w, "int8", axis=2), ValueError, "axis must be"),
        (lambda w, q: Quantized(w, q.scale), TypeError, "Use jaxsparse.quantize"),
        (lambda w, q: Quantized(q.matrix, jnp.ones(4)), ValueError, r"must be \[1, 4\] or \[16, 1\]"),
        (lambda w, q: Quantized(q.matrix, jnp.ones((16, 4))), ValueError, "must be"),
        (lambda w, q: Quantized(q.matrix, q.scale, dtype="int8"), TypeError, "dtype must be a float"),
        (lambda w, q: q.with_values(w.values), TypeError, "Use dequantize"),
        (lambda w, q: jnp.ones(5) @ q, TypeError, r"float32\[5\] @ Quantized.*needs 16"),
        (
            lambda w, q: (
                jnp.ones(16) @ jax.tree.map(lambda a: a.astype("bfloat16") if a.dtype == "int8" else a, q)
            ),
            TypeError,
            "8-bit values and a float scale",
        ),
        (lambda w, q: jaxsparse.stack([q, w]), ValueError, "quantised alike"),
        (lambda w, q: jaxsparse.merge(w.values, q), ValueError, "sparsity a whole"),
    ],
)
def test_bad_input(call, error, message):
    w = jaxsparse.prune(normal((16, 4)))
    with pytest.raises(error, match=message):
        call(w, quantize(w, "int8"))


@pytest.mark.parametrize("activations", [False, True])
def test_second_derivatives_in_a_scan(activations):
    q, x = jaxsparse.quantize(semi((32, 32))[0], jnp.int8, activations=activations), normal((2, 32)) / 4

    def curvature(product, loop):
        step = lambda h, _: (jnp.tanh(product(h) / 4), None)
        unrolled = lambda h: step(step(h, None)[0], None)[0]
        loss = lambda h: (jax.lax.scan(step, h, length=2)[0] if loop else unrolled(h)).sum()
        return jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (x,))[1])(x)

    def straight_through(h):
        plain = h @ q.to_dense()
        return plain + jax.lax.stop_gradient(h @ q - plain)

    assert_trees_close(curvature(lambda h: h @ q, loop=True), curvature(straight_through, loop=False), 1e-4)
