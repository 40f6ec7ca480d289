"""4-bit codes and group scales: their rounding, their layout, their products and their derivatives."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BACKENDS,
    assert_product,
    assert_trees_close,
    assert_trees_equal,
    bitmap,
    block,
    csc,
    csr,
    normal,
    semi,
    wide,
)

import jaxsparse
from jaxsparse import Panels, Quantized, SemiSparse, SparseEfficiencyWarning, matmul, quantize
from jaxsparse._src.core.diagnostics import warn_slow

FP8 = "float8_e4m3fn"
each_code = pytest.mark.parametrize("code", ["int4", "int8", FP8])
MAKERS = {
    "2:4": semi,
    "block": lambda *args: block(args[0], (16, 8), *args[1:]),
    "bitmap": bitmap,
    "csr": csr,
    "csc": csc,
}
each_maker = pytest.mark.parametrize("make", MAKERS.values(), ids=list(MAKERS))
quietly = pytest.mark.filterwarnings("ignore::jaxsparse.SparseEfficiencyWarning")


def over_entries(scale, size, shape, axis=-2):
    return wide(scale).take(np.arange(shape[axis]) // (size or shape[axis]), axis)


def coded(shape, code, size, dtype="float32"):
    """Returns a matrix whose entries every float dtype holds exactly, with junk in its padding, and its dense form."""
    w, dense = semi(shape)
    to_codes = lambda array: (
        np.nan_to_num(np.asarray(array) * 4, nan=7)
        .round()
        .clip(-8, 7)
        .astype("int8" if code == "int4" else code)
    )
    *batch, k, n = shape
    scale = np.random.default_rng(0).integers(1, 16, (*batch, -(-k // (size or k)), n)) / 64
    values = (
        np.where(np.isnan(w.values), w.values, to_codes(w.values)).astype(code)
        if code == FP8
        else to_codes(w.values)
    )
    q = Quantized(w.with_values(values), scale, dtype=dtype, group_size=size, code_dtype=code)
    return q, wide(to_codes(dense)) * over_entries(scale, size, shape)


def test_the_layout_of_4_bit_codes():
    codes = np.arange(20, dtype=np.int8)[:, None] % 16 - 8
    w = jaxsparse.prune(np.ones((40, 1), np.int8))
    q = Quantized(
        w.with_values(np.pad(codes, [(0, 4), (0, 0)])), np.ones((2, 1)), group_size=32, code_dtype="int4"
    )
    assert q.values.dtype == jnp.uint8
    assert np.asarray(q.values).tobytes().hex(" ") == "08 19 2a 3b 4c 5d 6e 7f 08 09 0a 0b 00 00 00 00"
    assert q.matrix.values[:20].tolist() == codes.tolist()
    assert_trees_equal(Quantized(q.matrix.astype(jnp.int4), q.scale, group_size=32), q)
    keys = [
        jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(q)
    ]
    assert keys == ["packed/values", "packed/pattern/semi_meta", "scale_per_32"]


def test_a_weight_takes_three_bits_and_a_quarter():
    q = jax.eval_shape(lambda w: quantize(jaxsparse.prune(w), jnp.int4, group_size=128), jnp.ones((1024, 48)))
    assert 8 * q.nbytes / (1024 * 48) == 3.25
    assert (q.code_dtype, q.group_size, q.matrix.dtype, q.mT.scale.shape) == (
        jnp.int4,
        128,
        jnp.int8,
        (48, 8),
    )


@each_code
@each_maker
@pytest.mark.parametrize(("axis", "size"), [(-2, 32), (-1, 64), (-2, 96), (-2, 1024)])
def test_each_group_is_rounded_to_its_own_scale(code, make, axis, size, strict):
    w, dense = make((2, 130, 140))
    factors = 4.0 ** (np.indices(dense.shape)[axis] // size).astype(np.float32)
    w, dense = w * factors, dense * factors
    q = jax.jit(lambda w: quantize(w, code, axis, group_size=size))(w)
    steps, codes = over_entries(q.scale, size, dense.shape, axis), wide(q.matrix.to_dense())
    assert (
        abs(codes * steps - dense) <= (0.5001 * steps if code != FP8 else steps / 1000 + abs(dense) / 15)
    ).all()
    largest = np.maximum.reduceat(abs(codes), range(0, dense.shape[axis], size), axis)
    assert set(largest.flat) - {0} == {"int4": {7, 8}, "int8": {127}, FP8: {448}}[code] and codes.max() != 8
    assert_trees_equal(q.to_dense(), (codes * steps).astype(np.float32))
    assert_trees_equal(q.mT.to_dense(), q.to_dense().mT)


@each_code
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_rounding_twice_changes_nothing(code, dtype):
    once = quantize(semi((512, 300), dtype)[0], code, group_size=32)
    assert_trees_equal(quantize(once.dequantize(), code, group_size=32).to_dense(), once.to_dense())


@each_code
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_group_of_zeros_gives_zeros_and_one_that_is_not_finite_nan(code, backend):
    dense = np.zeros((64, 6), np.float32)
    dense[0], dense[32] = [0, 0, np.nan, np.inf, -np.inf, 1e-37], [0, 7, 1, 1, 1, 0]
    q = quantize(SemiSparse.from_dense(dense), code, group_size=32)
    assert np.isnan(q.scale).tolist() == [[False, False, True, True, True, False], [False] * 6]
    y = wide(matmul(jnp.ones(64, jnp.bfloat16), q, backend=backend))
    np.testing.assert_allclose(y, [0, 7, np.nan, np.nan, np.nan, 0], rtol=0.01, atol=2e-37)


@each_code
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_largest_floats_stay_finite(code, dtype):
    dense = np.float32([[1, -1]]) * float(jnp.finfo(dtype).max)
    q = quantize(SemiSparse.from_dense(dense.astype(jnp.dtype(dtype))), code, group_size=32)
    np.testing.assert_allclose(wide(q.to_dense()), dense, rtol=0.02)


SIZES = [
    (1, 1, 1, 32), (1, 70, 37, 32), (3, 48, 16, None), (5, 1040, 272, 128), (16, 256, 128, 64), (17, 2080, 144, 96),
    (40, 333, 131, 160), (130, 528, 400, 256), (700, 272, 304, 128), (70, 2052, 2050, 128),
]  # fmt: skip


@quietly
@each_code
@pytest.mark.parametrize(("i", "size"), list(enumerate(SIZES)), ids=str)
def test_products_round_once(code, i, size, strict):
    m, k, n, group_size = size
    q, dense = coded((k, n), code, group_size)
    for j, backend in enumerate(BACKENDS):
        dtype = ("bfloat16", "float16", "float32")[(i + j) % 3]
        x, bias = normal((m, k), dtype), normal((n,), dtype)
        y = matmul(x, q, bias=bias, activation="silu", backend=backend)
        assert y.dtype == dtype
        assert_product(y, x, dense, bias, "silu")
    assert_product(q.T @ x.T, dense.T, x.T)
    assert_product(y @ q.T, y, dense.T)


@each_code
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_weights_keep_their_digits(code, dtype):
    q = quantize(semi((256, 64))[0] / 1000, code, group_size=128)
    x = normal((4, 256), dtype)
    y, expected = matmul(x, q, preferred_element_type=jnp.float32), wide(x) @ wide(q.to_dense())
    assert np.linalg.norm(y - expected) < float(jnp.finfo(dtype).eps) / 2 * np.linalg.norm(expected)


@each_code
def test_a_product_reads_only_the_codes(code):
    q, x = coded((256, 144), code, 64)[0], normal((2, 256), "bfloat16")
    compiled = jax.jit(matmul).lower(x, q).compile()
    assert "jaxsparse_semi_group_matmul" in compiled.as_text()
    assert not re.search(r"(bf16|f32)\[(128|256),144\]", compiled.as_text())


@quietly
@each_code
def test_derivatives_are_those_of_the_dequantised_matrix(code):
    (q, _), x, bias = coded((80, 24), code, 32), normal((3, 80)), normal((24,))

    def loss(product):
        return lambda x, scale, bias: jnp.sin(product(x, q.with_matrix(q.matrix, scale), bias)).sum()

    ours = loss(lambda x, q, bias: matmul(x, q, bias=bias, activation="gelu"))
    plain = loss(lambda x, q, bias: jax.nn.gelu(x @ q.to_dense() + bias))
    for derivative in lambda f: jax.grad(f, (0, 1, 2)), lambda f: jax.jacfwd(jax.grad(f), 1):
        results = (jax.jit(derivative(f))(x, q.scale, bias) for f in (ours, plain))
        assert_trees_close(*results, 1e-4)


@each_code
def test_stacks_are_mapped_scanned_and_broadcast(code):
    (q, dense), x = coded((3, 80, 24), code, 32), normal((3, 5, 80))
    assert_product(x @ q, x, dense)
    assert_product(x[0] @ q, x[0], dense)
    assert_product(jax.vmap(matmul)(x, q), x, dense)
    assert_product(jax.lax.map(lambda layer: x[0] @ layer, q), x[0], dense)
    first = jax.tree.map(lambda leaf: leaf[0], q)
    assert_product(
        jax.vmap(lambda scale: x[0] @ first.with_matrix(first.matrix, scale))(
            first.scale * np.float32([[[1]], [[2]]])
        ),
        x[0],
        np.stack([dense[0], 2 * dense[0]]),
    )
    assert_trees_equal(jaxsparse.stack(jax.tree.map(lambda leaf, i=i: leaf[i], q) for i in range(3)), q)
    with pytest.raises(ValueError, match="quantised alike"):
        jaxsparse.stack([first, quantize(first.dequantize(), code, group_size=64)])


@each_maker
@pytest.mark.parametrize("axis", [-2, -1])
def test_a_product_that_dequantises_says_so(make, axis):
    q, x = quantize(make((64, 48))[0], jnp.int4, axis, group_size=32), normal((3, 64), "bfloat16")
    warn_slow.cache_clear()
    with warnings.catch_warnings(record=True, action="always", category=SparseEfficiencyWarning) as caught:
        y = x @ q
    assert any("dequantises" in str(each.message) for each in caught) == (make is not semi or axis == -1)
    assert_trees_close(y, (x @ q.to_dense()).astype(y.dtype), 1e-2)


@quietly
def test_conversions_keep_the_codes():
    q, dense = coded((96, 40), "int4", 32)
    for format in "csc", "bitmap", "csr":
        other = jaxsparse.asarray(q, format)
        assert (other.code_dtype, other.group_size) == (jnp.int4, 32)
        np.testing.assert_array_equal(jaxsparse.asarray(other, "2:4").to_dense(), dense)
    np.testing.assert_array_equal(q.to_scipy().toarray(), dense)
    np.testing.assert_array_equal(q.mask(), q.matrix.mask())
    x = normal((2, 96))
    for count, axis in (3, -2), (4, -1), (1, -2):
        panels = Panels.from_matrix(other, count, axis)
        assert_product(x @ panels, x, dense)
        assert_product(matmul(x, panels), x, dense)
    with pytest.raises(ValueError, match="2 parts of 48 would cut the groups"):
        Panels.from_matrix(other, 2, -2)


@pytest.mark.parametrize("size", [0, -32, 16, 100, 128.0, "128", True])
def test_a_group_size_that_kernels_cannot_take(size):
    with pytest.raises(ValueError, match="group_size must be a positive multiple of 32"):
        quantize(semi((64, 8))[0], jnp.int4, group_size=size)


@pytest.mark.parametrize("shape", [(1, 8), (3, 8), (8, 2), (2, 1), (2,), (5, 2, 8)])
def test_scales_of_the_wrong_shape(shape):
    with pytest.raises(ValueError, match=r"must be \[2, 8\] for groups of 32"):
        Quantized(coded((64, 8), "int4", 32)[0].matrix, np.ones(shape), group_size=32)


def test_codes_out_of_range_raise_or_give_nan():
    q = coded((2, 64, 8), "int4", 32)[0]
    for code in 8, -9:
        codes = q.matrix.with_values(q.matrix.values.at[1, 3, 2].set(code))
        with pytest.raises(ValueError, match=rf"from -8 to 7, but values\[1, 3, 2\] .* is {code}"):
            q.with_matrix(codes)
        y = jax.jit(lambda codes: jnp.ones(64) @ q.with_matrix(codes))(codes)
        assert np.isnan(y).tolist() == [[False] * 8, [True] * 8]


def test_other_errors():
    q = coded((64, 8), "int4", 32)[0]
    with pytest.raises(ValueError, match="unless group_size is given"):
        Quantized(q.matrix, q.scale)
    with pytest.raises(ValueError, match="neither int4 nor groups"):
        quantize(q.dequantize(), jnp.int8, activations=True, group_size=32)
    with pytest.raises(TypeError, match="cannot be stored as int4"):
        Quantized(q.matrix.astype(FP8), q.scale, group_size=32, code_dtype=jnp.int4)
    with pytest.raises(TypeError, match="Casting every leaf"):
        jnp.ones(64) @ jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), q)
