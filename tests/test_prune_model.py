"""Which kernels prune_model finds, and the inputs that calibration gathers for them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.core import FrozenDict
from helpers import assert_same_bits, assert_trees_close, normal
from jax.sharding import AxisType
from models import KINDS, WIDTH, Scanned, Transformer, X, case, correlated

import jaxsparse
from jaxsparse import prune, prune_model, reformat_model, report


def alone(w, x, method="sparsegpt"):
    """What one kernel with these inputs becomes."""
    return prune_model([w], method=method, calibrate=lambda p: np.asarray(x) @ p[0])[0]


def assert_close(actual, expected):
    assert_trees_close(actual, expected, 1e-3)


def densities(model, **options):
    return {row.path: row.density for row in report(model, **options).rows}


@pytest.mark.parametrize("method", ["magnitude", "wanda", "sparsegpt", "admm"])
@pytest.mark.parametrize("kind", KINDS)
def test_only_linear_kernels_change(kind, method):
    model, run, kernels, options = case(kind)
    before = jax.tree.map(np.array, model)
    result = prune_model(model, method=method, calibrate=lambda m: jax.jit(run)(m, X), **options)
    assert_same_bits(model, before)
    assert type(result) is type(model) and jax.tree.structure(result) == jax.tree.structure(model)
    changed = [
        new for new, old in zip(*map(jax.tree.leaves, (result, before)), strict=True) if (new != old).any()
    ]
    assert [np.count_nonzero(new) / new.size for new in changed] == [0.5] * kernels
    assert sum("2:4 would pay" in row.reason for row in report(result, **options).rows) == kernels


def test_each_layer_gets_its_own_inputs_with_heads_joined():
    block = Transformer(1).layers[0]
    result = prune_model(
        block, method="sparsegpt", calibrate=lambda m: [m(batch) for batch in np.split(X, 2)]
    )
    query = alone(block.attention.query.kernel[...].reshape(WIDTH, WIDTH), block.norm(X))
    assert_close(result.attention.query.kernel[...], query.reshape(WIDTH, 2, 16))
    hidden = jax.nn.gelu(result.up(X + result.attention(block.norm(X))))  # from the layers before it, pruned
    assert_close(result.down.kernel[...], alone(block.down.kernel[...], hidden))


WAYS = {
    "jit": lambda m, x: nnx.jit(lambda m, x: m(x))(m, x),
    "closed over": lambda m, x: jax.jit(lambda x: m(x))(x),
    "vmap": lambda m, x: jax.vmap(jax.vmap(m))(x),
    "vmap of jit": lambda m, x: jax.vmap(jax.jit(lambda m, x: m(x)), (None, 0))(m, x),
    "shard_map": lambda m, x: jax.shard_map(
        m, mesh=jax.sharding.Mesh(jax.devices()[:2], "i"), in_specs=jax.P("i"), out_specs=jax.P("i")
    )(x),
    "scan": lambda m, x: jax.lax.map(m, x),
    "remat": lambda m, x: jax.jit(jax.checkpoint(lambda m, x: m(x)))(m, x),
    "grad": lambda m, x: nnx.jit(nnx.grad(lambda m: m(x).sum()))(m),
    "unused": lambda m, x: jax.jit(lambda m, x: (m(x), None)[1])(m, x),
    "both": lambda m, x: (m(x[:3]), jax.jit(lambda m, x: m(x))(m, x[3:])),
}


@pytest.mark.parametrize("way", WAYS)
def test_calibrate_may_use_any_transform(way):
    layer = nnx.Linear(WIDTH, 8, rngs=nnx.Rngs(0))
    result = prune_model(layer, method="sparsegpt", calibrate=lambda m: WAYS[way](m, X))
    assert_close(result.kernel[...], alone(layer.kernel[...], X))


def test_a_scanned_stack_is_pruned_as_its_layers_are():
    blocks, run = Transformer(3).layers, jax.jit(lambda m: m(X))
    stacked = prune_model(Scanned(blocks), method="sparsegpt", calibrate=run)
    separate = prune_model(nnx.Sequential(*blocks), method="sparsegpt", calibrate=run)
    assert_close(stacked, Scanned(separate.layers))


@pytest.mark.parametrize(
    "run",
    [
        lambda w, x: x @ w,
        lambda w, x: x.reshape(3, 2, -1, WIDTH).swapaxes(0, 1) @ w,
        lambda w, x: jax.vmap(lambda w, x: x @ w)(w, x),
        lambda w, x: [part @ layer for part, layer in zip(x, w, strict=True)],
        lambda w, x: jax.lax.fori_loop(
            0, 3, lambda i, _: (jnp.asarray(x)[i] @ w[i].astype(jnp.float32)).sum(), 0.0
        ),
    ],
    ids=["matmul", "broadcast", "vmap", "loop", "index"],
)
def test_each_expert_gets_its_own_inputs(run):
    w, x = normal((3, WIDTH, 8)), np.stack([correlated(60, WIDTH, seed) for seed in (0, 3, 6)])
    result = prune_model({"w": jnp.asarray(w)}, method="sparsegpt", calibrate=lambda p: run(p["w"], x))
    assert_close(result["w"], jnp.stack(list(map(alone, w, x))))


def test_linen_experts_in_a_scan_that_shares_them():
    experts = nn.vmap(nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True})

    class Step(nn.Module):
        @nn.compact
        def __call__(self, carry, x):
            return carry, experts(8, name="experts")(x)

    module = nn.scan(Step, variable_broadcast="params", split_rngs={"params": False})()
    x = X.reshape(4, 2, 12, WIDTH)
    variables = module.init(jax.random.key(0), (), x)
    expected = jnp.stack(list(map(alone, variables["params"]["experts"]["kernel"], x.swapaxes(0, 1))))
    for run in (
        lambda v: module.apply(v, (), x),
        jax.jit(jax.grad(lambda v: jnp.sin(module.apply(v, (), x)[1]).sum())),
    ):
        result = prune_model(variables, method="sparsegpt", calibrate=run, axes=lambda *_: (1, 1, 1))
        assert_close(result["params"]["experts"]["kernel"], expected)


def test_layers_with_batch_axes():
    x = np.stack([correlated(60, WIDTH, seed) for seed in (0, 3)])
    layer = nnx.LinearGeneral(WIDTH, 8, batch_axis={0: 2}, rngs=nnx.Rngs(0))
    w = layer.kernel[...]
    expected = jnp.stack(list(map(alone, w, x)))
    assert_close(prune_model(layer, method="sparsegpt", calibrate=lambda m: m(x)).kernel[...], expected)
    module = nn.DenseGeneral(8, batch_dims=(0,), use_bias=False)
    result = prune_model(
        {"params": {"kernel": w}},
        method="sparsegpt",
        calibrate=lambda v: module.apply(v, x),
        axes=lambda *_: (1, 1, 1),
    )
    assert_close(result["params"]["kernel"], expected)


def test_a_cast_to_bfloat16_mixes_up_no_layers():
    w = normal((300, 4, 1))
    x = np.ones((300, 1, 4), np.float32) * np.eye(4)[np.arange(300) % 3, None].astype(np.float32)

    def calibrate(params):
        return x @ jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), params)[0]

    (result,) = prune_model([w], "unstructured", 0.75, method="wanda", calibrate=calibrate)
    np.testing.assert_array_equal(result, w * x.mT)


def test_subclasses_give_the_inputs_of_their_product():
    class Cubed(nnx.Linear):
        def __call__(self, x):
            return super().__call__(x**3)

    class LinenCubed(nn.Dense):
        def __call__(self, x):
            return super().__call__(x**3)

    layer = Cubed(WIDTH, 8, rngs=nnx.Rngs(0))
    result, expected = (
        prune_model(layer, method="wanda", calibrate=lambda m: m(X)),
        alone(layer.kernel[...], X**3, "wanda"),
    )
    assert type(result) is Cubed and (result.kernel[...] == expected).all()
    variables = FrozenDict(params={"kernel": layer.kernel[...]})
    result = prune_model(
        variables, method="wanda", calibrate=lambda v: LinenCubed(8, use_bias=False).apply(v, X)
    )
    assert type(result) is FrozenDict and (result["params"]["kernel"] == expected).all()


def test_a_shared_kernel_gets_the_inputs_of_all_its_layers():
    first, second = (nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(i)) for i in range(2))
    second.kernel = first.kernel
    result = prune_model(nnx.Sequential(first, second, first), method="sparsegpt", calibrate=lambda m: m(X))
    assert result.layers[0] is result.layers[2] and result.layers[0].kernel is result.layers[1].kernel
    inputs = np.concatenate([X, first(X), second(first(X))])
    assert_close(result.layers[0].kernel[...], alone(first.kernel[...], inputs))


def test_a_kernel_tied_to_an_embedding_is_left_alone():
    model = nnx.Dict(
        table=nnx.Embed(8, 8, rngs=nnx.Rngs(0)), **{n: nnx.Linear(8, 8, rngs=nnx.Rngs(1)) for n in "ab"}
    )
    model.a.kernel = model.table.embedding
    assert densities(prune_model(model)) == {"a/kernel": 1, "b/kernel": 0.5}


def test_calibrate_cannot_change_the_model():
    model = nnx.Sequential(nnx.Linear(WIDTH, 8, rngs=nnx.Rngs(0)), nnx.BatchNorm(8, rngs=nnx.Rngs(0)))
    result = prune_model(model, method="wanda", calibrate=lambda m: m(X))
    assert not model.layers[1].mean[...].any() and not result.layers[1].mean[...].any()


@pytest.mark.filterwarnings("ignore:.*leaves nothing")
@pytest.mark.parametrize("pattern", ["unstructured", (4, 2)])
def test_global_magnitude_ranks_all_layers_together(pattern):
    params = [
        normal((8, 6)) * 2,
        normal((2, 16, 6), "bfloat16"),
        np.ones((4, 6), np.float32),
        np.ones((8, 6), np.float32),
    ]
    joined = np.concatenate([w.reshape(-1, 6).astype(np.float32) for w in params])
    for amount in 0, 0.2, 0.45, 1:
        result = prune_model(params, pattern, amount, scope="global")
        np.testing.assert_array_equal(
            np.concatenate([w.reshape(-1, 6).astype(np.float32) for w in result]),
            prune(joined, pattern, amount).to_dense(),
        )


def test_an_emptied_layer_warns():
    with pytest.warns(UserWarning, match="leaves nothing of 'small'"):
        prune_model(
            {"small": normal((4, 4)) / 1e6, "large": normal((4, 4))}, "unstructured", 0.5, scope="global"
        )


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "admm"])
def test_global_calibration_takes_most_from_uneven_layers_whatever_their_scale(method):
    x = normal((99, WIDTH))
    params = {"even": normal((WIDTH, 16)) / 100, "uneven": normal((WIDTH, 16)) ** 3}
    options = {"method": method, "scope": "global", "calibrate": lambda p: [x @ w for w in p.values()]}
    even, uneven = densities(prune_model(params, "unstructured", 0.5, **options)).values()
    assert even + uneven == 1 and 0.2 < uneven < 0.45


def test_where_sees_the_paths_of_linear_kernels():
    seen = []
    result = prune_model(
        Transformer(), where=lambda path: seen.append(path) or path.startswith("layers/1/up")
    )
    assert len(seen) == 12 and "layers/0/attention/out/kernel" in seen
    assert [path for path, density in densities(result).items() if density < 1] == ["layers/1/up/kernel"]


def test_other_weights_of_a_plain_tree_are_known_by_name():
    others, biases = (
        ["wte", "tok_embeddings", "ln_1", "attn_norm", "scale", "conv1"],
        ["b", "b2", "bq", "mlp_b"],
    )
    kernels = {"w", "w2", "wq", "block", "gate", "ensemble", "kiln"}
    tree = {name: normal((4, 4)) for name in (*others, *biases, *kernels)}
    tree |= {"table": np.ones((4, 4), np.int32), "step": 3}

    def changed(tree):
        return {path for path, density in densities(prune_model(tree)).items() if density < 1}

    assert changed(tree) == {*kernels, *biases}
    assert changed(tree | {"stack": normal((4, 8, 4))}) == {*kernels, "stack"}


def test_linen_axes():
    model = case("linen").model
    with pytest.raises(ValueError, match=r"key/kernel' is float32\[32,2,16\].*Pass axes="):
        prune_model(model)
    for wrong in (1, 1), (0, 1, 1), (2, 0, 1), "abc":
        with pytest.raises(ValueError, match=r"axes gave .* 3 in all"):
            prune_model(model, axes=lambda *_, wrong=wrong: wrong)
    only_dense = prune_model(model, where=lambda path: "Dense" in path)
    assert_same_bits(prune_model(model, axes=lambda *_: None), only_dense)
    with pytest.raises(
        ValueError, match=r"out/kernel' is taken for .* the axes \(0,\), but the product at .*linear.py"
    ):
        prune_model(
            model, method="wanda", calibrate=lambda v: case("linen").run(v, X), axes=lambda *_: (0, 1, 2)
        )

    cnn = nn.Sequential([nn.Conv(4, (3,)), nn.Dense(8)]).init(jax.random.key(0), X)["params"]
    cnn = {"Conv_0": cnn["layers_0"], "Dense_0": cnn["layers_1"]}
    assert densities(prune_model(cnn)) == {"Conv_0/kernel": 1, "Dense_0/kernel": 0.5}


@pytest.mark.parametrize("method", ["magnitude", "sparsegpt", "admm"])
@pytest.mark.parametrize("kind", ["nnx scan", "linen"])
def test_a_sparse_model_can_be_pruned_further(kind, method):
    model, run, kernels, options = case(kind)
    sparse = reformat_model(prune_model(model, "unstructured", 0.8, **options), **options)
    again = prune_model(sparse, "unstructured", 0.9, method=method, calibrate=lambda m: jax.jit(run)(m, X))
    assert jax.tree.structure(again) == jax.tree.structure(sparse)
    smaller = reformat_model(again)
    assert (
        sum(row.format == "bitmap" and abs(row.density - 0.1) < 0.001 for row in report(smaller).rows)
        == kernels
    )
    assert_trees_close(jax.jit(run)(smaller, X), jax.jit(run)(again, X))


def test_our_linen_layers_stay_split():
    layer = jaxsparse.SparseDense(16, 0.5)
    variables = layer.init(jax.random.key(0), X)
    result = prune_model(
        variables, "unstructured", 0.9, method="wanda", calibrate=lambda v: layer.apply(v, X)
    )
    smaller = reformat_model(result)
    assert result["params"]["kernel"].shape == (256,) and smaller["params"]["kernel"].shape == (51,)
    assert_trees_close(layer.apply(smaller, X), layer.apply(result, X))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("method", "pattern"), [("sparsegpt", "2:4"), ("admm", "2:4"), ("admm", "unstructured"), ("admm", (8, 4))]
)
def test_shardings_are_kept(kind, method, pattern):
    params = {"w": normal((WIDTH, 8)), "stack": normal((2, WIDTH, 8))}

    def work(params, x):
        return prune_model(
            params,
            pattern,
            0.5,
            method=method,
            calibrate=jax.jit(lambda p: (x @ p["w"], x @ p["stack"][0], x @ p["stack"][1])),
        )

    x = X.reshape(-1, WIDTH)
    expected = work(params, x)
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (kind,), devices=jax.devices("cpu")[:2])):
        sharded = jax.device_put(params, {"w": jax.P(None, "model"), "stack": jax.P(None, None, "model")})
        result = work(sharded, jax.device_put(x, jax.P()))
        sparse = reformat_model(result)
    assert_close(result, expected)
    for name, w in sharded.items():
        assert result[name].sharding == w.sharding
        if pattern == "2:4":
            assert sparse[name].values.sharding == sparse[name].meta.sharding == w.sharding


def test_an_nnx_state_and_a_pair_of_modules():
    layers = nnx.Linear(WIDTH, 8, rngs=nnx.Rngs(0)), nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    assert_same_bits(prune_model(nnx.state(layers[0])), nnx.state(prune_model(layers[0])))
    assert [type(layer).__name__ for layer in reformat_model(prune_model(layers))] == [
        "SemiSparseLinear",
        "SparseLinear",
    ]
    with pytest.raises(TypeError, match="needs the NNX module here, not its state"):
        reformat_model(nnx.state(layers[0]))
    with pytest.raises(TypeError, match="needs the NNX module here, not its state"):
        prune_model(nnx.state(reformat_model(prune_model(layers[0]))))


def test_the_bar_shows_only_on_a_terminal(capsys, monkeypatch):
    prune_model([normal((4, 4))])
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    prune_model([normal((4, 4))], progress=False)
    assert capsys.readouterr() == ("", "")
    prune_model([normal((4, 4))])
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *[
            ({"pattern": "unstructured", "amount": a}, ValueError, "from 0 to 1")
            for a in (-0.1, 50, np.nan, None)
        ],
        ({"amount": 0.7}, ValueError, "2:4 always drops half"),
        ({"pattern": "2-4"}, ValueError, "the pattern must be"),
        ({"pattern": (4,), "amount": 0.5}, TypeError, "two integers"),
        ({"method": "obs"}, ValueError, "method must be one of"),
        ({"scope": "all"}, ValueError, "scope must be one of"),
        ({"method": "wanda"}, ValueError, "needs calibrate="),
        ({"method": "wanda", "calibrate": X}, TypeError, "calibrate must be a function"),
        ({"method": "wanda", "calibrate": lambda p: X @ p["a"]}, ValueError, "calibrate never ran 'c'"),
        ({"method": "wanda", "calibrate": lambda p: float((X @ p["a"]).sum())}, TypeError, "or pass apply="),
        (
            {"method": "wanda", "calibrate": lambda p: np.asarray(X @ p["a"])},
            TypeError,
            "cannot read the values",
        ),
        ({"where": lambda path: False}, ValueError, "matches none of the 2 kernels, such as 'a', 'c'"),
        ({"where": "a"}, TypeError, "where must be a function"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        prune_model({"a": normal((WIDTH, 4)), "c": normal((WIDTH, 4))}, **options)


def test_bad_models():
    layer = nnx.Linear(WIDTH, 8, rngs=nnx.Rngs(0))
    for model, error, message in [
        (nnx.eval_shape(lambda: layer), TypeError, "on a real model"),
        (nn.Dense(3), TypeError, "not the module"),
        (jaxsparse.TrainState(0, None, {}, None, None, {}), TypeError, "state.params"),
        ({"b": jnp.ones(3)}, ValueError, "has no linear layer"),
        ([jaxsparse.quantize(prune(normal((8, 8))), jnp.int8)], ValueError, "is quantised"),
    ]:
        with pytest.raises(error, match=message):
            prune_model(model)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(prune_model)(layer)
