"""save and load, and the same matrices through Orbax and flax.serialization."""

import json
import os
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors
import scipy.sparse
from flax import nnx, serialization
from formats import VARIANTS
from helpers import assert_same_bits, block, csr, normal, semi
from jax.sharding import AxisType
from safetensors.numpy import load_file, save_file
from stored_trees import every_kind

import jaxsparse
from jaxsparse import load, save
from jaxsparse._src.core.format import wrap
from jaxsparse._src.io.open_files import draft_folder


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


def test_every_kind_of_node_comes_back_bit_for_bit(path):
    save(path, every_kind())
    loaded = load(path)
    assert_same_bits(loaded, every_kind())
    assert list(loaded) == list(every_kind()) and list(loaded["containers"][0]) == ["z", "a"]
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(loaded["matrices"]))
    assert_same_bits(load(path, every_kind()), every_kind())


def test_a_file_of_version_1_still_opens():
    assert_same_bits(load(Path(__file__).parent / "data/version_1.safetensors"), every_kind())


@pytest.mark.parametrize("tree", [None, 3, {}, normal((2, 3))[:, ::2], normal((3,)).astype(">f4")], ids=str)
def test_a_tree_may_be_one_leaf_or_none(tree, path):
    save(str(path), tree)
    np.testing.assert_equal(jax.device_get(load(str(path))), tree)


def test_tied_leaves_are_stored_once(path):
    w = csr((40, 50))[0]
    save(path, [w, w, w * 2])
    first, second, _ = load(path)
    assert first is second and sorted(load_file(path)) == [
        "0/pattern/indices",
        "0/pattern/indptr",
        "0/values",
        "2/values",
    ]


def test_like_gives_classes_and_shardings(path):
    layer = jaxsparse.SemiSparseDense(4)

    def create():
        return jaxsparse.TrainState.create(
            apply_fn=apply, tx=adam, **layer.init(jax.random.key(0), jnp.ones(32))
        )

    apply, adam = layer.apply, optax.adam(1e-3)
    state = create()
    save(path, state := state.apply_gradients(grads=state.params))
    assert_same_bits(load(path, jax.eval_shape(create)), state)
    assert sorted(load(path)) == ["opt_state", "params", "sparsity", "step"]

    model = jaxsparse.nnx.BlockSparseLinear(8, 8, (2, 2), 0.5, rngs=nnx.Rngs(0))
    save(path, nnx.state(model))
    assert_same_bits(load(path, nnx.state(nnx.eval_shape(lambda: model))), nnx.state(model))
    save(path, model)
    assert_same_bits(load(path, nnx.eval_shape(lambda: model)).matrix, model.matrix)

    mesh = jax.make_mesh((2,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    w, sharding = semi((32, 4))[0], jax.NamedSharding(mesh, jax.P(None, "model"))
    save(path, jax.device_put(w, sharding))
    loaded = load(path, jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), w))
    assert_same_bits(loaded, w)
    assert {leaf.sharding for leaf in jax.tree.leaves(loaded)} == {sharding}


def test_a_module_keeps_all_of_its_state(path):
    class Model(nnx.Module):
        def __init__(self, seed):
            rngs = nnx.Rngs(seed)
            self.sparse = jaxsparse.nnx.SemiSparseLinear(16, 8, quantize=jnp.int8, rngs=rngs)
            self.pair = nnx.data((nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)))
            self.table = nnx.data(rngs.normal((3,)))
            self.cache = nnx.Cache({"keys": rngs.normal((2,)), "values": None})
            self.matrix = nnx.data(jaxsparse.quantize(jaxsparse.prune(rngs.normal((16, 2))), jnp.int8))

    model = Model(0)
    model.pair[1](model.pair[0](model.sparse(jnp.eye(16))))
    save(path, {"model": model, "step": 3})
    for like in Model(1), nnx.eval_shape(lambda: Model(1)):
        assert_same_bits(load(path, {"model": like, "step": 0}), {"model": model, "step": 3})
    alone = load(path)["model"]
    assert_same_bits([alone["sparse"]["kernel"], alone["matrix"]], [model.sparse.matrix, model.matrix])


def test_one_error_lists_how_like_differs(path):
    w = semi((16, 16))[0]
    save(path, {"w": w, "bias": jnp.ones(3), "scale": jnp.ones(2)})
    with pytest.raises(ValueError) as error:
        load(path, {"w": w.T, "bais": jnp.ones(3), "scale": jnp.ones(2, jnp.float16)})
    for problem in (
        "'w' is SemiSparse(",
        "'bias' is left over (is it 'bais'?)",
        "'bais' is missing",
        "like has float16[2]",
    ):
        assert problem in str(error.value)


def test_what_cannot_be_saved_leaves_the_old_file(path, monkeypatch):
    save(path, 1)
    w = csr((4, 5))[0]
    for tree, error, message in [
        ({"a": [object()]}, TypeError, "'a/0' is a object"),
        ({"a": np.array(["text"])}, TypeError, "holds no numbers"),
        ({"a": jaxsparse.AttentionMask.causal((4, 4))}, TypeError, "'a' is an AttentionMask"),
        ({"a": {int: 1}}, TypeError, "has the key"),
        ({"a": jax.eval_shape(lambda: w.values)}, TypeError, "ShapeDtypeStruct"),
        (
            {"w": wrap(w.values, w.pattern.map_index(lambda index: index + 9))},
            ValueError,
            "'w' could not be loaded",
        ),
    ]:
        with pytest.raises(error, match=message):
            save(path, tree)
    with pytest.raises(TypeError, match="a path and then a tree"):
        save(w, path)
    with pytest.raises(TypeError, match="is traced"):
        jax.jit(lambda x: save(path, x))(1.0)

    def interrupted(specs, draft, metadata):
        draft.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(safetensors, "serialize_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(path, 2)
    assert load(path) == 1 and list(path.parent.iterdir()) == [path]


def test_links_and_modes_are_kept(path, tmp_path):
    save(path, 1)
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o640)
    os.symlink(path, tmp_path / "link")
    save(tmp_path / "link", 2)
    assert load(path) == 2 and path.stat().st_mode & 0o777 == 0o640


def rewrite(path, tensors=None, tree=lambda text: text, **metadata):
    with safetensors.safe_open(path, "numpy") as file:
        old = file.metadata()
    text = tree(old["tree"])
    arrays = {name: a for name, a in (load_file(path) | (tensors or {})).items() if a is not None}
    save_file(arrays, path, old | {"tree": text, "tree_crc32": str(zlib.crc32(text.encode()))} | metadata)


def inflated(text):
    tree = json.loads(text)
    tree["items"][0][1]["pattern"]["stored_shape"] = [2**30, 2**30]
    return json.dumps(tree)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": "3"}, "version '3' in place of 2, which is newer"),
        ({"format_version": "one"}, "so it is damaged"),
        ({"format": "pt"}, "use jaxsparse.load_torch"),
        ({"tree_crc32": "0"}, "checksum of its tree"),
        ({"tree": lambda text: text[:-9]}, "its tree cannot be read"),
        ({"tree": inflated}, "'w': its shape .* does not fit its data"),
        ({"tensors": {"w/values": None}}, "'w/values' is missing"),
        ({"tensors": {"w/values": np.zeros((3, 2, 2), np.float32)}}, "'w': .*checksum is wrong"),
        ({"tensors": {"w/values": np.zeros((3, 2, 2), np.int32)}}, "'w': .*was saved as float32"),
        ({"tensors": {"w/pattern/indices": np.int32([9, 0, 0])}}, r"'w': .*indices\[0\].* is 9"),
        ({"tensors": {"w/pattern/order_t": np.int32([2, 1, 0])}}, r"'w': .*order_t\[0\] disagrees"),
    ],
)
def test_a_bad_file_names_the_key_and_the_cause(change, cause, path):
    save(path, {"w": block((2, 2), (2, 2))[0]})
    rewrite(path, **change)
    with pytest.raises(ValueError, match=rf"tree\.safetensors.*{cause}"):
        load(path)


def test_load_torch_points_to_load(path):
    save(path, {"w": jnp.ones(3)})
    with pytest.raises(ValueError, match=r"Open it with jaxsparse\.load\."):
        jaxsparse.load_torch(path)


def test_every_variant_of_every_format_comes_back_bit_for_bit(path):
    tree = {name: make((40, 70), "float32")[0] for name, make in VARIANTS.items() if name != "transposable"}
    jaxsparse.save(path, tree)
    assert_same_bits(jaxsparse.load(path), tree)


def test_orbax_and_flax_serialization_round_trip_every_format(tmp_path):
    tree = {name: every_kind()[name] for name in ("matrices", "split")}
    tree |= {
        name: make((40, 70), "float32")[0]
        for name, make in VARIANTS.items()
        if "bitmap" in name or "panels" in name
    }
    assert_same_bits(
        serialization.from_bytes(jax.tree.map(jnp.zeros_like, tree), serialization.to_bytes(tree)), tree
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", tree)
        checkpointer.wait_until_finished()
        assert_same_bits(checkpointer.restore(tmp_path / "orbax", jax.tree.map(jnp.zeros_like, tree)), tree)


EMPTY = {
    "from_dense": lambda: jaxsparse.CSR.from_dense(np.zeros((4, 4))),
    "bitmap": lambda: jaxsparse.Bitmap.from_dense(np.zeros((4, 4))),
    "from_coo": lambda: jaxsparse.CSC.from_coo([], [], [], (4, 4)),
    "blocks": lambda: jaxsparse.BlockSparse.from_dense(np.zeros((2, 4, 4)), (2, 2)),
    "pruned": lambda: [jaxsparse.prune(np.ones((4, 4)), pattern, 1) for pattern in ("unstructured", (2, 2))],
    "scipy": lambda: [
        jaxsparse.asarray(scipy.sparse.csr_array((4, 4), dtype="float32").asformat(f)) for f in ("csr", "bsr")
    ],
    "converted": lambda: jaxsparse.asarray(
        jaxsparse.CSR.from_dense(np.zeros((4, 4))), "block", block_shape=(2, 2)
    ),
    "layer": lambda: jaxsparse.nnx.SparseLinear(4, 4, 1.0, rngs=nnx.Rngs(0)).matrix,
}


def test_orbax_saves_matrices_with_no_entries(tmp_path):
    tree = {name: make() for name, make in EMPTY.items()}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "empty", tree)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "empty", tree)
    assert_same_bits(restored, tree)
    for matrix in jax.tree.leaves(restored, is_leaf=lambda node: isinstance(node, jaxsparse.SparseMatrix)):
        assert not matrix.mask().any()


def test_a_save_clears_away_the_drafts_of_killed_saves_and_no_others(tmp_path):
    (abandoned := tmp_path / ".jaxsparse-killed").mkdir()
    (abandoned / "draft").write_bytes(b"half a file")
    with draft_folder(tmp_path) as in_use:
        assert list(tmp_path.iterdir()) == [in_use]
        abandoned.mkdir()
        jaxsparse.save(tmp_path / "model", 1)
        assert set(tmp_path.iterdir()) == {in_use, tmp_path / "model"}
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]
