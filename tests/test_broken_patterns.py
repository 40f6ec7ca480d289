"""A pattern that arithmetic has corrupted, or that was built from bad traced input, never gives a plausible result."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from formats import FORMATS, blocks, each_format
from helpers import BACKENDS, assert_product, csc, csr, normal, pruned, semi, wide
from jax.experimental import checkify

import jaxsparse
from jaxsparse import (
    CSC,
    CSR,
    BlockSparse,
    SemiSparse,
    asarray,
    matmul,
    sampled_matmul,
    softmax,
    sparsify_like,
)

K, N = 32, 16
ARITHMETIC = {
    "doubled": lambda leaf: leaf + leaf,
    "times 8": lambda leaf: 8 * leaf,
    "plus 1": lambda leaf: leaf + 1,
    "less 1": lambda leaf: leaf - 1,
    "negated": lambda leaf: -leaf,
}


def uses(w, backend=None):
    """Everything that reads a pattern, each with values that hold no NaN."""
    (k, n), ones = w.shape[-2:], w.with_values(jnp.ones_like(w.values))
    sampled = sampled_matmul(jnp.ones((k, 3)), jnp.ones((3, n)), w, backend=backend)
    return {
        "x @ w": matmul(jnp.ones((2, k)), ones, activation="relu", backend=backend),
        "w @ x": matmul(ones, jnp.ones((n, 2)), backend=backend),
        "sampled": sampled.values,
        "gradient": jax.grad(
            lambda values: matmul(jnp.ones(k), w.with_values(values), backend=backend).sum()
        )(ones.values),
        "softmax": softmax(ones, backend=backend).values,
        "to_dense": ones.to_dense(),
        "to_coo": ones.to_coo()[2],
        "sparsify_like": sparsify_like(jnp.ones((k, n)), w).values,
        "as a source": sparsify_like(ones, CSR.from_dense(np.ones((k, n), np.float32))).values,
    }


def without_nan(results):
    return [name for name, result in results.items() if not np.isnan(wide(result)).any()]


@pytest.mark.parametrize("backend", BACKENDS)
@each_format
def test_arithmetic_on_every_leaf_gives_nan_under_jit(make, backend):
    w, _ = make((K, N))
    run = jax.jit(functools.partial(uses, backend=backend))
    assert len(without_nan(run(w))) == len(run(w))
    for name, fn in ARITHMETIC.items():
        assert without_nan(run(jax.tree.map(fn, jax.device_get(w)))) == [], name


@each_format
def test_arithmetic_on_every_leaf_raises_when_it_is_concrete(make):
    w = jax.tree.map(ARITHMETIC["doubled"], make((K, N))[0])
    x = jnp.ones((N, N))
    for use in [
        lambda: w @ x,
        jax.jit(lambda: w @ x),
        lambda: w.sum(0),
        lambda: w * x[0],
        w.to_dense,
        w.to_coo,
        w.mask,
        lambda: softmax(w),
        lambda: asarray(w, "block", block_shape=(1, 1)),
        lambda: sparsify_like(jnp.ones((K, N)), w),
        lambda: sampled_matmul(jnp.ones((K, N)), x, w.pattern),
        lambda: jaxsparse.quantize(w, jnp.int8),
    ]:
        with pytest.raises(ValueError, match=r"corrupt.*Arithmetic on every leaf"):
            use()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("m", [1, 40, 700])
@pytest.mark.parametrize("make", [semi, blocks(64, 64), csc], ids=["semi", "block", "csc"])
def test_tensor_core_and_8_bit_products_notice_too(make, m, backend):
    w, dense = make((2, 256, 256), "bfloat16")
    x, second = normal((m, 256), "bfloat16"), np.array([1, 2])

    @jax.jit
    def products(w):
        matrices = w, jaxsparse.quantize(w, jnp.int8), jaxsparse.quantize(w, jnp.int8, activations=True)
        double = lambda leaf: leaf * second.reshape(2, *[1] * (leaf.ndim - 1)).astype(leaf.dtype)
        broken = jax.tree.map(
            lambda leaf: double(leaf) if leaf.dtype in ("int32", "uint16") else leaf, matrices
        )
        return [matmul(x, each, backend=backend) for each in broken]

    results = products(w)
    assert_product(results[0][0], x, dense[0])
    for y in results:
        assert not np.isnan(wide(y[0])).any() and np.isnan(wide(y[1])).mean() > 0.9


def test_a_concrete_pattern_is_validated_once_and_a_new_one_not_at_all(monkeypatch):
    w, calls = csr((K, N))[0], []
    validate = type(w.pattern).validate_indices
    monkeypatch.setattr(type(w.pattern), "validate_indices", lambda self: calls.append(validate(self)))
    for each in (
        w,
        w,
        2 * w,
        CSR.from_dense(jnp.ones((K, N))),
        jaxsparse.prune(normal((K, N)), "unstructured", 0.5),
    ):
        each @ jnp.ones(N), jnp.ones(N) @ each.T
    assert len(calls) == 1


def overfull():
    dense = pruned((K, N))
    dense[20:24, 3] = 1
    return dense


EDGES = np.arange(3), np.array([0, 1, 99])
BAD_INPUT = {
    "third value": (SemiSparse.from_dense, overfull()),
    "nblocks": (lambda w: BlockSparse.from_dense(w, (4, 4), 2), normal((K, N))),
    "block index": (
        lambda at: BlockSparse.from_bsr(jnp.ones((3, 2, 2)), at, np.array([0, 1, 3]), (4, 6)),
        EDGES[1],
    ),
    "nse": (lambda w: CSC.from_dense(w, 2), normal((K, N))),
    "edge": (lambda at: CSR.from_coo(EDGES[0], at, jnp.ones(3), (4, 4)), EDGES[1]),
    "cached transpose": (
        lambda at: CSR.from_coo(EDGES[0], at, jnp.ones(3), (4, 4)).with_transpose(),
        EDGES[1],
    ),
    "indptr": (lambda at: CSR.from_arrays(jnp.ones(3), EDGES[0], at, (2, 4)), EDGES[1]),
    "converted": (lambda at: asarray(CSR.from_coo(EDGES[0], at, jnp.ones(3), (4, 4)), "csc"), EDGES[1]),
    "to blocks": (
        lambda w: asarray(SemiSparse.from_dense(w), "block", block_shape=(4, 4), nblocks=32),
        overfull(),
    ),
    "to 2:4": (lambda w: asarray(CSR.from_dense(w, 2), "2:4"), normal((K, N))),
    "too small": (lambda w: asarray(jaxsparse.prune(w), "csr", nse=5), normal((K, N))),
    "two patterns": (lambda w: jaxsparse.prune(w) + jaxsparse.prune(w[::-1]), normal((K, N))),
    "stacked": (lambda w: jaxsparse.stack([CSR.from_dense(w, 2), CSR.from_dense(w, K * N)]), normal((K, N))),
}


@pytest.mark.parametrize("fault", BAD_INPUT)
def test_bad_traced_input_shows_in_everything_that_uses_the_pattern(fault):
    build, given = BAD_INPUT[fault]
    w = jax.jit(build)(given)
    assert without_nan(jax.jit(uses)(w)) == []
    assert np.isnan(w.with_values(jnp.ones_like(w.values)).to_dense()).any()
    for use in w.mask, w.pattern.validate, w.with_values(jnp.ones_like(w.values)).validate:
        with pytest.raises(ValueError, match="built under jit or vmap from input that did not fit"):
            use()


def test_graph_attention_invents_no_edge_and_spares_the_other_graphs():
    h = normal((4, 3))

    def attend(rows):
        return softmax(sampled_matmul(h, h.T, CSR.from_coo(rows, EDGES[0], jnp.ones(3), (4, 4)))) @ h

    good, bad = jax.jit(jax.vmap(attend))(np.stack(EDGES))
    assert np.isnan(bad).all()
    np.testing.assert_allclose(good[:3], h[:3], rtol=1e-6)


def test_rows_that_lost_their_entries_are_nan():
    assert np.isnan(jax.jit(lambda w: CSR.from_dense(w, nse=2) @ jnp.ones(4))(jnp.eye(4))).all()
    none = jnp.zeros(0, int)
    assert np.isnan(
        jax.jit(lambda n: CSR.from_coo(none, none, jnp.zeros(0), (2, 2), count=n) @ jnp.ones(2))(1)
    ).all()


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "panels"])
def test_checkify_finds_no_fault_in_a_sound_matrix(name):
    """`checkify` cannot follow a scatter under `vmap`, which stacks and panels take."""
    w, dense = FORMATS[name].make((10, 7))

    def everything(w, dense):
        built = [
            CSR.from_dense(dense, 70),
            BlockSparse.from_dense(dense, (4, 2), 14),
            CSC.from_coo(*w.to_coo(), w.shape).with_transpose(),
            asarray(w, "block", block_shape=(3, 3), nblocks=13),
            operator.add(w, 0 * jnp.ones(7) * w),
            sparsify_like(w, w),
        ]
        others = softmax(w.T).to_dense(), jaxsparse.quantize(w, jnp.int8).to_dense(), w.mask()
        return [each.to_dense() for each in (w, *built)], others

    error, (results, _) = jax.jit(checkify.checkify(everything, checkify.index_checks))(w, dense)
    assert error.get() is None
    for result in results:
        np.testing.assert_array_equal(result, dense)


@pytest.mark.parametrize("make", [csr, blocks(1, 1)], ids=["csr", "block"])
def test_xla_does_not_evaluate_a_pattern_that_jit_closes_over(make):
    """It takes seconds to fold the constants of a large graph. A scatter that is still there was not folded."""
    w, _ = make((K, N))
    assert "scatter" in jax.jit(lambda x: x[w.to_coo()[0]]).lower(jnp.ones(K)).compile().as_text()
