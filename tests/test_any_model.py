"""With apply= and data=, a trace tells which weights can be sparse, and along which axes."""

from collections import UserDict

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same_bits, assert_trees_close, normal
from jax import lax
from jax.sharding import AxisType
from models import KINDS, X, case
from rewriting import count_products, expansions

import jaxsparse
from jaxsparse import prune_model, reformat_model, report, rewrite, to_dense_model

D = 32


def weights(**shapes):
    return {name: jnp.asarray(normal(shape, seed=i)) / 6 for i, (name, shape) in enumerate(shapes.items())}


def converted(model, apply, x=X, pattern=("2:4",), **options):
    pruned = prune_model(model, *pattern, method="magnitude", apply=apply, data=[x], **options)
    return pruned, reformat_model(pruned, apply=apply, data=[x], **options)


def assert_runs_sparse(pruned, sparse, apply, x=X):
    result, messages = expansions(lambda: rewrite(apply)(sparse, x))
    assert messages == []
    assert_trees_close(result, apply(pruned, x))
    assert_same_bits(to_dense_model(sparse), pruned)


def reasons(model, apply, x=X):
    return {row.path: row.reason for row in report(model, apply=apply, data=[x]).rows}


def scanned(w, x):
    return lax.scan(lambda x, layer: (jnp.tanh(x @ layer), None), x, w)[0]


def gated(w, x):
    return jax.nn.gelu(x @ w[0].T) * (x @ w[1].T)


# A weight's shape, its use, its input axes, the shape of its matrix, and how many products remain.
USES = {
    "dot": ((D, 8), lambda w, x: jnp.dot(x, w), (0,), (D, 8), 1),
    "outputs first": ((8, D), lambda w, x: jax.vmap(jax.vmap(lambda x: w @ x))(x), (1,), (8, D), 1),
    "heads first": ((4, D, 8), lambda w, x: jnp.einsum("btd,ndh->btnh", x, w), (1,), (D, 32), 1),
    "heads summed": (
        (2, 16, 8),
        lambda w, x: jnp.einsum("tnh,nhd->td", x.reshape(-1, 2, 16), w),
        (0, 1),
        (D, 8),
        1,
    ),
    "heads summed last": (
        (8, 2, 16),
        lambda w, x: jnp.tensordot(x.reshape(-1, 2, 16), w, ((1, 2), (1, 2))),
        (1, 2),
        (D, 8),
        1,
    ),
    "one head": ((1, D, 8), lambda w, x: jnp.einsum("btd,ndh->btnh", x, w), (1,), (1, D, 8), 1),
    "qkv": ((3, 2, D, 8), lambda w, x: jnp.einsum("btd,sndh->sbtnh", x, w), (2,), (D, 48), 1),
    "gate and up": ((2, 24, D), gated, (2,), (D, 48), 1),
    "split": ((D, 24), lambda w, x: [x @ part for part in jnp.split(w, 3, 1)], (0,), (D, 24), 1),
    "flattened": ((D, 2, 8), lambda w, x: x @ w.reshape(D, 16).astype(x.dtype), (0,), (D, 16), 1),
    "scan": ((3, D, D), scanned, (1,), (3, D, D), 1),
    "scan along axis 1": ((D, 3, D), lambda w, x: scanned(w.swapaxes(0, 1), x), (0,), (3, D, D), 1),
    "python loop": ((2, D, D), lambda w, x: jnp.tanh(x @ w[0]) @ w[1], (1,), (2, D, D), 2),
    "traced index": (
        (3, D, D),
        lambda w, x: lax.fori_loop(0, 3, lambda i, x: x @ w[i], x),
        (1,),
        (3, D, D),
        1,
    ),
    "stack of fused": (
        (2, 2, D, D),
        lambda w, x: lax.scan(lambda x, w: (gated(w, x), None), x, w)[0],
        (3,),
        (2, D, 64),
        1,
    ),
    "experts": ((8, D, 4), lambda w, x: jnp.einsum("etd,edf->etf", x, w), (1,), (8, D, 4), 1),
    "1x1": ((8, D, 1), lambda w, x: lax.conv(x.mT, w, (2,), "VALID"), (1,), (D, 8), 1),
    "while": (
        (D, D),
        lambda w, x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ w), (0, x))[1],
        (0,),
        (D, D),
        1,
    ),
    "cond": ((D, D), lambda w, x: lax.cond(x.sum() < 1e9, lambda: x @ w, lambda: x), (0,), (D, D), 1),
}


@pytest.mark.parametrize("use", USES)
def test_each_use_is_pruned_along_its_inputs_and_runs_sparse(use):
    shape, fn, inputs, matrix_shape, products = USES[use]
    apply = lambda p, x: fn(p["w"], x)
    pruned, sparse = converted(weights(w=shape), apply)
    groups = np.moveaxis(pruned["w"], inputs, range(-len(inputs), 0)).reshape(-1, 4)
    assert (np.count_nonzero(groups, 1) == 2).all()
    assert (sparse["w"].shape, sparse["w"].weight_shape) == (matrix_shape, shape)
    assert_runs_sparse(pruned, sparse, apply)
    assert count_products(apply, sparse, X) == (products, 0)


@pytest.mark.parametrize("use", ["heads first", "scan along axis 1", "outputs first", "stack of fused"])
@pytest.mark.parametrize("pattern", [("unstructured", 0.9), ((8, 8), 0.8)], ids=str)
def test_every_format_records_the_axes_through_a_file_and_further_pruning(use, pattern, tmp_path):
    apply = lambda p, x: USES[use][1](p["w"], x)
    pruned, sparse = converted(weights(w=USES[use][0]), apply, pattern=pattern)
    jaxsparse.save(tmp_path / "w", sparse)
    assert isinstance(sparse["w"], jaxsparse.SparseMatrix)
    for like in None, jax.eval_shape(lambda: pruned):
        assert_runs_sparse(pruned, jaxsparse.load(tmp_path / "w", like), apply)
    again, smaller = converted(sparse, apply, pattern=("unstructured", 0.95))
    assert_same_bits(
        to_dense_model(again),
        prune_model(pruned, "unstructured", 0.95, method="magnitude", apply=apply, data=[X]),
    )
    assert_runs_sparse(to_dense_model(again), smaller, apply)


def test_a_quantised_weight_keeps_its_axes():
    apply = lambda p, x: USES["qkv"][1](p["w"], x)
    pruned = prune_model(weights(w=USES["qkv"][0]), apply=apply, data=[X])
    sparse = reformat_model(
        pruned, lambda w: jaxsparse.quantize(jaxsparse.prune(w), jnp.int8), apply=apply, data=[X]
    )
    assert_trees_close(to_dense_model(sparse), pruned, 1e-2)
    assert_runs_sparse(to_dense_model(sparse), sparse, apply)
    assert report(sparse, apply=apply, data=[X]).sparse_flops == 2 * X.size * 48


@pytest.mark.parametrize("kind", KINDS)
def test_stock_models_need_no_axes_and_come_out_as_they_do_with_them(kind):
    model, run, kernels, options = case(kind)
    pruned, sparse = converted(model, run)
    assert_same_bits(pruned, prune_model(model, **options))
    assert jax.tree.structure(sparse) == jax.tree.structure(reformat_model(pruned, **options))
    assert sum(row.format == "2:4" for row in report(sparse, apply=run, data=[X]).rows) == kernels
    assert_runs_sparse(pruned, sparse, run)
    assert jax.tree.structure(to_dense_model(sparse)) == jax.tree.structure(model)
    assert_trees_close(run(sparse, X), run(pruned, X))


def language_model(p, tokens):
    x = p["table"][tokens] + jax.nn.one_hot(tokens, 16) @ p["one hot"]
    scores, _ = lax.top_k(jax.nn.softmax(x @ p["router"]), 2)
    x += jnp.tanh(x @ p["up"]) @ p["down"] * scores.sum(-1, keepdims=True)
    x += lax.conv(x.mT, p["conv"], (1,), "SAME").mT + x @ (p["scaled"] * 2)
    x += x @ p["both ways"] + x @ p["both ways"].T + x @ p["decayed"] + p["decayed"].sum()
    return (x @ p["table"].T).argmax(-1), x


LANGUAGE_MODEL = weights(
    **dict.fromkeys(["table", "one hot"], (16, D)),
    **dict.fromkeys(["up", "down", "scaled", "both ways", "decayed", "unused"], (D, D)),
    router=(D, 8),
    conv=(D, D, 3),
)
TOKENS = np.arange(24).reshape(2, 12) % 16


def test_report_says_why_each_weight_stayed_dense():
    pruned, sparse = converted(LANGUAGE_MODEL, language_model, TOKENS)
    assert [name for name, w in pruned.items() if not w.all()] == ["down", "up"]
    assert_runs_sparse(pruned, sparse, language_model, TOKENS)
    why = reasons(sparse, language_model, TOKENS)
    expected = {
        "table": "gathered too",
        "one hot": "gathered too",
        "router": "as a router's",
        "conv": "runs dense",
        "scaled": "meets mul at",
        "both ways": "contracted along axis 0 at",
        "decayed": "also meets reduce_sum at",
        "unused": "does not use it",
    }
    assert {name: words in why[name] for name, words in expected.items()} == dict.fromkeys(expected, True)
    assert "test_any_model.py" in why["both ways"] and "its own copy" in why["both ways"]
    table = report(sparse, apply=language_model, data=[TOKENS])
    entries = 2 * 16 * D + 8 * D + (2 + 3 + 1 + 3) * D * D
    assert (table.flops, table.sparse_flops) == (2 * 24 * entries, 2 * 24 * 2 * D * D)
    assert f"{2 * D * D / entries:.1%} sparse" in str(table).splitlines()[-1]


def test_where_overrules_the_defaults():
    picked = ["conv", "router", "table"]
    pruned, sparse = converted(LANGUAGE_MODEL, language_model, TOKENS, where=picked.__contains__)
    assert [name for name, w in pruned.items() if not w.all()] == picked
    assert (np.count_nonzero(pruned["conv"].swapaxes(1, 2).reshape(-1, 4), 1) == 2).all()
    assert [name for name, w in sparse.items() if isinstance(w, jaxsparse.SemiSparse)] == ["router", "table"]
    result, messages = expansions(lambda: rewrite(language_model)(sparse, TOKENS))
    assert_trees_close(result, language_model(pruned, TOKENS))
    assert len(messages) == 1 and "'table' is expanded for gather" in messages[0]
    with pytest.raises(ValueError, match="'both ways' stays dense: it is contracted along"):
        prune_model(LANGUAGE_MODEL, apply=language_model, data=[TOKENS], where=lambda path: "both" in path)


def test_a_router_is_found_through_a_scan_and_only_if_no_other_product_comes_between():
    def apply(p, x):
        def layer(carry, w):
            x, scores = carry
            x = jnp.tanh(x @ w["mix"]) * jnp.sort(scores)[..., :1]
            return (x, x @ w["router"]), None

        return lax.scan(layer, (x, x[..., :8]), p)[0][0]

    why = reasons(weights(mix=(2, D, D), router=(2, D, 8)), apply)
    assert why["mix"] == "not pruned" and "router" in why["router"]


def test_a_weight_whose_parts_have_other_inputs_is_pruned_and_stays_dense():
    apply = lambda p, x: jnp.tanh(x @ p["w"][:, :D]) @ p["w"][:, D:]
    pruned, sparse = converted(weights(w=(D, 2 * D)), apply)
    assert np.count_nonzero(pruned["w"]) == D * D and isinstance(sparse["w"], jax.Array)
    assert "only part of its outputs" in reasons(sparse, apply)["w"]


def test_flops_count_every_turn_of_a_scan_and_products_between_activations():
    apply = lambda p, x: scanned(p["w"], x) @ x.mT
    table = report(converted(weights(w=(3, D, D)), apply)[1], apply=apply, data=[X])
    assert table.sparse_flops == table.rows[0].flops == 3 * 2 * X.size * D
    assert table.flops == table.sparse_flops + 2 * X.size * 12


class Own(nnx.Param):
    pass


class Doubled(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.heads = nnx.Einsum("btd,ndh->btnh", (2, D, 16), rngs=rngs)
        self.bare = Own(rngs.normal((D, 2, 16)) / 6, role="out")
        self.tied = nnx.List([self.bare])
        self.subclass, self.stock = Doubled(D, D, rngs=rngs), nnx.Linear(D, D, rngs=rngs)
        self.read = nnx.Linear(D, D, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(D, rngs=rngs)

    def __call__(self, x):
        heads = jnp.tanh(self.heads(x))
        x = jnp.einsum("btnh,dnh->btd", heads, self.bare[...]) + jnp.einsum(
            "btnh,dnh->btd", heads**2, self.tied[0]
        )
        return self.norm(jnp.tanh(jnp.dot(self.stock(self.subclass(x)), self.read.kernel[...])))


class Stack(nnx.Module):
    def __init__(self, axis=0):
        self.axis = axis
        self.layers = nnx.vmap(
            lambda key: Block(nnx.Rngs(key)), out_axes=axis and nnx.StateAxes({nnx.Param: axis, ...: 0})
        )(jax.random.split(jax.random.key(0)))

    def __call__(self, x):
        axes = nnx.StateAxes({nnx.Param: self.axis, nnx.BatchStat: 0})
        return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, axes), out_axes=nnx.Carry)(
            x, self.layers
        )


def call(model, x):
    return model(x)


MODULES = {"plain": lambda: Block(nnx.Rngs(0)), "scan": Stack, "scan along axis 1": lambda: Stack(1)}


@pytest.mark.parametrize("kind", MODULES)
def test_an_nnx_model_with_code_of_its_own_runs_trains_and_is_saved(kind, tmp_path):
    pruned, sparse = converted(MODULES[kind](), call)
    assert [row.format for row in report(sparse).rows if row.shape[-1] > 2 and "norm" not in row.path] == [
        "2:4"
    ] * 5
    assert_runs_sparse(pruned, nnx.clone(sparse), lambda model, x: nnx.clone(model)(x))
    assert nnx.graphdef(to_dense_model(sparse)) == nnx.graphdef(pruned)
    jaxsparse.save(tmp_path / "model", sparse)
    loaded = jaxsparse.load(tmp_path / "model", like=nnx.eval_shape(MODULES[kind]))
    assert nnx.graphdef(loaded) == nnx.graphdef(sparse)
    assert_same_bits(loaded, sparse)
    assert_same_bits(jaxsparse.load(tmp_path / "model", like=sparse), sparse)

    def train(model, run):
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        step = lambda model, optimizer: optimizer.update(
            model, nnx.grad(lambda m: jnp.sin(run(m, X)).mean())(model)
        )
        nnx.jit(step)(model, optimizer)
        return model

    before = jax.tree.map(np.array, pruned)
    _, messages = expansions(lambda: train(sparse, rewrite(call)))
    masked = jax.tree.map(
        lambda new, old: new * ((old != 0) | old.all() | ~old.any()), train(pruned, call), before
    )
    assert messages == []
    assert_trees_close(to_dense_model(sparse), masked, 1e-4)


def test_a_function_that_changes_a_sparse_weight_is_refused():
    def decay(model):
        model.bare[...] *= 0.5

    with pytest.raises(TypeError, match="changes the sparse weight 'bare'"):
        rewrite(decay)(converted(Block(nnx.Rngs(0)), call)[1])


def test_a_change_to_a_bare_array_is_kept():
    def count(model):
        model.calls += 1

    model = nnx.Dict(block=converted(Block(nnx.Rngs(0)), call)[1], calls=jnp.array(0))
    rewrite(count)(model)
    assert model.calls == 1


def test_an_optimizer_belongs_outside():
    model = converted(Block(nnx.Rngs(0)), call)[1]
    with pytest.raises(TypeError, match="rewrite the loss alone"):
        rewrite(lambda model, optimizer: None)(model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param))


def test_modules_that_are_returned_stay_sparse():
    model = converted(Block(nnx.Rngs(0)), call)[1]
    same, stock, heads = rewrite(lambda model: (model, model.stock, model.heads))(model)
    assert same is model
    assert_same_bits((stock, heads), (model.stock, model.heads))


class Heads(nn.Module):
    @nn.compact
    def __call__(self, x):
        boxed = nn.with_partitioning(nn.initializers.normal(), (None, "model", None, None))
        return jnp.einsum("btd,sndh->sbtnh", x, self.param("qkv", boxed, (3, 2, D, 16)))


def test_without_rewrite_the_error_names_the_weight_and_the_remedy():
    with pytest.raises(TypeError, match=r"'heads/kernel' is now SemiSparse.*jaxsparse\.rewrite"):
        converted(Block(nnx.Rngs(0)), call)[1](X)
    with pytest.raises(Exception, match=r'(?s)"qkv".*jaxsparse\.rewrite'):
        Heads().apply(converted(Heads().init(jax.random.key(0), X), Heads().apply)[1], X)
    uses = {name: USES[name][:2] for name in ("dot", "heads first", "gate and up", "split", "flattened")}
    for shape, fn in (uses | {"broadcast": ((4, D, 8), lambda w, x: x[0] @ w)}).values():
        apply = lambda p, x, fn=fn: fn(p["w"], x)
        with pytest.raises((TypeError, AttributeError), match=r"(?s)'w', now SemiSparse.*jaxsparse\.rewrite"):
            apply(converted(weights(w=shape), apply)[1], X)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P(None, "model"), jax.P(None, None, None, "model")], ids=str)
def test_sharded_outputs_stay_on_their_devices(kind, spec):
    def apply(p, x):
        product = lambda w, x: jnp.einsum("btd,sndh->bnsht", x, w)
        return product(p["w"], x), jax.shard_map(product, in_specs=(spec, jax.P()), out_specs=spec)(p["w"], x)

    with jax.set_mesh(jax.make_mesh((2,), ("model",), (kind,), devices=jax.devices("cpu")[:2])):
        model, x = jax.device_put((weights(w=(3, 4, D, 16)), X), (spec, jax.P()))
        pruned, sparse = converted(model, apply, x)
        assert_runs_sparse(pruned, sparse, apply, x)
        for w in pruned["w"], to_dense_model(sparse)["w"]:
            assert w.sharding.is_equivalent_to(model["w"].sharding, 4)
        assert sparse["w"].values.sharding.spec == jax.P(None, "model")
        assert "all-gather" not in jax.jit(rewrite(apply)).lower(sparse, x).compile().as_text()


def test_linen_boxes_come_back():
    variables = Heads().init(jax.random.key(0), X)
    pruned, sparse = converted(variables, Heads().apply)
    assert_runs_sparse(pruned, sparse, Heads().apply)
    assert nn.get_partition_spec(to_dense_model(sparse)) == nn.get_partition_spec(variables)


def test_logical_names_survive_a_scan_along_axis_1_and_training():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            boxed = nn.with_partitioning(nn.initializers.normal(), ("heads", "embed", "width"))
            return jnp.einsum("btd,ndh->btnh", x, self.param("w", boxed, (2, D, 16))).reshape(x.shape), None

    options = {"split_rngs": {"params": True}, "length": 3, "metadata_params": {nn.PARTITION_NAME: "layers"}}
    module = nn.scan(Layer, variable_axes={"params": 1}, **options)()
    apply = lambda variables, x: module.apply(variables, x, None)[0]
    pruned, sparse = converted(module.init(jax.random.key(0), X, None), apply)
    again = jaxsparse.merge(*jax.jit(jaxsparse.split)(sparse))
    assert_same_bits(again, sparse)
    assert_runs_sparse(pruned, again, apply)


@pytest.mark.parametrize("annotation", [("embed", "two", "mlp"), jax.P(None, None, "model")], ids=str)
def test_an_nnx_parameter_gets_its_metadata_back_beside_a_bare_array(annotation):
    model = nnx.Dict(
        w=nnx.Param(weights(w=(D, 2, 16))["w"], eager_sharding=False, out_sharding=annotation),
        scale=jnp.array(2.0),
    )
    apply = lambda model, x: jnp.einsum("btd,dgf->btgf", x, model.w[...]) * model.scale
    assert_runs_sparse(*converted(model, apply), apply)


def test_to_dense_model_of_our_own_layers():
    layer = jaxsparse.SemiSparseDense(
        8, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "model"))
    )
    variables = layer.init(jax.random.key(0), X)
    dense = to_dense_model(variables)
    assert list(dense) == ["params"] and dense["params"]["kernel"].names == (None, "model")
    assert_trees_close(nn.Dense(8).apply(dense, X), layer.apply(variables, X))
    layer = jaxsparse.nnx.SparseLinear(D, 8, 0.5, quantize=jnp.int8, rngs=nnx.Rngs(0))
    assert type(to_dense_model(layer)) is nnx.Linear
    assert_trees_close(to_dense_model(layer)(X), layer(X))
    with pytest.raises(ValueError, match="at 'layers/0' has an activation"):
        to_dense_model(
            nnx.Sequential(jaxsparse.nnx.SemiSparseLinear(D, 8, activation="relu", rngs=nnx.Rngs(0)))
        )


def test_weights_of_unknown_use_are_not_passed_over_in_silence():
    model = nnx.Dict(
        a=nnx.Linear(D, 64, rngs=nnx.Rngs(0)), heads=nnx.Einsum("td,ndh->tnh", (2, D, 8), rngs=nnx.Rngs(0))
    )
    with pytest.warns(UserWarning, match=r"such as 'heads/kernel'\. Pass apply= and data="):
        pruned = prune_model(model)
    assert "pass apply= and data=" in report(pruned).rows[1].reason


@pytest.mark.parametrize("fn", [prune_model, reformat_model, report])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": []}, ValueError, "data is empty"),
        ({"data": None}, TypeError, "needed together"),
        ({"apply": None}, TypeError, "needed together"),
        ({"data": {"x": X}}, TypeError, r"pass \[batch\]"),
        ({"data": [UserDict(x=X)]}, TypeError, "got a UserDict, which is no pytree"),
        ({"data": X[0, 0]}, ValueError, r"The first batch of data is float32\[\]"),
        ({"apply": X}, TypeError, "apply must be a function"),
        ({"apply": lambda p, x: np.tanh(x @ p["w"])}, TypeError, "traces apply.* as jit does"),
        ({"apply": lambda p, x: x @ p["w"] if x.sum() > 0 else x}, TypeError, "pure function"),
        ({"apply": lambda p, x: x @ p["v"]}, KeyError, "traces apply"),
        ({"axes": lambda *_: None}, TypeError, "leave out axes="),
    ],
)
def test_bad_arguments(fn, options, error, message):
    with pytest.raises(error, match=message):
        fn(weights(w=(D, 8)), **{"apply": lambda p, x: x @ p["w"], "data": [X]} | options)
