"""The Linen and NNX layers, with stock Optax and Orbax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from helpers import assert_product, assert_trees_close, assert_trees_equal, block, csr, normal, semi
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxsparse
from jaxsparse import BlockSparseDense, SemiSparseDense, SparseDense, TrainState
from jaxsparse.nnx import BlockSparseLinear, Pattern, SemiSparseLinear, SparseLinear

KEY = jax.random.key(0)
X = normal((64, 18))
TARGET = np.tanh(X[:, :3])
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))


LINEN = {
    "2:4": SemiSparseDense,
    "block": lambda features, **options: BlockSparseDense(features, (4, 2), 0.4, **options),
    "csc": lambda features, **options: SparseDense(features, 0.4, **options),
    "bitmap": lambda features, **options: SparseDense(features, 0.4, format="bitmap", **options),
    "panels": lambda features, **options: SparseDense(
        features, 0.4, format="bitmap", panels=(2, 1), **options
    ),
}
NNX = {
    "2:4": SemiSparseLinear,
    "block": lambda *sizes, **options: BlockSparseLinear(*sizes, (4, 2), 0.4, **options),
    "csc": lambda *sizes, **options: SparseLinear(*sizes, 0.4, **options),
    "bitmap": lambda *sizes, **options: SparseLinear(*sizes, 0.4, format="bitmap", **options),
    "panels": lambda *sizes, **options: SparseLinear(*sizes, 0.4, panels=(2, 1), **options),
}
each_format = pytest.mark.parametrize("kind", LINEN)


def linen_mlp(dtype=None, kind="2:4"):
    return nn.Sequential([LINEN[kind](40, dtype=dtype, activation="gelu"), LINEN[kind](3, dtype=dtype)])


def nnx_mlp(dtype=None, kind="2:4", seed=0):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        NNX[kind](18, 40, dtype=dtype, activation="gelu", rngs=rngs), NNX[kind](40, 3, dtype=dtype, rngs=rngs)
    )


def new_state(model, key=KEY):
    return TrainState.create(apply_fn=model.apply, tx=OPTIMIZER, **model.init(key, X))


def through_orbax(path, tree, target):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path / "checkpoint", target)


@each_format
@pytest.mark.parametrize("quantize", [None, jnp.int8])
def test_linen_lays_its_variables_out_as_split_does(kind, quantize):
    layer = LINEN[kind](5, quantize=quantize, bias_init=nn.initializers.normal())
    variables = layer.init(KEY, X)
    whole = jaxsparse.merge(variables["params"], variables["sparsity"])
    whole["kernel"].validate()
    assert_trees_equal(jaxsparse.split(whole), (variables["params"], variables["sparsity"]))
    assert_product(layer.apply(variables, X), X, whole["kernel"].to_dense(), whole["bias"])


@pytest.mark.parametrize("in_features", [1, 6, 256])
@each_format
def test_layers_start_with_the_dense_variance(in_features, kind):
    in_features *= 2 if kind == "panels" else 1
    x = normal((256, in_features))
    expected = float(nn.Dense(2048).init_with_output(KEY, x)[0].var())
    assert float(LINEN[kind](2048).init_with_output(KEY, x)[0].var()) == pytest.approx(expected, rel=0.1)
    assert float(NNX[kind](in_features, 2048, rngs=nnx.Rngs(0))(x).var()) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
@each_format
def test_linen_trains_and_restores(dtype, kind, tmp_path):
    model = linen_mlp(dtype, kind)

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
@each_format
def test_nnx_trains_and_restores(dtype, kind, tmp_path):
    model = nnx_mlp(dtype, kind)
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
    graph, abstract = nnx.split(nnx.eval_shape(lambda: nnx_mlp(dtype, kind, seed=1)))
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

    with jax.set_mesh(jax.make_mesh((2,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])):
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
    with pytest.raises(ValueError, match="2:4 along its output"):
        layer.matrix = w.T
    with pytest.raises(TypeError, match="must be sparse, like SemiSparse"):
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


def test_block_layers_keep_an_exact_count_and_feed_every_output():
    for options, count in ({"sparsity": 0.9}, 5), ({"nblocks": 13}, 13), ({"sparsity": 1}, 0):
        pattern = BlockSparseDense(20, (4, 2), **options).init(KEY, X)["sparsity"]["kernel"]
        matrix = BlockSparseLinear(18, 20, (4, 2), **options, rngs=nnx.Rngs(0)).matrix
        matrix.validate()
        for indptr in pattern.indptr_t, matrix.indptr_t:
            assert indptr[-1] == count and np.ptp(np.diff(indptr)) <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either sparsity or nblocks"),
        ({"sparsity": 0.5, "nblocks": 3}, "either sparsity or nblocks"),
        ({"sparsity": 90}, "sparsity is the fraction dropped"),
        ({"nblocks": 51}, "has 50 blocks"),
        ({"sparsity": 0.5, "quantize": jnp.int16}, "quantize must be int4, int8 or float8_e4m3fn, not int16"),
        ({"sparsity": 0.5, "quantize_activations": True}, "needs quantize="),
    ],
)
def test_block_layers_refuse_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        BlockSparseDense(20, (4, 2), **options).init(KEY, X)
    with pytest.raises(ValueError, match=message):
        BlockSparseLinear(18, 20, (4, 2), **options, rngs=nnx.Rngs(0))


def test_a_block_layer_takes_a_transposed_view_with_any_count():
    layer = BlockSparseLinear(18, 10, (4, 2), 0.9, use_bias=False, rngs=nnx.Rngs(0))
    w, dense = block((10, 18), (2, 4))
    layer.matrix = w.T
    layer.matrix.validate()
    assert_product(layer(X), X, dense.T)
    with pytest.raises(ValueError, match="another format or block shape"):
        layer.matrix = block((18, 10), (2, 2))[0]


def test_block_layers_accept_annotations_and_stay_replicated():
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])):
        init = nn.initializers.lecun_normal()
        layer = BlockSparseLinear(
            18, 6, (4, 3), 0.5, kernel_init=nnx.with_partitioning(init, (None, "model")), rngs=nnx.Rngs(0)
        )
        assert_product(layer(X), X, layer.matrix.to_dense())
        linen = BlockSparseDense(6, (4, 3), 0.5, kernel_init=nn.with_partitioning(init, (None, "model")))
        assert not any(map(any, jax.tree.leaves(nn.get_partition_spec(linen.init(KEY, X)))))


@each_format
@pytest.mark.parametrize("quantize", [jnp.int8, jnp.float8_e4m3fn])
def test_quantised_layers_train_only_their_bias_and_restore(kind, quantize, tmp_path):
    make = lambda seed: NNX[kind](18, 6, quantize=quantize, dtype=jnp.bfloat16, rngs=nnx.Rngs(seed))
    layer = make(0)
    pruning = {"2:4": ("2:4",), "block": ((4, 2), 0.4)}.get(kind, ("unstructured", 0.4))
    layer.matrix = w = jaxsparse.prune(
        normal((18, 6)), *pruning, format="bitmap" if kind == "bitmap" else None
    )
    assert_trees_equal(layer.matrix.to_dense(), jaxsparse.quantize(w, quantize).to_dense())
    assert layer(X).dtype == jnp.bfloat16
    assert_product(layer(X), X.astype(jnp.bfloat16), layer.matrix.to_dense())
    assert list(nnx.grad(lambda layer: layer(X).sum())(layer)) == ["bias"]
    fresh = (
        (lambda: nnx.clone(layer)) if kind == "panels" else lambda: make(1)
    )  # the fullest part sets the capacity
    graph, abstract = nnx.split(nnx.eval_shape(fresh))
    assert_trees_equal(nnx.merge(graph, through_orbax(tmp_path, nnx.state(layer), abstract))(X), layer(X))


def test_a_quantised_linen_layer_refuses_float_variables_and_the_reverse():
    plain, quantised = SemiSparseDense(4), SemiSparseDense(4, quantize=jnp.int8, quantize_activations=True)
    assert quantised.init(KEY, X)["sparsity"]["kernel"].activations
    for layer, other in (plain, quantised), (quantised, plain):
        with pytest.raises(TypeError, match="to_flax converts"):
            layer.apply(other.init(KEY, X), X)


@pytest.mark.parametrize("quantize", [False, True])
def test_intercept_takes_blocks_and_quantised_kernels(quantize):
    w = block((18, 8))[0]
    params = {"kernel": jaxsparse.quantize(w, jnp.int8) if quantize else w, "bias": normal((8,))}
    with jaxsparse.intercept():
        for variables in (
            {"params": params},
            dict(zip(("params", "sparsity"), jaxsparse.split(params), strict=True)),
        ):
            assert_product(nn.Dense(8).apply(variables, X), X, params["kernel"].to_dense(), params["bias"])


def test_unstructured_layers_share_entries_evenly_and_take_either_orientation():
    layer = SparseLinear(18, 6, nse=20, rngs=nnx.Rngs(0))
    assert sorted(np.diff(layer.matrix.indptr)) == [3, 3, 3, 3, 4, 4]
    w, dense = csr((18, 6))
    layer.matrix = w.with_transpose()
    assert type(layer.matrix) is jaxsparse.CSC and layer.matrix.nse == w.nse
    assert_product(layer(X), X, dense)
    stock = nnx.Linear(18, 6, use_bias=False, rngs=nnx.Rngs(0))
    twin = jaxsparse.to_flax({"weight": jaxsparse.asarray(dense.T)}, stock)
    assert type(twin) is SparseLinear
    assert_product(twin(X), X, dense)
    model = SparseDense(6, nse=w.nse + 3, use_bias=False)
    variables = jaxsparse.to_flax({"kernel": dense}, jax.eval_shape(model.init, KEY, X))
    assert_product(model.apply(variables, X), X, dense)
    for options, message in ({}, "either sparsity or nse"), ({"nse": 109}, "108 entries, not 109"):
        with pytest.raises(ValueError, match=message):
            SparseDense(6, **options).init(KEY, X)


@pytest.mark.parametrize("format", ["csc", "bitmap"])
def test_a_layer_splits_a_whole_matrix_into_its_panels_and_keeps_the_split_of_others(format):
    layer = SparseLinear(18, 12, 0.5, format=format, panels=(1, 3), rngs=nnx.Rngs(0))
    w = jaxsparse.prune(normal((18, 12)), "unstructured", 0.3, format=format)
    for given, count in (w, 3), (jaxsparse.Panels.from_matrix(w, 2, -2), 2):
        layer.matrix = given
        assert len(layer.matrix.values) == count
        assert_product(nnx.jit(lambda layer: layer(X))(layer), X, w.to_dense())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "csr"}, "'csc' or 'bitmap'"),
        ({"panels": (1, 3)}, "divide the kernel's shape"),
        ({"panels": (2, 2)}, "panels"),
        ({"panels": (0, 1)}, "panels"),
        ({"panels": 2}, "panels"),
    ],
)
def test_unstructured_layers_refuse_bad_settings(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SparseDense(8, 0.5, **options).init(KEY, X)


def test_a_block_layer_has_panels_of_whole_blocks():
    layer = BlockSparseLinear(18, 12, (3, 2), nblocks=5, panels=(3, 1), rngs=nnx.Rngs(0))
    assert layer.matrix.values.shape == (3, 5, 3, 2)
    assert_product(layer(X), X, layer.matrix.to_dense())
    with pytest.raises(ValueError, match="would divide blocks"):
        BlockSparseLinear(18, 12, (4, 2), 0.5, panels=(3, 1), rngs=nnx.Rngs(0))
