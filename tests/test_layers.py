"""The Linen and NNX layers, with stock Optax and Orbax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from helpers import assert_product, assert_trees_close, assert_trees_equal, normal, semi
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxsparse
from jaxsparse import SemiSparseDense, TrainState
from jaxsparse.nnx import Pattern, SemiSparseLinear

KEY = jax.random.key(0)
X = normal((64, 18))
TARGET = np.tanh(X[:, :3])
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))


def linen_mlp(dtype=None):
    return nn.Sequential(
        [SemiSparseDense(40, dtype=dtype, activation="gelu"), SemiSparseDense(3, dtype=dtype)]
    )


def nnx_mlp(dtype=None, seed=0):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        SemiSparseLinear(18, 40, dtype=dtype, activation="gelu", rngs=rngs),
        SemiSparseLinear(40, 3, dtype=dtype, rngs=rngs),
    )


def new_state(model, key=KEY):
    return TrainState.create(apply_fn=model.apply, tx=OPTIMIZER, **model.init(key, X))


def through_orbax(path, tree, target):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path / "checkpoint", target)


def test_linen_lays_its_variables_out_as_split_does():
    layer = SemiSparseDense(5, bias_init=nn.initializers.normal())
    variables = layer.init(KEY, X)
    whole = jaxsparse.merge(variables["params"], variables["sparsity"])
    whole["kernel"].validate()
    assert_trees_equal(jaxsparse.split(whole), (variables["params"], variables["sparsity"]))
    assert_product(layer.apply(variables, X), X, whole["kernel"].to_dense(), whole["bias"])


@pytest.mark.parametrize("in_features", [1, 6, 256])
def test_layers_start_with_the_dense_variance(in_features):
    x = normal((256, in_features))
    expected = float(nn.Dense(2048).init_with_output(KEY, x)[0].var())
    assert float(SemiSparseDense(2048).init_with_output(KEY, x)[0].var()) == pytest.approx(expected, rel=0.1)
    assert float(SemiSparseLinear(in_features, 2048, rngs=nnx.Rngs(0))(x).var()) == pytest.approx(
        expected, rel=0.1
    )


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_linen_trains_and_restores(dtype, tmp_path):
    model = linen_mlp(dtype)

    @jax.jit
    def step(state):
        def loss(params):
            return ((state.apply_fn({"params": params, "sparsity": state.sparsity}, X) - TARGET) ** 2).mean()

        value, gradients = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=gradients), value

    start = new_state(model)
    state, first = step(start)
    for _ in range(60):
        state, last = step(state)
    assert last < first / 10
    assert_trees_equal(state.sparsity, start.sparsity)
    assert {leaf.dtype for leaf in jax.tree.leaves(state.params)} == {np.dtype("float32")}
    assert model.apply({"params": state.params, "sparsity": state.sparsity}, X).dtype == (
        dtype or jnp.float32
    )
    restored = through_orbax(tmp_path, state, jax.eval_shape(lambda: new_state(model, jax.random.key(1))))
    assert_trees_equal(step(restored), step(state))


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_nnx_trains_and_restores(dtype, tmp_path):
    model = nnx_mlp(dtype)
    patterns = jax.tree.leaves(nnx.state(model, Pattern))
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        value, gradients = nnx.value_and_grad(lambda model: ((model(X) - TARGET) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return value

    losses = [step(model, optimizer) for _ in range(60)]
    assert losses[-1] < losses[0] / 10
    assert_trees_equal(jax.tree.leaves(nnx.state(model, Pattern)), patterns)
    graph, abstract = nnx.split(nnx.eval_shape(lambda: nnx_mlp(dtype, seed=1)))
    assert_trees_equal(nnx.merge(graph, through_orbax(tmp_path, nnx.state(model), abstract))(X), model(X))


def test_orbax_refuses_the_wrong_orientation(tmp_path):
    w = jaxsparse.prune(normal((16, 16)))
    with pytest.raises(ValueError, match="semi_meta"):
        through_orbax(tmp_path, {"w": w}, jax.eval_shape(lambda: {"w": w.T}))


def test_linen_never_makes_up_a_missing_pattern():
    layer = SemiSparseDense(5)
    variables = layer.init(KEY, X)
    with pytest.raises(ValueError, match="values but no pattern"):
        layer.apply({"params": variables["params"]}, X, mutable=True, rngs={"params": KEY})
    with pytest.raises(TypeError, match="Restore checkpoints with a target"):
        layer.apply(
            variables | {"sparsity": {"kernel": {"semi_meta": variables["sparsity"]["kernel"].meta}}}, X
        )
    with pytest.raises(TypeError, match="meta must be uint16"):
        layer.apply(jax.tree.map(jnp.bfloat16, variables), X)
    with pytest.raises(TypeError, match=r"\(17, 5\), but its pattern is for \(18, 5\)"):
        layer.apply(variables, X[:, :17])


def test_linen_scan():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return SemiSparseDense(18, use_bias=False, name="fc")(x), None

    model = nn.scan(
        nn.remat(Block), variable_axes={"params": 0, "sparsity": 0}, split_rngs={"params": True}, length=3
    )()
    variables = model.init(KEY, X, None)
    a, b, c = jaxsparse.merge(variables["params"], variables["sparsity"])["fc"]["kernel"].to_dense()
    assert ((a != 0) != (b != 0)).any()
    assert_trees_close(model.apply(variables, X, None)[0], X @ a @ b @ c)


def test_nnx_scan():
    layers = nnx.vmap(lambda key: SemiSparseLinear(18, 18, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 3))
    a, b, c = layers.matrix.to_dense()
    run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    assert_trees_close(run(jnp.asarray(X), layers), X @ a @ b @ c)


def test_both_leaves_take_the_kernel_annotations():
    layer = SemiSparseDense(
        8, kernel_init=nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    )
    variables = layer.init(KEY, X)
    specs = nn.get_partition_spec(variables)
    assert specs["params"]["kernel"] == specs["sparsity"]["kernel"] == P(None, "model")
    assert_trees_equal(layer.apply(variables, X), layer.apply(nn.unbox(variables), X))

    with jax.set_mesh(jax.make_mesh((2,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu"))):
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        layer = SemiSparseLinear(18, 8, kernel_init=init, rngs=nnx.Rngs(0))
        assert [leaf.sharding.spec for leaf in jax.tree.leaves(layer.matrix)] == [P(None, "model")] * 2
        assert_product(layer(X), X, layer.matrix.to_dense())


def test_nnx_matrix_reads_and_sets_both_leaves():
    layer = SemiSparseLinear(18, 18, use_bias=False, rngs=nnx.Rngs(0))
    w, dense = semi((18, 18), "bfloat16")
    layer.matrix = w
    assert layer.matrix.dtype == jnp.float32
    assert_product(nnx.jit(lambda layer: layer(X))(layer), X, dense)
    with pytest.raises(ValueError, match="2:4 along in_features"):
        layer.matrix = w.T
    with pytest.raises(TypeError, match="must be a SemiSparse"):
        layer.matrix = dense


@pytest.mark.parametrize("lift", [lambda cls: cls, nn.remat, nn.jit], ids=["plain", "remat", "jit"])
def test_intercept_lets_stock_layers_take_sparse_kernels(lift):
    model = nn.Sequential([lift(nn.Dense)(8), nn.relu, nn.Dense(3)])
    params = model.init(KEY, X)["params"]
    w, params["layers_0"]["kernel"] = semi((18, 8))
    expected = model.apply({"params": params}, X)
    params["layers_0"]["kernel"] = w
    values, sparsity = jaxsparse.split(params)
    with jaxsparse.intercept():
        assert_trees_close(model.apply({"params": params}, X), expected)
        assert_trees_close(model.apply({"params": values, "sparsity": sparsity}, X), expected)
