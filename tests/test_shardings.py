"""From a dense kernel's sharding to each leaf's: `shardings`, Flax's annotations, and converted models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx, serialization
from helpers import assert_product, assert_trees_close, assert_trees_equal, block, csc, normal, semi
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import collectives, each_kind, mesh_of

import jaxsparse
from jaxsparse import Panels, SemiSparseDense, quantize, shardings
from jaxsparse.nnx import SemiSparseLinear

KEY, INIT = jax.random.key(0), nn.initializers.lecun_normal()
LAYERS = {
    "semi": (SemiSparseDense, SemiSparseLinear, {}),
    "int8": (SemiSparseDense, SemiSparseLinear, {"quantize": jnp.int8}),
    "block": (
        jaxsparse.BlockSparseDense,
        jaxsparse.nnx.BlockSparseLinear,
        {"block_shape": (8, 8), "sparsity": 0.5},
    ),
    "csc_int8": (jaxsparse.SparseDense, jaxsparse.nnx.SparseLinear, {"sparsity": 0.9, "quantize": jnp.int8}),
}


without_a_mesh = pytest.mark.skipif(jax.device_count() != 8, reason="Linen goes by the default devices")


def pieces(tree):
    """How many each dimension of each leaf is cut into."""
    return [
        tuple(np.floor_divide(leaf.shape, leaf.sharding.shard_shape(leaf.shape)).tolist())
        for leaf in jax.tree.leaves(tree)
    ]


def placed(tree, spec, shape=(2, 4)):
    return jax.device_put(tree, shardings(tree, NamedSharding(mesh_of("auto", shape), spec)))


def test_each_leaf_is_cut_along_the_sides_that_it_has():
    w, spec = semi((64, 32))[0], P("model", "data")
    assert pieces(placed(w, spec)) == [(4, 2), (4, 2)]
    assert pieces(placed(w.T, spec)) == [(2, 4), (2, 4)]
    assert pieces(placed(quantize(w, jnp.int8), spec)) == [(4, 2), (4, 2), (1, 2)]
    assert pieces(placed(quantize(w, jnp.int8).T, spec)) == [(2, 4), (2, 4), (4, 1)]
    assert pieces(placed(jaxsparse.sparsify(normal((64, 32))), spec)) == [(4, 2), (4, 2), (2, 4), (2, 4)]
    assert pieces(placed(w.pattern, spec)) == [(4, 2)]
    assert pieces(placed(quantize(csc((64, 32))[0], jnp.int8), spec)) == [(1,), (1,), (1,), (1, 2)]


def test_what_does_not_divide_is_replicated():
    tree = {"b": normal((12,)), "w": semi((576, 8))[0]}
    assert pieces(placed(tree, P("model"), (1, 8))) == [(1,), (8, 1), (1, 1)]
    assert pieces(placed(tree, P(("model", "data")))) == [(4,), (8, 1), (4, 1)]


def test_stacks_and_panels():
    stack = block((4, 16, 16))[0]
    assert pieces(placed(stack, P("model", "data"))) == [(4, 1, 1, 1), *[(4, 1)] * 5]
    assert pieces(placed(Panels.from_matrix(stack, 2), P("model", None, "data"))) == [
        (4, 2, 1, 1, 1),
        *[(4, 2, 1)] * 5,
    ]
    w = csc((16, 16))[0]
    shared = w.with_values(jnp.stack([w.values] * 4))
    assert pieces(placed(shared, P("model"))) == [(4, 1), (1,), (1,)]


def test_prefixes_abstract_trees_and_other_shardings():
    w = jax.eval_shape(jaxsparse.prune, normal((64, 8)))
    tree = {"a": [w, w], "b": w, "c": np.ones(3)}
    one = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[1])
    with jax.set_mesh(mesh_of("explicit")):
        result = shardings(tree, {"a": P("model"), "b": one, "c": None})
    assert jax.tree.leaves(result) == [*[P("model", None)] * 4, one, one]
    assert jaxsparse.split(result)[0]["a"] == [P("model", None)] * 2


@pytest.mark.parametrize(
    ("logical", "error", "message"),
    [
        ({"w": P(None, None, "model")}, ValueError, r"at 'w', the spec .* more entries .* \(64, 8\)"),
        ({"w": "model"}, TypeError, "'w' needs a NamedSharding or a PartitionSpec, not 'model'"),
        ({"v": P()}, ValueError, "'v'"),
    ],
)
def test_errors(logical, error, message):
    with pytest.raises(error, match=message):
        shardings({"w": semi((64, 8))[0]}, logical)


@pytest.mark.parametrize("name", LAYERS)
def test_linen_variables_take_the_dense_models_shardings(name):
    cls, _, options = LAYERS[name]
    layer, x, mesh = cls(32, **options), normal((4, 64)), mesh_of("auto")
    dense = nn.Dense(32, kernel_init=nn.with_partitioning(INIT, ("data", "model")))
    logical = nn.get_sharding(jax.eval_shape(dense.init, KEY, x), mesh)
    variables = jax.device_get(layer.init(KEY, x))
    spread = jax.device_put(variables, shardings(variables, logical))
    assert pieces(kernel_of(spread))[0] == {"block": (1, 1, 1), "csc_int8": (1,)}.get(name, (2, 4))
    assert_trees_close(jax.jit(layer.apply)(spread, x), layer.apply(variables, x))


def kernel_of(variables):
    variables = nn.unbox(variables)
    return jaxsparse.merge(variables["params"], variables["sparsity"])["kernel"]


def expected_pieces(name, spec):
    """Of a kernel of 576 x 32 on 8 devices, where its 36 words of meta do not divide."""
    k, n = (8 if entry else 1 for entry in spec)
    return {
        "semi": [(k, n), (1, n)],
        "int8": [(k, n), (1, n), (1, n)],
        "block": [(1, 1, 1), *[(1,)] * 5],
        "csc_int8": [(1,), (1,), (1,), (1, n)],
    }[name]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("spec", [("model", None), (None, "model")])
@pytest.mark.parametrize("logical", [False, True])
@without_a_mesh
def test_linen_annotations(name, spec, logical, tmp_path):
    cls, _, options = LAYERS[name]
    names = tuple(entry and "wide" for entry in spec)
    init = nn.with_logical_partitioning(INIT, names) if logical else nn.with_partitioning(INIT, spec)
    layer, x, mesh = cls(32, kernel_init=init, **options), normal((4, 576)), mesh_of("auto", (1, 8))
    specs = nn.get_partition_spec(like := jax.eval_shape(layer.init, KEY, x))
    rules = [("wide", "model"), ("model", "model")]
    variables = jax.jit(layer.init, out_shardings=nn.logical_to_mesh_sharding(specs, mesh, rules))(KEY, x)
    assert pieces(kernel_of(variables)) == expected_pieces(name, spec)
    assert_product(jax.jit(layer.apply)(variables, x), x, jax.device_get(kernel_of(variables)).to_dense())

    jaxsparse.save(tmp_path / "file", variables)
    assert_trees_equal(jaxsparse.load(tmp_path / "file", like), variables)
    assert_trees_equal(serialization.from_bytes(like, serialization.to_bytes(variables)), variables)
    assert_trees_equal(jaxsparse.to_flax(jax.device_get(variables), like), variables)


@each_kind
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("spec", [("model", None), (None, "model")])
def test_nnx_annotations(kind, name, spec):
    _, cls, options = LAYERS[name]
    x = normal((4, 576))
    with jax.set_mesh(mesh_of(kind, (1, 8))):
        layer = cls(576, 32, kernel_init=nnx.with_partitioning(INIT, spec), rngs=nnx.Rngs(0), **options)
        y = jax.jit(cls.__call__)(layer, x)
    assert pieces(layer.matrix) == expected_pieces(name, spec)
    assert_product(y, x, jax.device_get(layer.matrix).to_dense())


@pytest.mark.filterwarnings("ignore:'sharding_names' is deprecated")
@pytest.mark.parametrize("sharding", [("model", None), P("model"), "named"])
@pytest.mark.parametrize("key", ["out_sharding", "sharding_names"])
def test_each_way_to_annotate_in_nnx(key, sharding):
    mesh = mesh_of("auto", (1, 8))
    metadata = {key: NamedSharding(mesh, P("model")) if sharding == "named" else sharding}
    with jax.set_mesh(None if sharding == "named" else mesh):  # Flax refuses two meshes
        layer = SemiSparseLinear(576, 32, kernel_metadata=metadata, rngs=nnx.Rngs(0))
    assert pieces(layer.matrix) == [(8, 1), (1, 1)]


def test_experts_take_the_axis_that_linen_adds():
    cls, _, options = LAYERS["block"]
    lifted = nn.vmap(
        cls,
        variable_axes={"params": 0, "sparsity": 0},
        split_rngs={"params": True},
        metadata_params={nn.PARTITION_NAME: "model"},
    )
    layer = lifted(16, use_bias=False, kernel_init=nn.with_partitioning(INIT, (None, None)), **options)
    x, mesh = normal((4, 2, 16)), mesh_of("auto")
    variables = layer.init(KEY, x)
    spread = jax.device_put(variables, nn.get_sharding(variables, mesh))
    assert pieces(kernel_of(spread)) == [(4, 1, 1, 1), *[(4, 1)] * 5]
    compiled = jax.jit(layer.apply).lower(spread, placed(x, P("model"))).compile()
    assert collectives(compiled) == {}
    assert_trees_close(compiled(spread, placed(x, P("model"))), layer.apply(variables, x))


def in_int8(kernel):
    return quantize(jaxsparse.prune(kernel), jnp.int8)


@each_kind
@pytest.mark.parametrize("twice", [False, True])
def test_converted_nnx_attention_stays_cut_by_head(kind, twice):
    x = normal((2, 3, 64))
    with jax.set_mesh(mesh_of(kind)):
        model = nnx.MultiHeadAttention(
            4,
            64,
            decode=False,
            use_bias=False,
            kernel_init=nnx.with_partitioning(INIT, (None, "model", None)),
            out_kernel_init=nnx.with_partitioning(INIT, ("model", None, None)),
            rngs=nnx.Rngs(0),
        )
        if twice:
            model = jaxsparse.reformat_model(model, jaxsparse.prune)
        sparse = jaxsparse.reformat_model(model, in_int8)
        compiled = jax.jit(lambda model, x: model(x)).lower(sparse, x).compile()
        y = compiled(sparse, x)
    assert pieces(sparse.query.matrix) == [(1, 4)] * 3
    assert pieces(sparse.out.matrix) == [(4, 1), (4, 1), (1, 1)]
    specs = jax.tree.leaves(nnx.get_partition_spec(nnx.state(sparse.out)))
    assert specs == [P("model", None), P("model", None), P(None, None)]
    assert list(collectives(compiled)) == ["all-reduce"]
    assert_trees_close(y, jax.device_get(sparse)(x))


@pytest.mark.parametrize("twice", [False, True])
@without_a_mesh
def test_converted_linen_variables_keep_their_annotations(twice):
    layer = nn.DenseGeneral((4, 8), kernel_init=nn.with_partitioning(INIT, ("data", "model", None)))
    x, mesh, axes = normal((3, 128)), mesh_of("auto"), lambda path, kernel: (0, 1, 2)
    variables = layer.init(KEY, x)
    variables = jax.device_put(variables, nn.get_sharding(variables, mesh))
    if twice:
        variables = jaxsparse.reformat_model(variables, jaxsparse.prune, axes=axes)
    sparse = jaxsparse.reformat_model(variables, in_int8, axes=axes)
    kernel = nn.unbox(sparse)["params"]["kernel"]
    assert pieces(kernel) == [(2, 4), (2, 4), (1, 4)]
    assert pieces(jax.device_put(jax.device_get(sparse), nn.get_sharding(sparse, mesh))) == pieces(sparse)
    with jaxsparse.intercept():
        assert_product(layer.apply(sparse, x).reshape(3, 32), x, kernel.to_dense())


def test_annotated_kernels_that_are_tied_stay_tied():
    box = nn.Partitioned(jnp.asarray(normal((64, 8))), (None, "model"))
    sparse = jaxsparse.reformat_model({"a": {"kernel": box}, "b": {"kernel": box}}, jaxsparse.prune)
    again = jaxsparse.reformat_model(sparse, in_int8)
    assert again["a"]["kernel"].values.value is again["b"]["kernel"].values.value
