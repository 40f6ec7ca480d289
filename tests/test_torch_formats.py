"""Each stored format of a pruned torch weight, from real files and from ones with other shapes and dtypes."""

import hashlib
import json
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import as_dense, blocky, normal, random_mask, scattered_mask, wide
from safetensors.numpy import save_file
from torch_writers import bitmask, cutlass, save, wrapper

from jaxsparse import CSC, CSR, Bitmap, BlockSparse, Quantized, SemiSparse, SparseMatrix, load_torch

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")  # torch's, that its layouts are in beta

REAL = Path(__file__).parent / "data/torch"
ANSWERS = json.loads((REAL / "answers.json").read_text())
SEMI = "torch.sparse.semi_structured.SparseSemiStructuredTensor"


def assert_is(weight, cls, dense):
    assert isinstance(weight, cls)
    if isinstance(weight, SparseMatrix):
        weight.validate()
    np.testing.assert_array_equal(wide(as_dense(weight)), wide(dense), strict=True)


def two_of_four(shape, dtype="float32"):
    """Along the rows, with some kept zeros. And the mask."""
    mask = random_mask(shape[::-1]).T
    numbers = np.random.default_rng(shape).integers(-8, 9, shape)
    return np.ascontiguousarray(np.where(mask, numbers, 0).astype(jnp.dtype(dtype))), mask


@pytest.fixture
def reload(torch, tmp_path):
    return lambda tensor, **options: load_torch(save({"w": tensor}, tmp_path / "w.pt", **options))["w"]


@pytest.fixture
def reload_keys(tmp_path):
    def reload_keys(tensors, **options):
        save_file({name: np.asarray(array, order="C") for name, array in tensors.items()}, tmp_path / "w")
        return load_torch(tmp_path / "w", **options)

    return reload_keys


@pytest.mark.parametrize("name", ANSWERS)
def test_files_from_the_real_libraries(name):
    """The digest is of the weights that each library itself computes with, in float32."""
    if name.endswith(".pt"):
        pytest.importorskip("torch")
    with warnings.catch_warnings(record=True, action="always") as caught:
        weights = load_torch(REAL / name)
    digest = hashlib.sha256()
    for key, weight in sorted(weights.items()):
        digest.update(f"{key}{weight.shape}".encode() + (as_dense(weight).astype("float32") + 0).tobytes())
    assert digest.hexdigest() == ANSWERS[name]["sha256"]
    classes = {type(w).__name__ for w in weights.values() if isinstance(w, SparseMatrix)}
    assert classes == {ANSWERS[name]["class"]} - {None}
    notes = {
        "cusparselt": "cuSPARSELt 0.8 writes",
        "torch21": "does not record",
        "zero_points": "zero points",
        "activation_order": "in the order of the activations",
    }
    expected = [note for part, note in notes.items() if part in name]
    assert len(caught) == len(expected) and all(
        n in str(w.message) for n, w in zip(expected, caught, strict=True)
    )


@pytest.mark.parametrize("batch", [(), (2, 3)])
@pytest.mark.parametrize(
    ("layout", "cls"), [("coo", CSR), ("csr", CSR), ("csc", CSC), ("bsr", BlockSparse), ("bsc", BlockSparse)]
)
def test_torch_sparse_layouts(layout, cls, batch, torch, reload):
    one = blocky((12, 20), (3, 5))
    dense = np.stack([np.roll(one, 5 * i, 1) for i in range(6)]).reshape(2, 3, 12, 20) if batch else one
    tensor = torch.tensor(dense).bfloat16()
    blocks = {"blocksize": (3, 5)} if cls is BlockSparse else {}
    weight = reload(tensor.to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks))
    assert_is(weight, cls, tensor.float())
    assert weight.dtype == jnp.bfloat16 and getattr(weight, "block_shape", None) == blocks.get("blocksize")


@pytest.mark.parametrize(
    ("shape", "sparse_dim"), [((9,), 1), ((9, 7), 1), ((9, 7), 2), ((3, 9, 7), 3), ((3, 9, 7), 2)]
)
@pytest.mark.parametrize("count", [0, 40])
def test_coo_that_is_unsorted_repeated_hybrid_or_empty(shape, sparse_dim, count, torch, reload):
    rng = np.random.default_rng(0)
    places = np.stack([rng.integers(size, size=count) for size in shape[:sparse_dim]])
    values = torch.tensor(rng.integers(9, size=(count, *shape[sparse_dim:]))).float()
    tensor = torch.sparse_coo_tensor(places, values, shape)
    assert_is(reload(tensor), CSR if len(shape) > 1 else jnp.ndarray, tensor.to_dense())


def test_unsorted_and_repeated_compressed_indices(torch, reload):
    crow, col = torch.tensor([0, 3, 3, 4]), torch.tensor([2, 0, 2, 1])
    csr = torch.sparse_csr_tensor(crow, col, torch.tensor([1.0, 2, 3, 4]), (3, 3), check_invariants=False)
    bsr = torch.sparse_bsr_tensor(
        crow, col, csr.values()[:, None, None].repeat(1, 2, 1), (6, 3), check_invariants=False
    )
    dense = np.array([[2, 0, 4], [0, 0, 0], [0, 4, 0]])
    assert_is(reload(csr), CSR, dense)
    assert_is(reload(bsr), BlockSparse, dense.repeat(2, 0))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "float32"])
def test_cutlass_either_way_round(dtype, zipped, torch, reload):
    dense, _ = two_of_four((96, 384))
    if dtype == "float32":
        dense = np.where(
            np.repeat(dense[:, ::2] > 0, 2, 1) ^ (np.arange(384) % 2 == 1), normal(dense.shape), 0
        )
    packed = cutlass(torch.tensor(dense).to(getattr(torch, dtype)))
    weight = reload(packed, _use_new_zipfile_serialization=zipped)
    assert_is(weight, SemiSparse, dense)
    assert weight.dtype == dtype
    turned = {"packed": None, "meta": None, "packed_t": packed.packed, "meta_t": packed.meta}
    assert_is(reload(wrapper(f"{SEMI}CUTLASS", (384, 96), packed.dtype, **turned)), SemiSparse, dense.T)


def test_cutlass_as_the_gpu_pruner_and_torch_2_2_leave_it(torch, reload):
    dense = torch.tensor(two_of_four((64, 128))[0]).half()
    packed = cutlass(dense)
    view = packed.meta.reshape(4, 64, 2).permute(1, 2, 0)
    assert_is(reload(cutlass(dense, meta=view, shape=(32, 96))), SemiSparse, dense[:32, :96])
    fields = {"sparse_tensor_cutlass": packed.packed, "meta_tensor_cutlass": packed.meta}
    assert_is(reload(wrapper(SEMI, (128, 64), dense.dtype, **fields, transposed=True)), SemiSparse, dense.T)


def test_xformers_shares_one_pattern(torch, reload):
    dense = normal((3, 10, 14)) * (mask := scattered_mask((10, 14)))
    fields = {
        "values": torch.tensor(dense[:, mask]),
        "column_indices": torch.tensor(mask.nonzero()[1]).int(),
        "row_offsets": torch.tensor([0, *mask.sum(1).cumsum()]).int(),
        "row_indices": torch.arange(10).flip(0),
    }
    fields = {f"_SparseCSRTensor__{name}": field for name, field in fields.items()}
    weight = reload(
        wrapper("xformers.sparse.csr_tensor.SparseCSRTensor", dense.shape, torch.float32, **fields)
    )
    assert_is(weight, CSR, dense)
    assert weight.indptr.shape == (11,)


@pytest.mark.parametrize(
    ("group", "zero", "cls", "note"),
    [
        ((1, 32), 0, Quantized, None),
        ((6, 32), 0, Quantized, None),
        ((6, 1), 0, Quantized, None),
        ((1, 8), 0, SemiSparse, "groups that are no multiple of 32"),
        ((1, 32), 3, SemiSparse, "zero points"),
    ],
)
def test_torchao_int8(group, zero, cls, note, torch, reload):
    q, scale = two_of_four((6, 32), "int8")[0], normal((6 // group[0], 32 // group[1]))
    fields = {"qdata": q + zero, "scale": scale, "zero_point": np.full(scale.shape, zero, np.int8)}
    fields = {name: torch.tensor(field) for name, field in fields.items()}
    with warnings.catch_warnings(record=True, action="always") as caught:
        weight = reload(
            wrapper("torchao.moved.Int8Tensor", q.shape, torch.bfloat16, **fields, block_size=group)
        )
    assert_is(weight, cls, q * np.kron(scale, np.ones(group, np.float32)))
    assert [note in str(w.message) for w in caught] == [True] * bool(note)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchs_own_quantised_tensors(torch, reload):
    dense = torch.tensor(two_of_four((6, 32))[0])
    tensor = torch.quantize_per_channel(dense, torch.arange(1, 7) / 10, torch.zeros(6).long(), 0, torch.qint8)
    assert_is(reload(tensor), Quantized, tensor.dequantize())


def bad_tensors(torch):
    dense, ones = torch.tensor(two_of_four((32, 64))[0]).half(), torch.ones(1)
    loose = {"check_invariants": False}
    block = "torchao.sparsity.blocksparse.BlockSparseTensor"
    bsr = {"bsr_crow_indices": torch.tensor([0, 1]), "bsr_values": torch.ones(1, 2, 2)}
    cusparselt = {"packed": dense.ravel()[:1100], "meta": None, "packed_t": None, "meta_t": None}
    return {
        "is 99, but there are 4 columns": torch.sparse_csr_tensor([0, 1], [99], ones, (1, 4), **loose),
        "indptr must never fall": torch.sparse_csc_tensor([0, 1, 0], [0], ones, (4, 2), **loose),
        "index -1 on axis 1": torch.sparse_coo_tensor([[0], [-1]], ones, (4, 4), **loose),
        "there are 2 block columns": wrapper(
            block, (2, 4), ones.dtype, **bsr, bsr_col_indices=torch.tensor([2])
        ),
        r"\(1000000, 1000000\) is far larger": ones.expand(10**6, 10**6),
        r"\(2000000000, 4\) is far larger": torch.sparse_coo_tensor([[0], [0]], ones, (2 * 10**9, 4)),
        r"\(2, 2000000000\) is far larger": wrapper(
            block, (2, 2 * 10**9), ones.dtype, **bsr, bsr_col_indices=ones.long()
        ),
        r"below 2\^31": torch.sparse_csr_tensor([0, 1], [0], ones, (1, 2**40)),
        "does not fit its data": cutlass(dense, shape=(2**20, 2**20)),
        "2:4 pattern is corrupt at row 0": cutlass(dense, meta=torch.zeros(32, 4).short()),
        "where a plain tensor belongs": cutlass(dense, packed="text"),
        "codes need": wrapper(f"{SEMI}CUSPARSELT", (32, 64), dense.dtype, **cusparselt),
        "unknown order": wrapper(f"{SEMI}CUSPARSELT", (32, 64), dense.dtype, **cusparselt | {"meta": ones}),
        "unknown layout.*packed": wrapper(f"{SEMI}CUTLASS", (32, 64), dense.dtype),
        "Int4MarlinSparseTensor, which": wrapper(
            "torchao.quantization.Int4MarlinSparseTensor", (4, 4), ones.dtype
        ),
        "without data": ones.to("meta"),
    }


def test_bad_tensors_name_the_file_the_key_and_the_cause(torch, reload):
    for cause, tensor in bad_tensors(torch).items():
        with pytest.raises(ValueError, match=rf"w\.pt: 'w'.*{cause}"):
            reload(tensor)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8", "float8_e4m3fn"])
@pytest.mark.parametrize("shape", [(5, 4), (70, 300)])
def test_the_2_4_bitmask(shape, dtype, reload_keys):
    dense, mask = two_of_four(shape, dtype)
    weight = reload_keys(bitmask("a.b", dense, mask, two_of_four=True), compress=False)["a.b.weight"]
    assert_is(weight, SemiSparse, dense)
    assert weight.dtype == dtype and np.array_equal(weight.mask(), mask)


def test_the_plain_bitmask_gives_the_best_format(reload_keys):
    half = normal((30, 77), "float16") * scattered_mask((30, 77), 0.5)
    most = normal((64, 64)) * scattered_mask((64, 64), 0.73)  # which would stay dense if it were stored dense
    weights = {"half": half, "most": most, "semi": two_of_four((8, 32))[0], "full": normal((8, 9))}
    loaded = reload_keys({key: part for name, w in weights.items() for key, part in bitmask(name, w).items()})
    for (name, dense), cls in zip(weights.items(), (Bitmap, Bitmap, SemiSparse, jnp.ndarray), strict=True):
        assert_is(loaded.pop(f"{name}.weight"), cls, dense)
    assert not loaded


def test_scales_stay_apart_and_those_of_activations_go(reload_keys):
    (q, mask), scale = two_of_four((6, 32), "int8"), normal((6, 1), "bfloat16")
    extras = {"fc.weight_scale": scale, "fc.weight_zero_point": 0 * q[:, :1], "fc.input_scale": scale[0]}
    for stored in {"fc.weight": q}, bitmask("fc", q, mask, two_of_four=True):
        ((name, weight),) = reload_keys(stored | extras).items()
        assert_is(weight, Quantized, q * scale.astype("float32"))
        assert (name, weight.values.dtype, type(weight.matrix)) == ("fc.weight", jnp.int8, SemiSparse)
    unrounded = reload_keys({"fc.weight": normal((6, 32)), "fc.weight_scale": scale})
    assert_is(unrounded["fc.weight"], jnp.ndarray, normal((6, 32)))


def test_what_quantized_cannot_hold_is_exact_float32(reload_keys, tmp_path):
    q, full = two_of_four((6, 48), "int8")[0], np.arange(1, 97, dtype=np.int8).reshape(6, 16)
    rows, groups, order = normal((6, 1)), normal((6, 2)), np.arange(48, dtype=np.int32) % 2
    config = {"quantization_config": {"config_groups": {"g": {"weights": {"group_size": 32}}}}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for parts, cls, dense, note in [
        ({"weight": full, "weight_scale": rows}, jnp.ndarray, full * rows, "a dense weight"),
        (
            {"weight": q, "weight_scale": groups, "weight_g_idx": order},
            SemiSparse,
            q * groups[:, order],
            "groups",
        ),
        (
            {"weight": q, "weight_scale": rows, "weight_zero_point": full[:, :1]},
            jnp.ndarray,
            (q - full[:, :1]) * rows,
            "zero",
        ),
        (
            {"weight": q.astype(jnp.float8_e5m2), "weight_scale": rows},
            jnp.ndarray,
            q * rows,
            "a dense weight",
        ),
    ]:
        with pytest.warns(UserWarning, match=f"'weight' was quantised.*float32.*{note}"):
            (weight,) = reload_keys(parts).values()
        assert_is(weight, cls, dense)
        assert weight.dtype == jnp.float32


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fc.shape": np.array([10**6, 10**6])}, "does not fit its data"),
        ({"fc.shape": None}, "its part 'fc.shape' is missing"),
        ({"fc.bitmask": None}, "has lost a part"),
        ({"fc.compressed": np.ones(3, np.int8)}, "but it has 3 values"),
        ({"fc.compressed": np.ones((4, 6), np.int8)}, "does not keep two of every four in row 0"),
        ({"fc.bitmask": np.full((4, 2), 255, np.uint8)}, "past column 11"),
        ({"fc.row_offsets": np.zeros(4, np.int64)}, "row_offsets disagree"),
        ({"fc.weight_scale": np.ones((3, 1), np.float32)}, "3 scales do not divide 4"),
        ({"fc.weight": np.ones(1, np.float32)}, "stored twice"),
        ({"fc.qweight": np.ones(1, np.int32)}, "cannot decode"),
    ],
)
def test_bad_parts_name_the_file_the_key_and_the_cause(change, cause, reload_keys):
    parts = bitmask("fc", np.eye(4, 12, dtype=np.int8)) | change
    with pytest.raises(ValueError, match=rf"w: 'fc\.\w+'.*{cause}"):
        reload_keys({name: part for name, part in parts.items() if part is not None})
