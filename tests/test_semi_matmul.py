"""What is particular to the 2:4 products, and the arguments of `matmul`. Every matrix here has NaN in its padding."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ACTIVATIONS, BACKENDS, assert_product, normal, pruned, semi, wide

from jaxsparse import SemiSparse, matmul


@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 4096, 4096), (48, 14336, 1024), (1300, 1024, 4096), (3, 2051, 2053), (70, 2051, 2053)],
)
def test_model_sizes_are_exact_on_small_integers(m, k, n, backend):
    dense, x = np.round(pruned((k, n))), np.round(normal((m, k)))
    bias = np.arange(n, dtype=np.float32)
    w = SemiSparse.from_dense(dense.astype(jnp.bfloat16))
    y = matmul(x.astype(jnp.bfloat16), w, bias=bias, preferred_element_type="float32", backend=backend)
    np.testing.assert_array_equal(y, x @ dense + bias)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("tokens", [(), (3,), (2, 40)], ids=str)
def test_both_sides_transposed_or_not(tokens, dtype, backend):
    w, dense = semi((38, 24), dtype)
    for w_, dense_ in (w, dense), (w.T, dense.T):
        x = normal((*tokens, w_.shape[0]), dtype)
        assert_product(matmul(x, w_, backend=backend), x, dense_)
        x = normal((*tokens[:-1], w_.shape[1], *tokens[-1:]), dtype)
        assert_product(matmul(w_, x, backend=backend), dense_, x)


@pytest.mark.parametrize("m", [1, 64, 300])
def test_the_slow_side_sums_in_float32(m):
    (w, dense), x = semi((72, 4104), "bfloat16"), normal((m, 4104), "bfloat16")
    assert_product(x @ w.T, x, dense.T)


def test_the_operator_takes_numpy_and_jax_arrays():
    (w, dense), x = semi((8, 8)), normal((8, 8))
    for array in x, jnp.asarray(x):
        assert_product(array @ w, x, dense)
        assert_product(w @ array, dense, x)
    with jax.disable_jit():
        assert_product(x @ w, x, dense)


@pytest.mark.parametrize(("m", "k", "n"), [s for s in itertools.product([0, 3], repeat=3) if 0 in s])
def test_empty_dimensions(m, k, n):
    (w, dense), x, bias = semi((k, n)), normal((m, k)), normal((n,))
    assert_product(matmul(x, w, bias=bias, activation="relu"), x, dense, bias, "relu")
    assert_product(w.T @ x.T, dense.T, x.T)
    gradients = jax.grad(lambda x, v: (x @ w.with_values(v)).sum(), (0, 1))(x, w.values)
    assert [g.shape for g in gradients] == [x.shape, w.values.shape]
    assert not any(g.any() for g in gradients)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("m", "dtype"), [(3, "bfloat16"), (70, "float16"), (1100, "bfloat16"), (2, "float32"), (20, "float64")]
)
def test_bias_and_activation_round_once(m, dtype, activation, backend, x64, strict):
    (w, dense), x, bias = semi((24, 264), dtype), normal((m, 24), dtype), normal((264,), dtype)
    assert_product(
        matmul(x, w, bias=bias, activation=activation, backend=backend), x, dense, bias, activation
    )


@pytest.mark.parametrize("sparse_first", [False, True])
@pytest.mark.parametrize("shape", [(), (1,), (6,), (6, 1), (1, 6), (6, 6), (2, 1, 1), (1, 1, 6)], ids=str)
def test_any_bias_that_broadcasts(shape, sparse_first, strict):
    (w, dense), x, bias = semi((6, 6)), normal((2, 6, 6)), normal(shape)
    if sparse_first:
        assert_product(matmul(w.T, x, bias=bias, activation="silu"), dense.T, x, bias, "silu")
    else:
        assert_product(matmul(x, w, bias=bias, activation="silu"), x, dense, bias, "silu")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_passes_through(activation, backend):
    w, _ = semi((16, 8), "bfloat16")
    w = w.with_values(w.values.at[3, 5].set(np.nan))
    y = matmul(normal((2, 16), "bfloat16"), w, activation=activation, backend=backend)
    assert np.isnan(wide(y)).tolist() == [[i == 5 for i in range(8)]] * 2


@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_results_round_as_a_cast_does(dtype, backend):
    every = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    every = every[~((abs(wide(every)) < 1e-30) & (wide(every) != 0))]  # CPUs flush float32 subnormals
    w = SemiSparse.from_dense(every[None])
    for scale in 1.0, 1.5, 1.0078125:
        y = matmul(np.full(1, scale, every.dtype), w, backend=backend)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(
                wide(y), wide((every.astype(np.float32) * np.float32(scale)).astype(every.dtype))
            )


@pytest.mark.parametrize(
    ("x_dtype", "w_dtype", "preferred", "expected"),
    [
        ("float32", "bfloat16", None, "float32"),
        ("bfloat16", "float16", None, "float32"),
        ("int32", "float16", None, "float16"),
        ("bfloat16", "bfloat16", "float32", "float32"),
        ("bfloat16", "bfloat16", "float16", "float16"),
        ("float32", "float32", "bfloat16", "bfloat16"),
        ("float32", "float32", "float64", "float64"),
        ("int8", "int8", None, "int32"),
        ("int8", "int8", "float32", "float32"),
        ("complex64", "float32", None, "complex64"),
    ],
)
def test_result_dtypes(x_dtype, w_dtype, preferred, expected, x64):
    dense, x = np.round(pruned((40, 8)) * 9), np.round(normal((3, 40)) * 9)
    w = SemiSparse.from_dense(dense.astype(jnp.dtype(w_dtype)))
    y = matmul(x.astype(jnp.dtype(x_dtype)), w, preferred_element_type=preferred)
    assert y.dtype == expected
    assert (np.asarray(y) == (x @ dense).astype(y.dtype)).all()


def test_a_float32_bias_does_not_widen_the_result():
    (w, dense), x, bias = semi((24, 8), "bfloat16"), normal((3, 24), "bfloat16"), normal((8,))
    y = matmul(x, w, bias=bias)
    assert y.dtype == "bfloat16"
    assert_product(y, x, dense, bias)


@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize("m", [2, 40, 1100])
def test_a_corrupt_pattern_spoils_only_its_own_columns(m, backend):
    (w, dense), x = semi((72, 136), "bfloat16"), normal((m, 72), "bfloat16")
    noise = np.random.default_rng(0).integers(2**16, size=(5, 64), dtype=np.uint16)
    corrupt = jax.tree.map(lambda leaf: leaf.at[:, :64].set(noise) if leaf.dtype == np.uint16 else leaf, w)
    y = jax.jit(functools.partial(matmul, backend=backend))(x, corrupt)
    assert_product(y[:, 64:], x, dense[:, 64:])
    assert np.isnan(wide(y[:, :64])).mean() > 0.99


def test_results_repeat_from_many_threads_and_many_calls_in_one_program():
    w, _ = semi((512, 1024), "bfloat16")
    inputs = [normal((m, 512), "bfloat16") for m in range(1, 33)]
    many = jax.jit(
        lambda inputs, w: [x @ w for x in inputs]
    )  # handlers share XLA's pool, and must not deadlock
    expected = [np.asarray(y) for y in many(inputs, w)]
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(functools.partial(many, inputs), [w] * 8):
            assert all(map(np.array_equal, results, expected))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda w: jnp.ones((2, 7)) @ w,
            TypeError,
            r"float32\[2,7\] @ SemiSparse\(float32\[8,3\].*has 7 features.*needs 8",
        ),
        (lambda w: w @ jnp.ones((8, 2)), TypeError, "Did you mean its transpose"),
        (lambda w: 2.0 @ w, TypeError, "scalar"),
        (lambda w: [1.0] * 8 @ w, TypeError, "a list"),
        (lambda w: jnp.ones((2, 1, 8)) @ w.with_values(jnp.ones((3, 8, 3))), ValueError, "do not broadcast"),
        (
            lambda w: jnp.ones(8) @ jax.tree.map(jnp.float32, w),
            TypeError,
            r"float32\[8\] @ .*meta must be uint16",
        ),
        (lambda w: jax.tree.map(jnp.float32, w).to_dense(), TypeError, "meta must be uint16"),
        (lambda w: jnp.ones(8, "float8_e4m3fn") @ w, TypeError, r"float8_e4m3fn\[8\] @ SemiSparse"),
        (lambda w: matmul(jnp.ones(8), jnp.ones((8, 3))), TypeError, "one sparse operand"),
        (lambda w: matmul(jnp.ones(8), w, bias=jnp.ones(4)), ValueError, r"float32\[4\] does not broadcast"),
        (lambda w: matmul(jnp.ones(8), w, bias=jnp.ones((2, 3))), ValueError, "does not broadcast"),
        (lambda w: matmul(jnp.ones(8), w, bias=1j), TypeError, "does not fit float32"),
        (lambda w: matmul(jnp.ones(8), w, activation="tanh"), ValueError, "activation must be one of"),
        (lambda w: matmul(jnp.ones(8, int), w.astype(int), activation="gelu"), TypeError, "real float"),
        (lambda w: matmul(jnp.ones(8), w, backend="cuda"), ValueError, "backend must be one of"),
        (lambda w: matmul(jnp.ones(8), w, precision="utmost"), ValueError, "[Pp]recision"),
        (lambda w: matmul(jnp.ones(8), w, preferred_element_type="int32"), TypeError, "cannot hold"),
        (
            lambda w: matmul(jnp.ones(8, int), w.astype(int), backend="native"),
            TypeError,
            "no kernel for int32",
        ),
    ],
)
def test_bad_operands_raise_while_tracing(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call, semi((8, 3))[0])
