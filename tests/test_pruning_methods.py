"""Magnitude, Wanda and SparseGPT on single layers, against plain float64 versions of the papers' algorithms."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, wide
from models import correlated
from plain_pruning import error, lowest, plain_sparsegpt

from jaxsparse import BlockSparse, SemiSparse, prune, prune_model

METHODS = ["magnitude", "wanda", "sparsegpt"]
PATTERNS = [("2:4", None), ("3:7", None), ("unstructured", 0.7), ((8, 4), 0.5)]


def pruned(w, x, method, pattern="2:4", amount=None):
    return np.asarray(
        prune_model({"w": w}, pattern, amount, method=method, calibrate=lambda p: x @ p["w"])["w"]
    )


@pytest.mark.parametrize(("pattern", "amount"), PATTERNS)
@pytest.mark.parametrize(("shape", "tokens"), [((400, 96), 2000), ((64, 200), 500), ((256, 128), 40)])
def test_sparsegpt_is_within_2_percent_of_float64(shape, tokens, pattern, amount):
    w, x = normal(shape), correlated(tokens, shape[0])
    ours, theirs = pruned(w, x, "sparsegpt", pattern, amount), plain_sparsegpt(w, x, pattern, amount)
    print(f"relative to float64: {error(x, w, ours) / error(x, w, theirs) - 1:+.1e}")
    assert error(x, w, ours) == pytest.approx(error(x, w, theirs), rel=0.02)


def test_sparsegpt_in_float64_is_the_same_algorithm(x64):
    w, x = normal((270, 10), "float64"), wide(correlated(600, 270))
    np.testing.assert_allclose(pruned(w, x, "sparsegpt"), plain_sparsegpt(w, x, "2:4", None), atol=1e-9)


@pytest.mark.parametrize(("pattern", "amount"), PATTERNS)
def test_sparsegpt_beats_wanda_beats_magnitude(pattern, amount):
    w, x, unseen = normal((256, 128)), correlated(2000, 256), correlated(2000, 256, seed=5)
    magnitude, wanda, sparsegpt = (
        error(unseen, w, pruned(w, x, method, pattern, amount)) for method in METHODS
    )
    assert sparsegpt < wanda < magnitude


@pytest.mark.parametrize(("pattern", "amount"), PATTERNS)
def test_magnitude_is_prune(pattern, amount):
    w = normal((3, 37, 22))
    np.testing.assert_array_equal(prune_model([w], pattern, amount)[0], prune(w, pattern, amount).to_dense())


def test_wanda_ranks_within_each_output():
    w, x = normal((40, 24)), correlated(100, 40)
    scores = abs(wide(w)) * np.linalg.norm(wide(x), axis=0)[:, None]
    np.testing.assert_array_equal(pruned(w, x, "wanda", "unstructured", 0.75), w * ~lowest(scores, 30, 0))
    np.testing.assert_array_equal(pruned(w, x, "wanda"), prune(w, scores=scores).to_dense())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("shape", "dtype"), [((141, 7), "bfloat16"), ((3, 5), "float16")])
def test_counts_are_exact_at_any_shape(method, shape, dtype, strict):
    w, x = normal(shape, dtype), correlated(50, shape[0]).astype(dtype)
    for amount in 0, 0.37, 1:
        result = pruned(w, x, method, "unstructured", amount)
        assert result.dtype == w.dtype and np.count_nonzero(result) == round((1 - amount) * w.size)
        assert amount or (result == w).all()
    assert np.count_nonzero(pruned(w, x, method)) == SemiSparse.from_dense(pruned(w, x, method)).nse
    blocks = BlockSparse.from_dense(pruned(w, x, method, (3, 2), 0.6), (3, 2))
    assert len(blocks.values) == len(prune(w, (3, 2), 0.6).values)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("kept", "size"), [(1, 2), (4, 8), (6, 8), (2, 5), (3, 3), (16, 48), (100, 200), (5, 999)]
)
def test_n_of_every_m_stay_and_a_short_last_group_keeps_as_many(kept, size, method):
    w, x = normal((301, 6)), correlated(400, 301)
    result = pruned(w, x, method, f"{kept}:{size}")
    for group in np.split(result, range(size, 301, size)):
        assert (np.count_nonzero(group, 0) == min(kept, len(group))).all()
    if method == "magnitude":
        groups = np.split(w, range(size, 301, size))
        np.testing.assert_array_equal(
            result, np.concatenate([group * ~lowest(abs(group), len(group) - kept, 0) for group in groups])
        )


@pytest.mark.parametrize(
    ("pattern", "amount", "message"),
    [("5:4", None, "cannot keep 5"), ("0:4", None, "must be"), ("1:4", 0.5, "always drops 0.75")],
)
def test_an_impossible_n_of_m_is_refused(pattern, amount, message):
    with pytest.raises(ValueError, match=message):
        prune(normal((8, 8)), pattern, amount)


def awkward(kind):
    x = correlated(300, 160)
    return {
        "dead": x * (np.arange(160) % 4 > 1),
        "all dead": x * 0,
        "identical": x[:, :1].repeat(160, 1),
        "one sample": x[:1],
        "no sample": x[:0],
        "one huge": x * np.where(np.arange(160) == 7, 1e6, 1).astype(np.float32),
        "tiny": x * np.float32(1e-15),
    }[kind]


@pytest.mark.parametrize("method", ["wanda", "sparsegpt"])
@pytest.mark.parametrize(
    "kind", ["dead", "all dead", "identical", "one sample", "no sample", "one huge", "tiny"]
)
def test_awkward_inputs_give_finite_weights(kind, method):
    w, x = normal((160, 16)), awkward(kind)
    for pattern in "2:4", "unstructured":
        result = pruned(w, x, method, pattern, 0.5)
        assert np.isfinite(result).all() and np.count_nonzero(result) == w.size // 2
        if kind == "dead":
            assert error(x, w, result) == 0
        elif not x.any() and pattern == "2:4":
            np.testing.assert_array_equal(result, prune(w).to_dense())
        elif method == "sparsegpt" and x.any():
            assert error(x, w, result) < error(x, w, pruned(w, x, "magnitude", pattern, 0.5))


def test_a_slightly_indefinite_hessian_gets_more_damping():
    from jaxsparse._src.pruning.sparsegpt import by_sparsegpt

    hessian = jnp.ones((8, 8)) - 0.05 * jnp.eye(8)
    assert np.isfinite(by_sparsegpt(jnp.asarray(normal((8, 3))), hessian, "2:4", 12)).all()


@pytest.mark.parametrize("method", METHODS)
def test_zeros_stay_zeros(method):
    w, x = np.asarray(prune(normal((64, 32)), "unstructured", 0.3).to_dense()), correlated(200, 64)
    for pattern, amount in PATTERNS:
        assert not pruned(w, x, method, pattern, amount)[w == 0].any()


def test_what_is_not_finite_is_refused():
    w, x = normal((8, 4)), correlated(20, 8)
    with pytest.raises(ValueError, match="the inputs of 'w' hold NaN"):
        pruned(w, x * np.float32(np.nan), "wanda")
    with pytest.raises(ValueError, match="'w' holds NaN"):
        pruned(w * np.float32(np.inf), x, "sparsegpt")
    with pytest.raises(ValueError, match="weights of 'w' overflow float16"):
        pruned(np.full((8, 4), 60000, np.float16), np.ones((3, 8), np.float32), "sparsegpt")
