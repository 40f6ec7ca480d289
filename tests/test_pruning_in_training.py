"""`keep_zeros` and `pruning_schedule`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from helpers import assert_trees_equal, normal
from meshes import each_kind, mesh_of
from models import WIDTH, X, case, correlated

from jaxsparse import keep_zeros, prune, prune_model, pruning_schedule, report

PATTERNS = [("2:4", None), ("3:7", None), ("unstructured", 0.8), ((4, 3), 0.6)]
INPUTS = correlated(128, 30)
TARGETS = INPUTS @ np.asarray(prune(normal((30, 20), seed=4), "unstructured", 0.9).to_dense())


def regression(params):
    return jnp.square(INPUTS @ params["w"].astype(jnp.float32) + params["b"] - TARGETS).mean()


def start(dtype="float32"):
    return {"w": jnp.asarray(normal((30, 20)) / 5, dtype), "b": jnp.zeros(20)}


def history(tx, params, steps, loss=regression):
    """The parameters after each number of updates, from none on. The step may be traced only once."""
    traces = []

    @jax.jit
    def step(params, state):
        traces.append(1)
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    states = [(params, tx.init(params))]
    for _ in range(steps):
        states.append(step(*states[-1]))
    assert len(traces) == 1
    return jax.device_get(states)


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(0.01),
        optax.adafactor(0.01),
        optax.chain(optax.add_noise(0.1, 0.5, 0), optax.sgd(0.01, 0.9)),
    ],
    ids=["adamw", "adafactor", "noisy"],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_zeros_are_kept(dtype, tx):
    params = prune_model(start(dtype))
    last, _ = history(keep_zeros(tx), params, 10)[-1]
    assert not last["w"][params["w"] == 0].any() and not last["b"].any()
    assert regression(last) < regression(params)


def test_gradients_at_zeros_reach_no_norm_and_spread_no_nan():
    w, tx = jnp.array([0.0, 1.0, 1.0]), keep_zeros(optax.clip_by_global_norm(1.0))
    updates, _ = tx.update(jnp.array([np.nan, 3.0, 4.0]), tx.init(w))
    np.testing.assert_allclose(updates, [0, 0.6, 0.8])


def test_a_weight_that_passes_through_zero_goes_on():
    (*_, (last, _)) = history(keep_zeros(optax.sgd(1.0)), jnp.ones(1), 3, jnp.sum)
    assert last == -2


@pytest.mark.parametrize("regrow", [None, "gradient", "random"])
@pytest.mark.parametrize(("pattern", "amount"), PATTERNS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_pattern_is_reached_at_the_end_and_then_stays(dtype, pattern, amount, regrow):
    tx = pruning_schedule(optax.adamw(0.01), pattern, amount, begin=4, end=23, every=3, regrow=regrow)
    states = history(tx, start(dtype), 30)
    masks = [state.masks["w"] for _, state in states]
    assert all(not params["w"][~mask].any() for (params, _), mask in zip(states, masks, strict=True))
    assert {i for i in range(1, 31) if (masks[i] != masks[i - 1]).any()} <= {7, 10, 13, 16, 19, 22, 23}
    assert masks[7].mean() > masks[13].mean() > masks[23].mean() and states[-1][0]["b"].all()
    assert regrow or all((new <= old).all() for old, new in itertools.pairwise(masks))
    np.testing.assert_array_equal(prune(masks[23].astype("f"), pattern, amount).to_dense(), masks[23])
    if isinstance(pattern, str):
        assert masks[23].sum() == prune(normal((30, 20)), pattern, amount).nse


def test_gradual_pruning_drops_the_smallest_along_the_cubic_curve():
    tx = pruning_schedule(optax.sgd(0.0), "unstructured", 0.9, begin=2, end=22, every=5)
    states = history(tx, start(), 22)
    for step in 7, 12, 17, 22:
        w, wanted = states[step][0]["w"], 0.9 * (1 - (1 - (step - 2) / 20) ** 3)
        assert abs((w == 0).sum() - wanted * w.size) <= 1
        np.testing.assert_array_equal(w, prune(start()["w"], "unstructured", (w == 0).mean()).to_dense())


@pytest.mark.parametrize("regrow", ["gradient", "random"])
@pytest.mark.parametrize(("pattern", "amount"), [("1:4", None), ("unstructured", 0.8), ((2, 2), 0.6)])
def test_moving_a_sparse_start_keeps_its_count_and_beats_a_fixed_pattern(pattern, amount, regrow):
    params = prune_model(start(), pattern, amount)
    tx = pruning_schedule(optax.adam(0.03), pattern, amount, begin=0, end=300, every=20, regrow=regrow)
    states = history(tx, params, 400)
    assert {state.masks["w"].sum() for _, state in states} == {np.count_nonzero(params["w"])}
    fixed = pruning_schedule(optax.adam(0.03), pattern, amount, begin=0, end=0, every=1)
    assert regression(states[-1][0]) < 0.8 * regression(history(fixed, params, 400)[-1][0])


def test_rigl_swaps_the_smallest_weights_for_the_largest_gradients():
    w, gradient = jnp.array([[4.0, 1, 3, 2, 0, 0, 0, 0]]).T, jnp.array([[0.0, 0, 0, 0, 1, -9, 2, 5]]).T
    options = {"begin": 0, "end": 1000, "every": 1, "regrow": "gradient", "drop_fraction": 0.5}
    tx = pruning_schedule(optax.sgd(0.0), "unstructured", 0.0, **options)
    updates, state = tx.update({"w": gradient}, tx.init({"w": w}), {"w": w})
    assert np.flatnonzero(state.masks["w"]).tolist() == [0, 2, 5, 7]
    assert (w + updates["w"]).ravel().tolist() == [4, 0, 3, 0, 0, 0, 0, 0]


def test_set_repeats_from_its_key():
    def last(seed):
        options = {"begin": 0, "end": 9, "every": 2, "regrow": "random", "key": jax.random.key(seed)}
        return history(pruning_schedule(optax.sgd(0.01), **options), start(), 9)[-1][0]["w"]

    assert (last(0) == last(0)).all() and (last(0) != last(1)).any()


def test_a_kernel_that_starts_at_zero_trains_and_one_array_may_start_two():
    zeros = jnp.zeros((30, 20))
    tx = pruning_schedule(optax.adam(0.01), begin=3, end=6, every=1)
    last, _ = history(
        tx, {"w": zeros, "v": zeros}, 8, lambda p: regression({"w": p["w"] + 2 * p["v"], "b": 1})
    )[-1]
    assert np.count_nonzero(last["w"]) == np.count_nonzero(last["v"]) == 16 * 20


@pytest.mark.parametrize("kind", ["linen", "linen scan", "plain"])
def test_it_prunes_the_kernels_that_prune_model_does(kind):
    model, _, _, options = case(kind)
    tx = pruning_schedule(optax.sgd(0.0), begin=0, end=1, every=1, **options)
    updates, _ = jax.jit(tx.update)(model, jax.jit(tx.init)(model), model)
    assert_trees_equal(optax.apply_updates(model, updates), prune_model(model, **options))


@pytest.mark.parametrize("gradual", [False, True])
def test_nnx_optimizer(gradual):
    model = case("nnx").model
    if gradual:
        tx = pruning_schedule(
            optax.adam(1e-2), "unstructured", 0.5, begin=0, end=4, every=2, regrow="gradient"
        )
    else:
        model, tx = prune_model(model, "unstructured", 0.5), keep_zeros(optax.adam(1e-2))
    optimizer, before = nnx.Optimizer(model, tx, wrt=nnx.Param), jnp.square(model(X)).mean()

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.square(model(X)).mean())(model))

    for _ in range(6):
        step(model, optimizer)
    assert [row.density for row in report(model).rows if "kernel" in row.path] == [0.5] * 12
    assert jnp.square(model(X)).mean() < before and model.positions.embedding[...].all()


def test_where_can_pick_a_convolution_of_a_train_state():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(4)(nn.Conv(WIDTH, (3,))(x))

    params = Net().init(jax.random.key(0), X)["params"]
    for where, shares in (None, [1, 0.25]), (lambda path: "Conv" in path, [0.25, 1]):
        tx = pruning_schedule(optax.sgd(0.1), "unstructured", 0.75, begin=0, end=0, every=1, where=where)
        state = TrainState.create(apply_fn=None, params=params, tx=tx).apply_gradients(grads=params)
        assert [(layer["kernel"] != 0).mean() for layer in state.params.values()] == shares


def test_optax_finds_the_moments_and_passes_extra_arguments():
    params, inner = start(), optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau())
    for tx in keep_zeros(inner), pruning_schedule(inner, begin=0, end=2, every=1):
        _, state = tx.update(params, tx.init(params), params, value=jnp.float32(3))
        assert optax.tree.get(state, "best_value") == 3
        cleared = optax.tree.map_params(tx, jnp.zeros_like, state)
        assert optax.tree.get(state, "mu")["w"].any() and not optax.tree.get(cleared, "mu")["w"].any()


@each_kind
@pytest.mark.parametrize(("pattern", "amount"), PATTERNS[::2])
def test_sharded_kernels(kind, pattern, amount):
    tx = pruning_schedule(optax.sgd(0.1), pattern, amount, begin=0, end=4, every=2, regrow="random")

    def last(w):
        return history(tx, {"w": w}, 5, lambda params: jnp.sin(params["w"]).sum())[-1][0]["w"]

    expected = last(normal((16, 8)))
    with jax.set_mesh(mesh_of(kind)):
        np.testing.assert_allclose(
            last(jax.device_put(normal((16, 8)), jax.P("data", "model"))), expected, 1e-6
        )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"begin": 11}, ValueError, "begin <= end"),
        ({"every": 0}, ValueError, "every >= 1"),
        ({"end": 10.5}, ValueError, "whole numbers"),
        ({"regrow": "rigl"}, ValueError, "'gradient' or 'random'"),
        ({"pattern": "unstructured"}, ValueError, "amount is the fraction"),
        ({"drop_fraction": 2}, ValueError, "drop_fraction"),
        ({"tx": 1e-3}, TypeError, "Optax transformation"),
        ({"where": lambda path: False}, ValueError, "matches none"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        pruning_schedule(**{"tx": optax.sgd(0.1), "begin": 0, "end": 10, "every": 1} | options).init(start())


def test_update_needs_the_parameters():
    tx = pruning_schedule(optax.sgd(0.1), begin=0, end=10, every=1)
    with pytest.raises(ValueError, match=r"update\(gradients, state, params\)"):
        tx.update(start(), tx.init(start()))


def test_each_layer_of_a_stack_keeps_its_share_whatever_its_scale():
    params = {"kernel": jnp.asarray(normal((3, 16, 10)) * np.float32([1, 3, 9])[:, None, None])}
    tx = pruning_schedule(optax.sgd(0.0), "unstructured", 0.8, begin=0, end=1, every=1)
    _, state = tx.update(params, tx.init(params), params)
    assert state.masks["kernel"].sum((1, 2)).tolist() == [32] * 3
