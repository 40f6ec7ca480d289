"""Arithmetic on stored values, sums, and the functions on trees of matrices."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from flax.core import freeze
from helpers import assert_trees_close, assert_trees_equal, normal, semi, with_nan_padding

import jaxsparse
from jaxsparse import SemiSparse


def on_stored(w, dense):
    return np.where(w.mask(), dense, 0).astype(np.float32)


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, operator.truediv])
@pytest.mark.parametrize("traced", [False, True])
def test_two_matrices_on_one_pattern(op, traced):
    a, dense = semi((18, 5))
    other = normal((3, 18, 5))
    b = with_nan_padding(SemiSparse.from_dense(other, mask=a.mask()))
    result = (jax.jit(op) if traced else op)(a, b)
    assert_trees_close(result.to_dense(), on_stored(b, op(dense, other)))
    assert np.isfinite(result.values).all()


@pytest.mark.parametrize("shape", [(), (5,), (18, 1), (18, 5), (2, 1, 1), (4, 1, 18, 5)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_scaling_by_a_dense_array(shape, transposed, strict):
    w, dense = semi((2, 5, 18) if transposed else (2, 18, 5))
    w, dense = (w.mT, dense.mT) if transposed else (w, dense)
    scale = normal(shape)
    assert_trees_close((w * scale).to_dense(), dense * scale)
    assert_trees_close((scale * w).to_dense(), dense * scale)
    assert_trees_close((w / jnp.asarray(scale)).to_dense(), dense / scale)


def test_python_scalars_keep_the_dtype():
    w, dense = semi((7, 3), "bfloat16")
    assert_trees_equal((-(2 * w) / 4.0).to_dense(), -(jnp.asarray(dense) / 2))


def test_patterns_that_differ_raise_or_give_nan():
    dense = np.zeros((2, 24, 3), np.float32)
    a = SemiSparse.from_dense(dense + (np.arange(24) % 4 == 0)[:, None].astype(np.float32))
    dense[1, 23, 2] = 1
    b = SemiSparse.from_dense(dense)
    with pytest.raises(ValueError, match=r"differ at column 2, rows 20-23 of matrix \[1\]"):
        a + b
    with pytest.raises(ValueError, match="differ at"):
        jax.jit(lambda: a + b)()
    assert np.isnan(jax.jit(operator.add)(a, b).sum((1, 2))).tolist() == [False, True]
    assert np.isnan(jax.jit(jax.grad(lambda v, a, b: (a.with_values(v) + b).sum()))(a.values, a, b)).any()
    with pytest.raises(TypeError, match="no NaN"):
        jax.jit(operator.add)(a.astype(int), b.astype(int))
    assert jax.jit(lambda a: a + 2 * a)(a.astype(int)).sum() == 3 * 36  # the very same leaves need no check


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: w + np.ones((8, 8)), TypeError, "to_dense"),
        (lambda w: jnp.ones((8, 8)) - w, TypeError, "to_dense"),
        (lambda w: 1 + w, TypeError, "to_dense"),
        (lambda w: 1 / w, TypeError, "to_dense"),
        (lambda w: w @ w, TypeError, "asarray"),
        (lambda w: w + w.T, ValueError, "orientation"),
        (lambda w: w * np.ones(3), ValueError, "does not broadcast"),
        (lambda w: w * "2", TypeError, "a str"),
        (lambda w: w.map(jnp.sum), ValueError, "elementwise"),
        (lambda w: w.map(jnp.add, w.values), TypeError, "takes sparse matrices"),
        (lambda w: jnp.dot(jnp.ones(8), w), TypeError, "SemiSparse"),
        (lambda w: jaxsparse.stack([]), ValueError, "at least one"),
        (lambda w: jaxsparse.stack([w, w.T]), ValueError, "item 1"),
        (lambda w: jaxsparse.stack([w, w.values]), TypeError, "item 1"),
        (lambda w: w != 0, TypeError, "cannot be compared with int. Use mask"),
        (lambda w: w.to_dense() == w, TypeError, "cannot be compared"),
        (lambda w: np.zeros(w.shape) == w, TypeError, "cannot be compared"),
        (lambda w: jaxsparse.merge({"a": w.values}, {"b": w.pattern}), ValueError, "no values for 'b'"),
        (lambda w: jaxsparse.merge({"a": w.values[1:]}, {"a": w.pattern}), TypeError, "at 'a'"),
        (lambda w: jaxsparse.merge({"a": w.values}, {"a": w.meta}), TypeError, "where a pattern belongs"),
    ],
)
def test_bad_operands(call, error, message):
    with pytest.raises(error, match=message):
        call(semi((8, 8))[0])


def test_padding_reaches_no_derivative_of_map():
    w = jaxsparse.prune(1 + abs(normal((9, 2))))
    loss = lambda values, scale: w.with_values(values).map(lambda v: scale * jnp.log(v)).sum()
    by_values, by_scale = jax.grad(loss, (0, 1))(w.values, 2.0)
    np.testing.assert_allclose(by_scale, np.log(w.values[:5]).sum(), rtol=1e-5)
    np.testing.assert_allclose(by_values[:5], 2 / w.values[:5], rtol=1e-5)
    assert not by_values[5:].any()


@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 1), (0, 2), (1, 2), ()], ids=str)
def test_sum(axis):
    w, dense = semi((3, 18, 5))
    assert_trees_close(w.sum(axis), jnp.sum(dense, axis))
    assert_trees_close(w.mT.sum(axis), jnp.sum(dense.mT, axis))


def test_sums_of_narrow_dtypes_do_not_overflow():
    w = jaxsparse.prune(np.full((600, 2), 100, np.int8))
    assert w.sum(0).tolist() == [30000, 30000]
    assert w.astype(bool).sum() == 600
    assert w.astype(jnp.bfloat16).sum() == jnp.bfloat16(60000)


def test_stack():
    matrices, dense = zip(*(semi((2, 18, 5), seed=seed) for seed in range(3)), strict=True)
    np.testing.assert_array_equal(jaxsparse.stack(m.mT for m in matrices).to_dense(), np.stack(dense).mT)
    shared = semi((18, 5))[0].with_values(matrices[0].values)  # one pattern for both of its matrices
    np.testing.assert_array_equal(
        jaxsparse.stack([shared, matrices[1]]).to_dense(), [shared.to_dense(), dense[1]]
    )


@pytest.mark.parametrize("container", [dict, freeze])
def test_split_and_merge(container):
    w = jaxsparse.prune(normal((18, 5)))
    tree = container(
        {"a": {"kernel": w, "bias": jnp.ones(5)}, "b": {"scale": jnp.ones(2)}, "c": (jnp.ones(1), w.T)}
    )
    params, sparsity = jaxsparse.split(tree)
    assert params["a"]["kernel"] is w.values
    assert jax.tree.structure(sparsity) == jax.tree.structure(
        container({"a": {"kernel": w.pattern}, "c": (None, w.T.pattern)})
    )
    assert_trees_equal(jaxsparse.merge(params, sparsity), tree)
    assert_trees_equal(jaxsparse.merge(*jaxsparse.split(w)), w)


def test_a_slash_in_a_key_is_no_step_of_a_path():
    tree = {"a/b": semi((16, 3))[0], "a": {"b": semi((16, 3), seed=1)[0]}}
    assert_trees_equal(jaxsparse.merge(*jaxsparse.split(tree)), tree)


def test_matrices_are_equal_and_hashed_by_identity():
    w, other = semi((16, 3))[0], semi((16, 3))[0]
    for a, b in (w, other), (jaxsparse.quantize(w, "int8"), jaxsparse.quantize(w, "int8")):
        assert [None, b, a].index(a) == 2 and len({a, a, b}) == 2


def test_flax_serialization_knows_the_orientation():
    w = jaxsparse.prune(normal((16, 16)))
    saved = serialization.to_bytes(w)
    assert_trees_equal(serialization.from_bytes(jax.eval_shape(lambda: w), saved), w)
    with pytest.raises(ValueError, match="semi_t_meta"):
        serialization.from_bytes(w.T, saved)


@pytest.mark.parametrize("format", ["2:4", "block", "bitmap", "csr"])
def test_a_negative_power_leaves_zeros_that_the_format_stores(format):
    dense = np.array([[2.0], [0.0], [0.0], [0.0]], np.float32)
    w = jaxsparse.asarray(dense, format, **{"block_shape": (2, 1)} if format == "block" else {})
    for power in lambda w, p: w**p, jax.jit(lambda w, p: w**p):
        assert power(w, -1).to_dense().ravel().tolist() == [0.5, 0, 0, 0]
    gradient = jax.grad(lambda values: (w.with_values(values) ** -1).sum())(w.values)
    assert w.with_values(gradient).to_dense().ravel().tolist() == [-0.25, 0, 0, 0]
