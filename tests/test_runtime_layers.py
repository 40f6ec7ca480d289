"""The layers that keep a dense kernel and prune at every call, beside the stock ones."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from helpers import assert_product, assert_same_bits, assert_trees_close, assert_trees_equal, normal
from meshes import mesh_of, run, with_gradients

import jaxsparse
from jaxsparse import RuntimeSparseDense, SemiSparseDense, sparsify
from jaxsparse.nnx import RuntimeSparseLinear, SemiSparseLinear

KEY = jax.random.key(0)


def parameters(k, n):
    return {"kernel": jnp.asarray(normal((k, n))), "bias": jnp.asarray(normal((n,)))}


def linen(params, x, **options):
    return RuntimeSparseDense(len(params["bias"]), **options).apply({"params": params}, x)


def in_nnx(params, x, **options):
    layer = RuntimeSparseLinear(*params["kernel"].shape, rngs=nnx.Rngs(0), **options)
    layer.kernel.set_value(params["kernel"]), layer.bias.set_value(params["bias"])
    return layer(x)


def gradients(apply, params, x):
    return jax.jit(jax.grad(lambda params, x: jnp.sin(apply(params, x)).sum(), (0, 1)))(params, x)


def straight_through(params, x):
    kernel = params["kernel"]
    return x @ (kernel + jax.lax.stop_gradient(sparsify(kernel).to_dense() - kernel)) + params["bias"]


def test_parameters_are_the_stock_layers():
    x = jnp.ones((2, 12))
    assert_same_bits(RuntimeSparseDense(8).init(KEY, x), nn.Dense(8).init(KEY, x))
    layers = (cls(12, 8, use_bias=False, rngs=nnx.Rngs(0)) for cls in (RuntimeSparseLinear, nnx.Linear))
    assert_same_bits(*map(nnx.state, layers))


@pytest.mark.parametrize("apply", [linen, in_nnx])
@pytest.mark.parametrize(("k", "n"), [(32, 20), (10, 7)])
def test_the_kernel_gets_a_straight_through_gradient_and_decay(apply, k, n):
    params, x = parameters(k, n), normal((2, 3, k))
    pruned = sparsify(params["kernel"]).to_dense()
    assert_product(apply(params, x), x, pruned, params["bias"])
    expected = gradients(straight_through, params, x)
    assert_trees_close(gradients(apply, params, x), expected)
    expected[0]["kernel"] += 0.5 * (params["kernel"] - pruned)
    assert_trees_close(gradients(lambda *args: apply(*args, decay=0.5), params, x), expected)


def test_only_the_kernels_gradient_is_a_dense_product():
    loss = lambda params, x: (linen(params, x, dtype=jnp.bfloat16) ** 2).sum()
    text = jax.jit(jax.grad(loss, (0, 1))).lower(parameters(32, 16), normal((4, 32))).as_text()
    names = "semi_sparsify", "semi_matmul", "dot_general", "semi_expand", "semi_gather"
    assert [text.count(name) for name in names] == [1, 2, 1, 0, 0]


def test_transforms():
    params, x = parameters(8, 8), normal((3, 8))

    def several(apply):
        twice = lambda params, x: jax.lax.scan(
            jax.checkpoint(lambda x, _: (apply(params, x), None)), x, length=2
        )[0]
        each = jax.vmap(jax.grad(lambda params, x: jnp.sin(apply(params, x)).sum()), (None, 0))
        steepness = lambda params: (jax.grad(lambda x: jnp.sin(apply(params, x)).sum())(x) ** 2).sum()
        second = jax.grad(steepness)(params)["kernel"] * sparsify(params["kernel"]).mask()
        return gradients(twice, params, x), each(params, x), jax.jvp(apply, (params, x), (params, x)), second

    assert_trees_close(jax.jit(lambda: several(linen))(), jax.jit(lambda: several(straight_through))(), 1e-4)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_a_whole_linen_model_exports():
    x, model = normal((3, 16)), lambda cls: nn.Sequential([cls(16), nn.relu, cls(8)])
    trained, stored = model(RuntimeSparseDense), model(SemiSparseDense)
    variables = trained.init(KEY, x)
    pruned = jaxsparse.reformat_model(variables, sparsify)
    exported = jaxsparse.to_flax(pruned, jax.eval_shape(stored.init, KEY, x))
    assert_trees_equal(stored.apply(exported, x), trained.apply(variables, x))


@pytest.mark.parametrize("apply", [linen, in_nnx])
def test_sparse_inputs(apply):
    params, x = parameters(22, 6), normal((2, 5, 22))
    kept = np.asarray(jaxsparse.prune(x.mT).mask()).mT
    ours = lambda *args: apply(*args, sparse_inputs=True)
    plain = lambda params, x: (x * kept) @ params["kernel"] + params["bias"]
    assert_product(ours(params, x), x * kept, params["kernel"], params["bias"])
    assert_product(ours(params, x[0, 0]), (x * kept)[0, 0], params["kernel"], params["bias"])
    assert_trees_close(gradients(ours, params, x), gradients(plain, params, x))


def test_training_moves_the_pattern_and_the_export_follows():
    layer, x = RuntimeSparseLinear(16, 8, decay=1e-3, rngs=nnx.Rngs(0)), normal((64, 16))
    wanted = sparsify(normal((16, 8)))
    optimizer = nnx.Optimizer(layer, optax.adam(0.05), wrt=nnx.Param)
    error = lambda layer: ((layer(x) - x @ wanted) ** 2).mean()
    step = nnx.jit(lambda layer, optimizer: optimizer.update(layer, nnx.grad(error)(layer)))
    before, first_error = layer.matrix.mask(), error(layer)
    for _ in range(150):
        step(layer, optimizer)
    assert error(layer) < first_error / 20 and (layer.matrix.mask() != before).any()
    exported = layer.export()
    assert type(exported) is SemiSparseLinear and exported.bias is not layer.bias
    assert_trees_equal(exported(x), layer(x))


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_exports_give_the_same_outputs(dtype):
    """Rounding a float32 kernel changes the best pattern of some tiles."""
    x, init = normal((3, 128)), nn.with_partitioning(nn.initializers.lecun_normal(), ("in", "out"))
    layer = RuntimeSparseDense(66, dtype=dtype, kernel_init=init)
    variables = layer.init(KEY, x)
    exported, stored = layer.export(variables), SemiSparseDense(66, dtype=dtype, kernel_init=init)
    assert jax.tree.structure(exported) == jax.tree.structure(jax.eval_shape(stored.init, KEY, x))
    assert_trees_equal(stored.apply(exported, x), layer.apply(variables, x))
    module = RuntimeSparseLinear(128, 66, dtype=dtype, rngs=nnx.Rngs(0))
    assert_trees_equal(module.export()(x), module(x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"decay": -1.0}, ValueError, "decay must be"),
        ({"decay": float("nan")}, ValueError, "decay must be"),
        ({"decay": 0.1, "sparse_inputs": True}, ValueError, "there are none"),
        ({"dot_general": jnp.dot}, TypeError, "no dot_general"),
    ],
)
def test_bad_settings(options, error, message):
    for apply in linen, in_nnx:
        with pytest.raises(error, match=message):
            apply(parameters(4, 4), jnp.ones(4), **options)


def test_a_layer_with_sparse_inputs_has_nothing_to_export():
    with pytest.raises(ValueError, match="its kernel is not pruned"):
        RuntimeSparseLinear(4, 4, sparse_inputs=True, rngs=nnx.Rngs(0)).export()


@pytest.mark.parametrize("features", [16, 64, 144])
@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_a_kernel_that_is_split_by_column_is_never_gathered(features, decay):
    layer = jaxsparse.RuntimeSparseDense(features, decay=decay)
    params = {"kernel": normal((32, features)), "bias": normal((features,))}
    specs = {"kernel": jax.P(None, "model"), "bias": jax.P("model")}, jax.P("data")
    fn = with_gradients(lambda params, x: layer.apply({"params": params}, x))
    (y, _), collectives = run(fn, (params, normal((4, 3, 32))), specs, mesh_of("explicit"))
    assert set(collectives) == {"all-reduce"} and y.sharding.spec == jax.P("data", None, "model")
