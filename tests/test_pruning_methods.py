"""Each method on single layers, beside the others and beside plain float64 versions of the papers' algorithms."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import as_dense, normal, wide
from models import correlated
from plain_pruning import error, lowest, plain_sparsegpt

from jaxsparse import BlockSparse, SemiSparse, load_torch, prune, prune_model
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.pruning import admm

METHODS = ["magnitude", "wanda", "sparsegpt", "admm"]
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
def test_admm_beats_sparsegpt_beats_wanda_beats_magnitude(pattern, amount):
    w, x, unseen = normal((256, 128)), correlated(2000, 256), correlated(2000, 256, seed=5)
    magnitude, wanda, sparsegpt, best = (
        error(unseen, w, pruned(w, x, method, pattern, amount)) for method in METHODS
    )
    assert best < sparsegpt < wanda < magnitude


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


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "admm"])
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
        elif method != "wanda" and x.any():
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


def test_admm_is_the_default_with_apply_and_data():
    w, x = normal((64, 8)), correlated(200, 64)
    (result,) = prune_model([w], apply=lambda p, x: x @ p[0], data=[x])
    np.testing.assert_array_equal(result, pruned(w, x, "admm"))


@pytest.mark.parametrize(("pattern", "amount"), PATTERNS)
def test_admm_does_not_depend_on_the_units_of_each_input(pattern, amount):
    w, x = normal((96, 32)), correlated(500, 96)
    units = np.exp2(np.round(normal((96,), seed=7) * 12))
    scaled = pruned(w / units[:, None], x * units, "admm", pattern, amount) * units[:, None]
    assert error(x, w, scaled) == pytest.approx(error(x, w, pruned(w, x, "admm", pattern, amount)), rel=0.01)


def test_admm_gives_no_huge_weights_to_an_input_that_barely_moved():
    w, x = normal((64, 32)), correlated(300, 64)
    x[:, ::3] *= 1e-5
    result = pruned(w, x, "admm", "3:4")
    assert abs(result[::3]).max() < 2 * abs(w).max()


def test_admm_leaves_the_kept_entries_near_their_least_squares_fit():
    w, x = wide(normal((48, 6))), wide(correlated(600, 48))
    result = pruned(w.astype("float32"), x.astype("float32"), "admm")
    best = np.zeros_like(w)
    for j, kept in enumerate((result != 0).T):
        best[kept, j] = np.linalg.lstsq(x[:, kept], x @ w[:, j])[0]
    assert error(x, w, result) < 1.02 * error(x, w, best)


@pytest.mark.parametrize(("pattern", "amount"), [("1:4", None), ("unstructured", 0.8), ((4, 4), 0.5)])
def test_admm_beats_sparsegpt_on_the_classifier_of_waves(pattern, amount):
    examples = Path(__file__).parents[1] / "examples"
    weights = jax.tree.map(
        lambda w: as_dense(w).astype("float32"), load_torch(examples / "waves.safetensors"), is_leaf=is_matrix
    )
    seen, unseen = np.split(
        np.asarray(load_torch(examples / "waves_test.safetensors")["inputs"], "float32"), [192]
    )

    def logits(weights, x):
        for name in "fc1", "fc2":
            x = jax.nn.relu(x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"])
        return x @ weights["head.weight"].T + weights["head.bias"]

    def lost(method):
        options = {"apply": logits, "data": [seen], "where": lambda path: "fc" in path}
        result = prune_model(weights, pattern, amount, method=method, **options)
        return np.square(logits(result, unseen) - logits(weights, unseen)).mean()

    print(f"ADMM's error over SparseGPT's: {lost('admm') / lost('sparsegpt'):.2f}")
    assert lost("admm") < lost("sparsegpt")


@pytest.mark.parametrize(("pattern", "amount"), PATTERNS)
def test_admm_holds_a_few_copies_of_the_weight_and_asks_for_no_tf32(pattern, amount, monkeypatch):
    solve, programs = admm._solve, []
    monkeypatch.setattr(admm, "_solve", lambda *args: programs.append(solve.lower(*args)) or solve(*args))
    w = normal((128, 2048))
    with jax.default_matmul_precision("tensorfloat32"):
        admm.by_admm(jnp.asarray(w), jnp.eye(128), 1000, pattern, 100)
    products = [line for line in programs[0].as_text().splitlines() if "dot_general" in line]
    assert products and all("HIGHEST, HIGHEST" in line for line in products)
    assert programs[0].compile().memory_analysis().temp_size_in_bytes < 12 * w.nbytes


@pytest.mark.parametrize("tokens", [8, 64, 512])
@pytest.mark.parametrize("pattern", ["2:4", "unstructured"])
def test_admm_does_not_learn_the_chance_correlations_of_few_tokens(pattern, tokens):
    w, x = normal((64, 64)), normal((tokens, 64), seed=1)
    wanda, ours = (error(np.eye(64), w, pruned(w, x, method, pattern, 0.5)) for method in ("wanda", "admm"))
    assert ours < 1.05 * wanda
