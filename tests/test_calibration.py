"""Calibration runs the model once, in the order of its dependencies, and prunes each matrix on the way."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, normal
from jax import lax
from jax.sharding import AxisType
from models import correlated

from jaxsparse import prune_model, reformat_model, to_dense_model
from jaxsparse._src.pruning import calibration, schedule

D = 16
DATA = [correlated(40, D, seed) for seed in (0, 3, 6)]
STACK = jnp.asarray(normal((3, D, D))) / 3


def alone(w, x):
    return prune_model([w], method="sparsegpt", apply=lambda p, x: x @ p[0], data=[x])[0]


def pruned(model, apply, data=DATA, **options):
    return prune_model(model, **{"method": "sparsegpt", "apply": apply, "data": data} | options)


def layer(x, w):
    return x + jnp.tanh(x @ w)


def in_turn(stack, x):
    """Each layer sees what the layers before it give once they are pruned."""
    done = []
    for w in stack:
        done.append(alone(w, x))
        x = layer(x, done[-1])
    return jnp.stack(done)


def on_two_devices(fn, *specs):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "i")
    return jax.shard_map(fn, mesh=mesh, in_specs=specs[:-1], out_specs=specs[-1])


def scan(w, x, **options):
    return lax.scan(lambda x, w: (layer(x, w), None), x, w, **options)[0]


LOOPS = {
    "scan": scan,
    "remat in jit": jax.jit(lambda w, x: lax.scan(jax.checkpoint(lambda x, w: (layer(x, w), x)), x, w)),
    "reversed": lambda w, x: scan(w[::1], x, reverse=True),
    "python": lambda w, x: layer(layer(layer(x, w[0]), w[1]), w[2]),
    "fori_loop": lambda w, x: lax.fori_loop(0, 3, lambda i, x: layer(x, w[i]), x),
    "scan of indices": lambda w, x: lax.scan(lambda x, i: (layer(x, w[i]), None), x, jnp.arange(3))[0],
    "cast": lambda w, x: scan(lax.optimization_barrier((w.astype(x.dtype), x))[0], x),
    "cond": lambda w, x: lax.cond(x[0, 0] < 1e9, scan, lambda w, x: scan(w, x * np.nan), w, x),
    "shard_map": lambda w, x: on_two_devices(scan, jax.P(), jax.P("i"), jax.P("i"))(w, x),
    "grad": jax.grad(lambda w, x: scan(w, x).sum()),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_each_layer_sees_the_pruned_layers_before_it(loop):
    step = -1 if loop == "reversed" else 1
    expected = in_turn(STACK[::step], np.concatenate(DATA))[::step]
    apply = lambda p, x: LOOPS[loop](p["w"], x)
    assert_trees_close(pruned({"w": STACK}, apply)["w"], expected, 1e-3)
    by_name = prune_model({"w": STACK}, method="sparsegpt", calibrate=lambda p: [apply(p, x) for x in DATA])
    assert_trees_close(by_name["w"], expected, 1e-3)


def test_order_follows_the_data_and_not_the_names():
    result = pruned(
        dict(zip("cab", STACK, strict=True)), lambda p, x: layer(layer(layer(x, p["c"]), p["a"]), p["b"])
    )
    assert_trees_close(
        jnp.stack([result[name] for name in "cab"]), in_turn(STACK, np.concatenate(DATA)), 1e-3
    )


def test_batches_may_be_trees_of_several_shapes_from_an_iterator():
    data = ({"x": x, "name": "text", "scale": 1} for x in (DATA[0], DATA[1][:7], DATA[2]))
    result = pruned({"w": STACK}, lambda p, batch: scan(p["w"], batch["x"] * batch["scale"]), data)
    assert_trees_close(result["w"], in_turn(STACK, np.concatenate([DATA[0], DATA[1][:7], DATA[2]])), 1e-3)


def test_a_loop_of_unknown_length_sums_up_the_inputs_of_each_turn():
    def apply(p, x):
        turns = 3 + (x[0, 0] > 1e9)
        return (
            lax.while_loop(lambda c: c[0] < turns, lambda c: (c[0] + 1, layer(c[1], p["w"][c[0]])), (0, x))[1]
            @ p["v"]
        )

    x = np.concatenate(DATA)
    inputs = [x, layer(x, STACK[0]), layer(layer(x, STACK[0]), STACK[1])]
    result = pruned({"w": STACK, "v": STACK[0] + 0}, apply)
    assert_trees_close(result["w"], jnp.stack(list(map(alone, STACK, inputs))), 1e-3)
    assert_trees_close(result["v"], alone(STACK[0], scan(result["w"], x)), 1e-3)


def test_a_branch_or_an_index_that_the_data_choose_gets_only_its_own_batches():
    data = [(i % 2, x) for i, x in enumerate(map(jnp.asarray, DATA))]
    data = [(np.int32(i), x) for i, x in data]
    expected = jnp.stack([alone(STACK[0], np.concatenate(DATA[::2])), alone(STACK[1], DATA[1])])
    for apply in (
        lambda p, batch: batch[1] @ p["w"][batch[0]],
        lambda p, batch: lax.switch(batch[0], [lambda x: x @ p["w"][0], lambda x: x @ p["w"][1]], batch[1]),
    ):
        assert_trees_close(pruned({"w": STACK[:2]}, apply, data)["w"], expected, 1e-3)
        with pytest.raises(ValueError, match=r"never ran 'w'\[1\]"):
            pruned({"w": STACK[:2]}, apply, data[:1])


@pytest.mark.parametrize(
    ("specs", "shape"),
    [
        ((jax.P(None, "i"), jax.P(), jax.P(None, "i")), (D, D)),
        ((jax.P("i"), jax.P(None, "i"), jax.P()), (D, D)),
        ((jax.P("i"), jax.P("i"), jax.P("i")), (2, D, D)),
    ],
    ids=["columns", "rows", "experts"],
)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_weight_that_shard_map_divides_gets_its_whole_inputs(specs, shape, kind):
    def product(w, x):
        return lax.psum(x @ w, "i") if specs[2] == jax.P() else x @ w

    def apply(p, x):
        y = jax.shard_map(product, in_specs=specs[:2], out_specs=specs[2])(p["w"], x)
        return jnp.tanh(jax.reshard(y, jax.P()) if kind == AxisType.Explicit else y) @ p["v"]

    model = {"w": jnp.asarray(normal(shape)) / 3, "v": STACK[0]}
    x = np.concatenate(DATA).reshape(*shape[:-2], -1, D)
    expected = pruned(model, lambda p, x: jnp.tanh(x @ p["w"]) @ p["v"], [x])
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (kind,), devices=jax.devices("cpu")[:2])):
        model, x = jax.device_put((model, x), ({"w": specs[0], "v": jax.P()}, specs[1]))
        assert_trees_close(pruned(model, apply, [x]), expected, 1e-3)


def test_a_convolution_is_calibrated_on_its_input_channels():
    w, x = jnp.asarray(normal((8, D, 3))), np.stack(DATA)
    result = pruned([w], lambda p, x: lax.conv(x.mT, p[0], (1,), "SAME"), [x], where=lambda path: True)
    assert_trees_close(result[0], jnp.stack([alone(w[..., tap].T, x).T for tap in range(3)], -1), 1e-3)


def test_a_converted_model_is_calibrated_through_its_sparse_products():
    def apply(p, x):
        return scan(p["w"].swapaxes(0, 1), x) @ p["v"].T

    first = prune_model(
        {"w": STACK.swapaxes(0, 1), "v": STACK[0]}, "unstructured", 0.8, apply=apply, data=DATA
    )
    sparse, options = (
        reformat_model(first, apply=apply, data=DATA),
        {"pattern": "unstructured", "amount": 0.9},
    )
    assert_trees_close(
        to_dense_model(pruned(sparse, apply, **options)), pruned(first, apply, **options), 1e-3
    )


@pytest.mark.parametrize("loop", ["scan", "python", "separate"])
def test_work_and_memory_for_each_layer_do_not_grow_with_the_depth(loop, monkeypatch, request):
    compiled, runs, held, jitted, checked = [], [], [], schedule._jitted, calibration._checked

    def counting(*args):
        compiled.append(fn := jitted(*args))
        return lambda *inputs: runs.append(1) or fn(*inputs)

    def measuring(*args):
        gc.collect()
        held.append(sum(array.shape[-2:] in ((40, 24), (24, 24)) for array in jax.live_arrays()))
        return checked(*args)

    def block(x, w):
        return x + jnp.tanh((x * w["gain"]) @ w["up"]) @ w["down"]

    def apply(p, x):
        if loop == "scan":
            return lax.scan(lambda x, w: (block(x, w), None), x, p)[0]
        for i in range(len(p) if loop == "separate" else len(p["up"])):
            x = block(x, p[i] if loop == "separate" else {name: w[i] for name, w in p.items()})
        return x

    gc.collect()
    gc.freeze()  # so that each later collection visits only what this test has made
    request.addfinalizer(gc.unfreeze)
    monkeypatch.setattr(schedule, "_jitted", counting)
    monkeypatch.setattr(calibration, "_checked", measuring)
    counts = []
    for depth in 3, 6, 9:
        model = {
            "gain": normal((depth, D)),
            "up": normal((depth, D, 24)) / 4,
            "down": normal((depth, 24, D)) / 5,
        }
        pruned(
            [{name: w[i] for name, w in model.items()} for i in range(depth)]
            if loop == "separate"
            else model,
            apply,
        )
        counts.append((len(compiled), len(runs), max(held)))
        del compiled[:], runs[:], held[:]
    (programs, work, memory) = zip(*counts, strict=True)
    assert len(set(programs)) == len(set(memory)) == 1 and work[2] - work[1] == work[1] - work[0]


def test_a_loader_may_fill_one_buffer_again_and_again():
    def loader():
        buffer = np.empty_like(DATA[0])
        for x in DATA:
            buffer[:] = x
            yield buffer

    apply = lambda p, x: x @ p[0]
    assert_trees_close(pruned([STACK[0]], apply, loader()), pruned([STACK[0]], apply))
