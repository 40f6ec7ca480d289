"""`recover`, on each kind of model and with each kind of data."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from helpers import assert_trees_close, assert_trees_equal, normal
from meshes import each_kind, mesh_of
from models import KINDS, WIDTH, case, correlated

from jaxsparse import prune_model, recover, reformat_model

DATA = correlated(13 * 64, 32).reshape(13, 64, 32)
BATCHES, UNSEEN = DATA[:-1], DATA[-1]


def mlp(params, x):
    return jnp.tanh(x.astype(params["w1"].dtype) @ params["w1"] + params["b1"]) @ params["w2"]


def pair(dtype="float32"):
    dense = {"w1": normal((32, 48)) / 10, "b1": normal((48,), seed=1) / 4, "w2": normal((48, 8), seed=2) / 3}
    dense = jax.tree.map(lambda w: jnp.asarray(w, dtype), dense)
    return prune_model(dense), dense


def lost(model, dense, apply=mlp, x=UNSEEN):
    return np.square(np.asarray(apply(model, x), float) - np.asarray(apply(dense, x), float)).mean()


def by_path(model):
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(model)}


def assert_same_zeros(result, pruned):
    for ours, given in zip(jax.tree.leaves(result), jax.tree.leaves(pruned), strict=True):
        assert ours.dtype == given.dtype
        np.testing.assert_array_equal(ours == 0, given == 0)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_gets_better_and_its_embedding_stays(kind):
    dense, run, _, options = case(kind)
    data = correlated(9 * 96, WIDTH).reshape(9, 8, 12, WIDTH)
    pruned = prune_model(dense, **options)
    before = jax.tree.map(np.array, pruned)
    result = recover(pruned, dense, run, data[1:], steps=60, loss="mse")
    assert lost(result, dense, run, data[0]) < 0.7 * lost(pruned, dense, run, data[0])
    assert_same_zeros(result, pruned)
    assert_trees_equal(pruned, before)
    for (path, ours), given in zip(by_path(result).items(), jax.tree.leaves(pruned), strict=True):
        assert ours.unsafe_buffer_pointer() != given.unsafe_buffer_pointer()
        if "embed" in path or "kernel" in path or "scale" in path or "w1" in path:
            assert (ours == given).all() == ("embed" in path), path


@pytest.mark.parametrize("loss", ["kl", "mse", optax.huber_loss])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_each_dtype_and_loss(dtype, loss):
    pruned, dense = pair(dtype)
    result = recover(pruned, dense, mlp, BATCHES, steps=100, loss=loss)
    assert lost(result, dense) < 0.6 * lost(pruned, dense)
    assert_same_zeros(result, pruned)


def test_steps_too_small_for_bfloat16_add_up():
    pruned, dense = pair("bfloat16")
    result = recover(pruned, dense, mlp, BATCHES, steps=300, loss="mse", optimizer=optax.adam(1e-4))
    large = abs(pruned["w2"]) > 0.25  # where a step is a twentieth of the distance to the next value
    assert (result["w2"] != pruned["w2"])[large].mean() > 0.8


def test_gradients_in_float16_do_not_underflow():
    pruned, dense = pair("float16")

    def faint(output, wanted):
        return 1e-9 * jnp.square((output - wanted).astype(jnp.float32)).mean()

    assert lost(recover(pruned, dense, mlp, BATCHES, steps=100, loss=faint), dense) < 0.6 * lost(
        pruned, dense
    )


@pytest.mark.parametrize("scale", [2.0**-30, 2.0**20, "each input's own"])
def test_the_default_rate_suits_any_scale(scale):
    pruned, dense = pair()
    units = (
        np.exp2(np.round(8 * normal((32, 1), seed=3)))
        if isinstance(scale, str)
        else np.full((32, 1), scale, "f")
    )

    def scaled(params):
        return params | {"w1": params["w1"] * units, "w2": params["w2"] * units[0]}

    result = recover(scaled(pruned), scaled(dense), mlp, BATCHES / units.T, steps=50, loss="mse")
    result |= {"w1": result["w1"] / units, "w2": result["w2"] / units[0]}
    assert_trees_close(result, recover(pruned, dense, mlp, BATCHES, steps=50, loss="mse"), 1e-3)


def test_a_model_that_is_almost_right_still_gains():
    _, dense = pair()
    nearly = jax.tree.map(lambda w: w * (1 + 1e-4 * normal(w.shape, seed=9)), dense)
    result = recover(nearly, dense, mlp, BATCHES, steps=200, loss="mse")
    assert lost(result, dense) < 0.5 * lost(nearly, dense)


def test_a_worse_model_is_never_returned():
    pruned, dense = pair()
    with pytest.warns(UserWarning, match="unchanged"):
        result = recover(pruned, dense, mlp, BATCHES, steps=20, optimizer=optax.sgd(-0.1))
    assert_trees_equal(result, pruned)


def test_the_first_batch_is_not_trained_on():
    pruned, dense = pair()
    data = BATCHES[:3] * (np.arange(32) > 0)
    data[0] = BATCHES[0]
    result = recover(pruned, dense, mlp, data, steps=30)
    assert (result["w1"] == pruned["w1"]).all(1).tolist() == [True] + [False] * 31


def test_an_iterator_gives_what_a_sequence_does_even_from_one_buffer():
    pruned, dense = pair()
    drawn = []

    def loader():
        buffer = np.empty_like(UNSEEN)
        for batch in itertools.chain(BATCHES[:1], itertools.cycle(BATCHES[1:])):
            buffer[...] = batch
            drawn.append(1)
            yield buffer

    assert_trees_equal(*(recover(pruned, dense, mlp, data, steps=25) for data in (loader(), list(BATCHES))))
    assert len(drawn) == 26


def test_an_iterator_that_ends_loses_no_training():
    pruned, dense = pair()
    with pytest.warns(UserWarning, match="ran out after 11 of 40"):
        result = recover(pruned, dense, mlp, iter(BATCHES), steps=40, loss="mse")
    assert lost(result, dense) < 0.9 * lost(pruned, dense)


def test_where_trains_a_part_and_holds_state_for_no_other():
    (pruned, dense), seen = pair(), []
    tx = optax.GradientTransformation(
        lambda params: seen.extend(params) or optax.adam(1e-2).init(params), optax.adam(1e-2).update
    )
    result = recover(pruned, dense, mlp, BATCHES, steps=20, optimizer=tx, where=lambda path: path == "w2")
    assert seen == ["w2"]
    assert {name for name in result if (result[name] != pruned[name]).any()} == {"w2"}


def test_tied_weights_stay_tied_and_what_is_no_parameter_stays():
    w, table = jnp.asarray(normal((32, 32)) / 6), jnp.asarray(normal((64, 32), seed=1))
    dense = {
        "a": w,
        "b": w,
        "table": table,
        "norm": {"running_var": jnp.ones(32)},
        "act": jnp.tanh,
        "depth": 2,
    }

    def apply(p, batch):
        hidden = p["act"]((batch["x"] + p["table"]) @ p["a"]) * p["norm"]["running_var"]
        return {"y": hidden @ p["b"] * p["depth"], "best": hidden.argmax(-1)}

    data = [{"x": x, "name": "train"} for x in BATCHES]
    pruned = prune_model(dense, apply=apply, data=data[:1], where=lambda path: path == "a")
    result = recover(pruned, dense, apply, data, steps=20, loss="mse")
    assert result["a"] is result["b"] and (result["a"] != pruned["a"]).any()
    assert_trees_equal(*([p["table"], p["norm"]] for p in (result, pruned)))


def test_batch_statistics_and_random_keys_are_left_alone():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(32, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    dense = nnx.Sequential(*layers)
    result = recover(prune_model(dense), dense, lambda model, x: model(x), BATCHES, steps=20)
    assert (result.layers[1].scale[...] != 1).all() and (result.layers[1].var[...] == 1).all()

    module = nn.Sequential([nn.Dense(16), nn.BatchNorm(use_running_average=True)])
    dense = module.init(jax.random.key(0), UNSEEN)
    result = recover(prune_model(dense), dense, module.apply, BATCHES, steps=20, where=lambda path: True)
    assert_trees_equal(result["batch_stats"], dense["batch_stats"])


def test_classes_may_be_ruled_out():
    pruned, dense = pair()

    def apply(params, x):
        return jnp.where(jnp.arange(8) < 6, mlp(params, x), -jnp.inf)

    assert lost(recover(pruned, dense, apply, BATCHES, steps=50), dense) < lost(pruned, dense)


@each_kind
def test_shardings_are_followed_and_the_step_is_traced_once(kind):
    (pruned, dense), traces = pair(), []
    expected = recover(pruned, dense, mlp, BATCHES, steps=20)
    specs = {"w1": jax.P(None, "model"), "b1": jax.P("model"), "w2": jax.P("model", None)}

    def apply(params, x):
        traces.append(1)
        hidden = jnp.tanh(x @ params["w1"] + params["b1"])
        return jnp.matmul(hidden, params["w2"], out_sharding=jax.P("data") if kind == "explicit" else None)

    with jax.set_mesh(mesh_of(kind)):
        pruned, dense = (jax.device_put(jax.device_get(params), specs) for params in (pruned, dense))
        result = recover(pruned, dense, apply, [jax.device_put(x, jax.P("data")) for x in BATCHES], steps=20)
    assert all(result[name].sharding.is_equivalent_to(w.sharding, w.ndim) for name, w in pruned.items())
    assert_trees_close(result, expected, 1e-3)
    assert len(traces) == 3  # to find the weights, and for each model


def test_a_loss_that_is_not_finite_raises():
    pruned, dense = pair()
    data = BATCHES.copy()
    data[5, 0, 0] = np.nan
    with pytest.raises(ValueError, match="the loss is nan at step 5"):
        recover(pruned, dense, mlp, data, steps=20)
    with pytest.raises(ValueError, match="on the first batch, before"):
        recover(pruned, dense, mlp, data[5:], steps=20)
    with pytest.raises(ValueError, match="its gradient is not"):
        recover(pruned, dense, mlp, BATCHES, steps=20, loss=lambda a, b: jnp.sqrt(a - a) + 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": -1}, ValueError, "whole number"),
        ({"steps": 1e3}, ValueError, "whole number"),
        ({"loss": "l1"}, ValueError, "'kl', 'mse' or a function"),
        ({"optimizer": optax.adam}, TypeError, "Optax transformation"),
        ({"where": lambda path: False}, ValueError, "picks none of the model's 3 parameters, such as 'b1'"),
        ({"data": BATCHES[:1]}, ValueError, "needs two or more, not 1"),
        ({"data": {"x": UNSEEN}}, TypeError, "sequence of batches"),
        ({"apply": lambda p, x: mlp(p, x)[:, :1]}, ValueError, "two or more classes"),
        ({"apply": lambda p, x: mlp(p, x).argmax(-1)}, TypeError, "no floating-point array"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        recover(*pair(), **{"apply": mlp, "data": BATCHES, "steps": 5} | options)


def test_a_converted_model_is_refused():
    pruned, dense = pair()
    with pytest.raises(TypeError, match="before reformat_model"):
        recover(reformat_model(pruned), dense, mlp, BATCHES, steps=5)
