import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same_bits, bitmap, block, csc, csr, normal, semi

from jaxsparse import CSR, merge, prune, quantize, sparsify_like, split

MAKERS = {
    "dense": lambda shape, seed: (normal(shape, seed=seed),) * 2,
    "2:4": semi,
    "2:4.T": lambda shape, seed: [w.mT for w in semi((*shape[:-2], shape[-1], shape[-2]), seed=seed)],
    "block": block,
    "block.T": lambda shape, seed: [
        w.mT for w in block((*shape[:-2], shape[-1], shape[-2]), (2, 4), seed=seed)
    ],
    "other block": functools.partial(block, block_shape=(3, 5)),
    "bitmap": bitmap,
    "csr": csr,
    "csc": csc,
}


@pytest.mark.parametrize("source", MAKERS)
@pytest.mark.parametrize("target", ["2:4.T", "bitmap", "block", "block.T", "csr", "csc"])
def test_any_format_at_any_pattern(source, target, strict):
    (x, dense), (like, _) = MAKERS[source]((2, 21, 13), seed=1), MAKERS[target]((2, 21, 13), seed=2)
    result = sparsify_like(x, like)
    assert_same_bits(result.pattern, like.pattern)
    np.testing.assert_array_equal(result.to_dense(), np.where(like.mask(), dense, 0))
    assert np.isfinite(result.values).all()


@pytest.mark.parametrize("source", ["dense", "csc"])
def test_batches_broadcast(source):
    for mine, theirs in ((3,), ()), ((), (2,)), ((3, 1), (2,)):
        (x, dense), (like, _) = MAKERS[source]((*mine, 8, 6), seed=1), csr((*theirs, 8, 6))
        np.testing.assert_array_equal(sparsify_like(x, like).to_dense(), np.where(like.mask(), dense, 0))
    (x, dense), (like, _) = MAKERS[source]((2, 3, 8, 6), seed=1), csr((2, 8, 6))
    np.testing.assert_array_equal(
        sparsify_like(x, like.pattern).to_dense(), np.where(like.mask()[:, None], dense, 0)
    )


@pytest.mark.parametrize("make", [semi, bitmap, block, csr])
def test_transforms(make):
    (x, _), (like, _), weights = make((2, 16, 8), seed=1), make((2, 16, 8), seed=2), normal((2, 16, 8))

    def loss(values):
        return (jax.vmap(sparsify_like)(x.with_values(values), like).to_dense() * weights).sum()

    gradient = x.with_values(jax.jit(jax.grad(loss))(x.values))
    np.testing.assert_array_equal(gradient.to_dense(), np.where(x.mask() & like.mask(), weights, 0))


def test_repeats_quantised_values_and_nothing():
    twice = CSR.from_coo([0, 0, 1], [1, 1, 0], jnp.array([1.0, 2.0, 4.0]), (2, 2), sum_duplicates=False)
    for x in twice, twice.to_dense():
        assert sparsify_like(x, twice).to_dense().tolist() == [[0, 3], [4, 0]]
    q = quantize(prune(normal((8, 4))), jnp.int8)
    assert_same_bits(sparsify_like(q, q), q.dequantize())
    nothing = CSR.from_dense(jnp.zeros((2, 2)))
    assert not sparsify_like(nothing, twice).values.any() and not sparsify_like(twice, nothing).values.any()


def test_huge_matrices_are_not_expanded():
    shape = 10**6, 2**31 - 1
    x = CSR.from_coo([5, 5, 7], [1, 2**31 - 2, 3], jnp.array([1.0, 2.0, 3.0]), shape)
    assert sparsify_like(x, CSR.from_coo([5, 6], [2**31 - 2, 3], jnp.ones(2), shape)).values.tolist() == [
        2,
        0,
    ]


def test_bad_arguments():
    w = prune(normal((2, 8, 4)))
    with pytest.raises(TypeError, match="needs a sparse matrix or its pattern"):
        sparsify_like(w, w.mask())
    with pytest.raises(TypeError, match="not of a dict"):
        sparsify_like({}, w)
    for shape in (4, 8), (4,), (3, 8, 4):
        with pytest.raises(ValueError, match=r"the pattern is for shape \(2, 8, 4\)"):
            sparsify_like(jnp.ones(shape), w)


@pytest.mark.parametrize("pattern", ["unstructured", (4, 4)])
def test_gradual_pruning_equals_masked_dense_training(pattern):
    """The recipe of docs/pruning.md."""
    x, y, tx = normal((64, 16)), normal((64, 12)), optax.adam(0.05)
    dense = jnp.asarray(normal((16, 12)))
    w = prune(dense, pattern, 0.0)
    state, dense_state = tx.init(w.values), tx.init(dense)

    def loss(w):
        return jnp.square(x @ w - y).mean()

    for amount in 0.25, 0.5, 0.75:
        old, w = w, prune(w.to_dense(), pattern, amount)
        state = optax.tree_utils.tree_map_params(
            tx, lambda moment, old=old, w=w: sparsify_like(old.with_values(moment), w).values, state
        )
        values, sparsity = split(w)
        for _ in range(3):
            updates, state = tx.update(jax.grad(lambda v, s=sparsity: loss(merge(v, s)))(values), state)
            values = values + updates
            updates, dense_state = tx.update(jax.grad(loss)(dense * w.mask()), dense_state)
            dense = (dense + updates) * w.mask()
        w = merge(values, sparsity)
        np.testing.assert_allclose(w.to_dense(), dense, atol=1e-5)
    assert state[0].mu.size == w.nse == 48
