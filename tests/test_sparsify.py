"""Run-time 2:4: which entries stay, and what becomes of the second packing."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from helpers import (
    FLOATS,
    PAIRS,
    assert_product,
    assert_same_bits,
    assert_trees_close,
    normal,
    wide,
)
from jax.test_util import check_grads

import jaxsparse
from jaxsparse import SemiSparse, matmul, sparsify, sparsify_like
from jaxsparse._src.formats.semi import primitives, tiles

ROWS = [[i in pair for i in range(4)] for pair in PAIRS]
PATTERNS = np.array([tile for tile in itertools.product(ROWS, repeat=4) if np.all(np.sum(tile, 0) == 2)])


def in_tiles(dense):
    *batch, k, n = dense.shape
    padded = np.pad(dense, [(0, 0)] * len(batch) + [(0, -k % 4), (0, -n % 4)])
    return padded.reshape(*batch, -(-k // 4), 4, -(-n // 4), 4).swapaxes(-3, -2)


def best_mask(x):
    """By trying every pattern in float64."""
    best = PATTERNS[np.einsum("...ij,pij->...p", in_tiles(abs(wide(x))), PATTERNS).argmax(-1)]
    *batch, down, across = best.shape[:-2]
    return best.swapaxes(-3, -2).reshape(*batch, 4 * down, 4 * across)[..., : x.shape[-2], : x.shape[-1]]


def operations(fn, *args):
    """Our custom calls and XLA's products that fn runs, in alphabetical order."""
    text = jax.jit(fn).lower(*args).as_text()
    return sorted(a or b for a, b in re.findall(r"custom_call @jaxsparse_semi_(\w+)|stablehlo\.(dot)", text))


def assert_both_ways(w, dense):
    """Each packing holds the matrix, and the product along each axis reads its own."""
    w.validate(), w.second.validate()
    np.testing.assert_array_equal(wide(w.to_dense()), wide(dense))
    stored = dense.mT if w.pattern.transposed else dense
    np.testing.assert_array_equal(wide(w.second.to_dense()), wide(stored.mT))
    x, y = normal((3, w.shape[-2]), w.dtype), normal((w.shape[-1], 3), w.dtype)
    assert_product(x @ w, x, dense)
    assert_product(w @ y, dense, y)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *(((80, 144), dtype) for dtype in FLOATS),
        ((2, 1, 20, 8), "bfloat16"),
        *((shape, "float32") for shape in [(1, 1), (200, 3, 3), (5, 70), (66, 8), (8, 7)]),
    ],
    ids=str,
)
def test_each_tile_keeps_its_best_pattern(shape, dtype, x64):
    x = normal(shape, dtype)
    mask, w = best_mask(x), sparsify(x)
    assert isinstance(w, SemiSparse) and w.dtype == dtype and len(PATTERNS) == 90
    np.testing.assert_array_equal(w.mask(), mask)
    assert_both_ways(w, np.where(mask, x, np.zeros_like(x)))


def awkward(dtype):
    """Tiles of ties, of zeros, of subnormals, of the largest numbers, of a wide range, and with NaN or infinity."""
    rng, info = np.random.default_rng(0), jnp.finfo(dtype)
    x = normal((32, 80), "float64")
    parts = [
        x.round(),
        0 * x,
        (x * 9).round() * float(info.smallest_subnormal),
        x * float(info.tiny),
        np.tanh(x) * float(info.max),
        x * 2.0 ** rng.integers(-24, 13, x.shape),
        np.where(rng.random(x.shape) < 0.15, rng.choice([np.nan, np.inf, -np.inf], x.shape), x),
    ]
    return np.concatenate(parts).astype(jnp.dtype(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_kernel_and_reference_choose_alike(dtype, x64):
    x = jnp.asarray(awkward(dtype))
    ours, reference = primitives.sparsify(x), jax.jit(tiles.sparsify)(x)
    assert operations(primitives.sparsify, x) == ["sparsify"]
    assert_same_bits(ours[1::2], reference[1::2])
    assert_same_bits(primitives.transpose(ours[0], ours[1], ours[3]), ours[2])
    np.testing.assert_array_equal(wide(ours[0]), wide(reference[0]))
    np.testing.assert_array_equal(wide(ours[2]), wide(reference[2]))


def test_widening_changes_no_choice(x64):
    x = 1 + np.random.default_rng(0).integers(64, size=(32, 32)).astype(np.float32) * np.float32(2**-23)
    assert_same_bits(sparsify(x).meta, sparsify(x.astype(np.float64)).meta)


def test_the_first_pattern_wins_a_tie():
    assert sparsify(jnp.ones((4, 4))).mask().tolist() == PATTERNS[0].tolist()


@pytest.mark.parametrize("rival", [3e38, np.inf])
def test_nan_stays_wherever_it_is(rival):
    x = np.where(np.eye(16, dtype=bool), np.nan, rival).reshape(16, 4, 4).astype(np.float32)
    for w in sparsify(x), sparsify(x, transposable=False):
        np.testing.assert_array_equal(np.isnan(w.to_dense()), np.isnan(x))


def test_a_matrix_that_fits_loses_nothing_however_small():
    x = normal((16, 16)) * 10.0 ** np.random.default_rng(0).integers(-30, 30, (16, 16))
    x = np.where(best_mask(normal((16, 16), seed=1)), x, 0).astype(np.float32)
    np.testing.assert_array_equal(sparsify(x).to_dense(), x)


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "complex64"])
def test_other_dtypes(dtype):
    x = (normal((8, 12)) * 4).round().clip(-15, 15)
    kept = np.asarray(sparsify(x.astype(jnp.dtype(dtype))).to_dense())
    np.testing.assert_array_equal(kept, np.where(best_mask(x), x, 0).astype(kept.dtype))


@pytest.mark.parametrize("shape", [(0, 8), (6, 0), (0, 4, 4)], ids=str)
def test_empty_matrices(shape):
    assert (2 * sparsify(jnp.ones(shape))).to_dense().shape == shape


@pytest.mark.parametrize("shape", [(24, 32), (9, 14)], ids=str)
def test_the_axis_changes_only_which_packing_is_first(shape):
    x = normal(shape)
    w = sparsify(x, -1, transposable=True)
    assert w.pattern.transposed and not w.T.pattern.transposed
    assert_both_ways(w, np.where(best_mask(x), x, 0))


def test_along_one_axis_it_is_prune():
    x = normal((2, 10, 22))
    assert_same_bits(sparsify(x, transposable=False), jaxsparse.prune(x))
    assert_same_bits(sparsify(x, 2, transposable=False), jaxsparse.prune(x.mT).mT)


def test_only_a_transposable_pattern_lets_a_token_see_later_ones():
    h, w = normal((8, 16)), normal((16, 5))
    later = np.concatenate([h[:5], 9 * normal((3, 16), seed=1)])
    pasts = {
        both: [np.asarray(sparsify(tokens, -1, both) @ w)[:5] for tokens in (h, later)]
        for both in (None, False, True)
    }
    np.testing.assert_array_equal(*pasts[None])
    np.testing.assert_array_equal(*pasts[False])
    assert not np.allclose(*pasts[True])


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"sparsify needs a matrix.*\(8,\)"):
        sparsify(jnp.ones(8))
    with pytest.raises(ValueError, match="sparsify: axis must be one of the last two"):
        sparsify(jnp.ones((4, 4, 4)), 0)
    with pytest.raises(TypeError, match="to_dense"):
        sparsify(sparsify(jnp.ones((4, 4))))


@pytest.mark.parametrize(("shape", "axis"), [((16, 20), -2), ((16, 20), -1), ((10, 7), -2)], ids=str)
def test_derivatives_are_those_of_a_masked_matrix(shape, axis):
    dense, x, bias = normal(shape), normal((5, shape[0])), normal(shape[1:])
    mask = best_mask(dense)

    def ours(dense, x):
        w = sparsify(dense, axis, transposable=True)
        return (matmul(x, w, bias=bias, activation="silu") @ w.map(jnp.tanh).T).sum()

    def plain(dense, x):
        w = jnp.where(mask, dense, 0)
        return (jax.nn.silu(x @ w + bias) @ jnp.tanh(w).T).sum()

    def derivatives(loss):
        gradient = jax.grad(loss, (0, 1))
        steepness = lambda *args: sum((g**2).sum() for g in gradient(*args))
        tangents = normal(shape, seed=1), normal(x.shape, seed=1)
        return jax.jvp(gradient, (dense, x), tangents), jax.grad(steepness, (0, 1))(dense, x)

    assert_trees_close(jax.jit(lambda: derivatives(ours))(), jax.jit(lambda: derivatives(plain))())


def test_two_products_of_three_are_sparse():
    def step(dense, x):
        return jax.value_and_grad(lambda dense, x: ((x @ sparsify(dense)) ** 2).sum(), (0, 1))(dense, x)

    operands = normal((32, 48), "bfloat16"), normal((8, 32), "bfloat16")
    assert operations(step, *operands) == ["dot", "expand", "gather", "matmul", "matmul", "sparsify"]


def test_batches_scans_and_stacks():
    dense, x = normal((3, 8, 12)), normal((3, 2, 12))
    expected = np.where(best_mask(dense), dense, 0)
    w = sparsify(dense)
    assert_same_bits(jax.vmap(sparsify, 1)(dense.swapaxes(0, 1)), w)
    assert_same_bits(jaxsparse.stack(map(sparsify, dense)), w)
    assert_product(jax.vmap(lambda x, w: x @ (-w).T)(x, w), x, -expected.mT)
    assert_product(jax.vmap(lambda s: x[0] @ (sparsify(dense[0]) * s).T)(jnp.ones(3))[2], x[0], expected[0].T)

    def loss(dense):
        layer = jax.checkpoint(lambda total, w: (total + (x[0] @ w.T).sum(), None))
        return jax.lax.scan(layer, 0.0, sparsify(dense))[0]

    assert_trees_close(jax.grad(loss)(dense), jnp.where(best_mask(dense), x[0].sum(0), 0))


@pytest.mark.parametrize("shape", [(16, 24), (9, 14)], ids=str)
@pytest.mark.parametrize(
    "fn",
    [
        lambda w, g: w.map(jax.nn.relu).map(jax.nn.gelu).map(jax.nn.silu),
        lambda w, g: w.map(jnp.exp),
        lambda w, g: w.map(lambda values: values * g[0]),
        lambda w, g: w + w * w - w.with_values(3 * w.values),
        lambda w, g: (g * w).T.T / 2,
        lambda w, g: w * jnp.stack([g, -g]),
        lambda w, g: sparsify_like(g, w),
        lambda w, g: sparsify_like(jnp.stack([g, -g]), w),
        lambda w, g: w.astype(jnp.bfloat16),
    ],
    ids=["activations", "exp", "by column", "sums", "dense", "batch", "like", "batch like", "astype"],
)
def test_pointwise_operations_keep_both_packings(fn, shape):
    w, g = sparsify(normal(shape)), normal(shape, seed=1)
    result, one_way = fn(w, g), fn(w.with_values(w.values), g).to_dense()
    np.testing.assert_array_equal(result.mask(), np.broadcast_to(w.mask(), result.shape))
    assert_both_ways(result, jnp.where(w.mask(), one_way, 0))


def test_different_patterns_raise_or_give_nan():
    a, b = sparsify(normal((16, 16))), sparsify(normal((16, 16), seed=1))
    with pytest.raises(ValueError, match="need one pattern, but differ at column"):
        a + b
    product = jax.jit(lambda a, b: a * b)(a, b)
    assert np.isnan(product.values).all()
    assert np.isnan(normal((2, 16)) @ product).all() and np.isnan(product @ normal((16, 2))).all()


def test_a_gated_activation_stays_compressed():
    h, g, w = normal((6, 32)), normal((6, 32), seed=1), normal((32, 5))
    gated = lambda h, g, w: (sparsify(h, -1, transposable=False).map(jax.nn.silu) * g) @ w
    kept = np.asarray(jaxsparse.prune(h.T).mask()).T
    assert_product(gated(h, g, w), np.where(kept, jax.nn.silu(h) * g, 0), w)
    halves = [array.astype(jnp.bfloat16) for array in (h, g, w)]
    assert operations(gated, *halves) == ["gather", "matmul", "pack"]
    backward = jax.jit(jax.grad(lambda *args: gated(*args).sum())).lower(*halves).as_text()
    shapes = re.findall(r"stablehlo\.(?:exponential|logistic).*tensor<(\d+x\d+)x", backward)
    assert shapes and set(shapes) == {"16x6"}
    check_grads(lambda g, w: gated(h, g, w), (g, w), 2, eps=1e-2)


def test_the_second_packing_is_never_stale(tmp_path):
    w, y = sparsify(normal((16, 16))), normal((3, 16))
    params, sparsity = jaxsparse.split({"w": w})
    gradient = jax.grad(lambda params: (y @ jaxsparse.merge(params, sparsity)["w"]).sum())(params)
    optimizer = optax.adamw(0.1)
    stepped = optax.apply_updates(params, optimizer.update(gradient, optimizer.init(params), params)[0])
    other = w.with_values(2 * w.values)
    jaxsparse.save(tmp_path / "w.safetensors", w), jaxsparse.save(tmp_path / "other.safetensors", other)
    for changed, values in [
        (other, other.values),
        (jaxsparse.merge(stepped, sparsity)["w"], stepped["w"]),
        (jaxsparse.load(tmp_path / "w.safetensors"), w.values),
        (jaxsparse.load(tmp_path / "other.safetensors", w), other.values),
        (serialization.from_bytes(w, serialization.to_bytes(other)), other.values),
    ]:
        assert len(jax.tree.leaves(changed)) == 2
        assert_product(y @ changed.T, y, SemiSparse(values, w.pattern).to_dense().T)
    assert w.nbytes == 2 * other.nbytes


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("shape", [(16, 32), (9, 14)], ids=str)
def test_changing_every_float_leaf_leaves_no_stale_packing(shape, wrap):
    noisy = lambda leaf: leaf + normal(leaf.shape, seed=1) if leaf.dtype == np.float32 else leaf
    w, y = jax.tree.map(noisy, sparsify(normal(shape))), normal((3, shape[1]))
    dense = np.where(w.mask(), w.to_dense(), 0)
    assert_product(wrap(lambda w: y @ w.T)(w), y, w.to_dense().T if shape[0] % 4 == 0 else dense.T)


@pytest.mark.parametrize("use", [lambda w: jnp.ones(8) @ w, lambda w: w.to_dense(), lambda w: (2 * w).values])
def test_training_every_leaf_is_refused(use):
    with pytest.raises(TypeError, match=r"second packing stale.*jaxsparse\.split"):
        jax.grad(jax.jit(lambda w: use(w).sum()), allow_int=True)(sparsify(normal((8, 8))))
