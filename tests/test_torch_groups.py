"""Torch's weights of 4 bits, and those with scales for groups. test_torch_formats.py checks the real files' values."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_trees_close, normal, random_mask
from safetensors.numpy import save_file

from jaxsparse import Quantized, load_torch, to_flax

REAL = Path(__file__).parent / "data/torch"


@pytest.fixture
def reload(tmp_path):
    def reload(tensors, **weights):
        if weights:
            config = {"quantization_config": {"config_groups": {"group_0": {"weights": weights}}}}
            (tmp_path / "config.json").write_text(json.dumps(config))
        arrays = {name: np.ascontiguousarray(array) for name, array in tensors.items() if array is not None}
        save_file(arrays, tmp_path / "model.safetensors")
        return load_torch(tmp_path)

    return reload


def codes_of(shape):
    numbers = np.random.default_rng(0).integers(-8, 8, shape, np.int8)
    return np.where(random_mask((*shape[:-2], shape[-1], shape[-2])).mT, numbers, np.int8(0))


def packed(codes, scale):
    nibbles = np.pad(codes + 8, [*[(0, 0)] * (codes.ndim - 1), (0, -codes.shape[-1] % 8)]).astype(np.uint8)
    words = np.ascontiguousarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4).view(np.int32)
    return {"fc.weight_packed": words, "fc.weight_scale": scale, "fc.weight_shape": np.array(codes.shape)}


def schemes(name):
    return {
        key: (str(w.code_dtype), w.group_size)
        for key, w in load_torch(REAL / f"{name}.safetensors").items()
        if w.ndim > 1 and isinstance(w, Quantized)
    }


def test_real_files_keep_their_bits_and_groups():
    assert set(schemes("ct_marlin24_group").values()) == {("int4", 128)}
    assert set(schemes("ct_packed_experts").values()) == {("int4", 64)}
    assert schemes("ct_packed") == {
        "a.weight": ("int4", 128), "b.weight": ("int4", None), "c.weight": ("int8", 32), "d.weight": ("int8", None),
        "e.weight": ("int4", None),
    }  # fmt: skip


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name", ["ct_marlin24_group", "ct_marlin24_channel", "ct_packed", "ct_packed_experts"]
)
def test_real_files_multiply_in_place_and_fill_layers(name):
    for w in load_torch(REAL / f"{name}.safetensors").values():
        if not isinstance(w, Quantized):
            continue
        x, dense = normal((3, w.shape[-1]), "float16"), w.to_dense().mT
        assert_trees_close(x @ w.mT, (x @ dense).astype(x.dtype), 2e-3)
        if w.ndim == 2:
            like = nnx.Sequential(nnx.Linear(*dense.shape, use_bias=False, rngs=nnx.Rngs(0)))
            (layer,) = to_flax({"layers.0.weight": w}, like).layers
            assert (layer.matrix.code_dtype, layer.matrix.group_size) == (w.code_dtype, w.group_size)
            np.testing.assert_array_equal(layer.matrix.to_dense(), dense)


@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_short_last_group_needs_the_config(batch, reload):
    codes, scale = codes_of((*batch, 6, 100)), normal((*batch, 6, 2))
    with pytest.raises(ValueError, match=r"no config\.json says how"):
        reload(packed(codes, scale))
    w = reload(packed(codes, scale), num_bits=4, group_size=64)["fc.weight"]
    assert (w.code_dtype, w.group_size) == (jnp.int4, 64)
    np.testing.assert_array_equal(w.to_dense(), codes * scale.repeat(64, -1)[..., :100])


def test_blocks_of_8_bit_scales_become_groups(reload):
    codes, scale = codes_of((40, 96)).astype(jnp.float8_e4m3fn), normal((2, 3))
    w = reload({"fc.weight": codes, "fc.weight_scale": scale}, block_structure=[32, 32])["fc.weight"]
    assert (w.code_dtype, w.group_size) == (jnp.float8_e4m3fn, 32)
    np.testing.assert_array_equal(
        w.to_dense(), codes.astype("float32") * np.kron(scale, np.ones((32, 32), "float32"))[:40]
    )


def test_groups_that_are_listed_in_order_stay_quantised(reload):
    parts = packed(codes_of((6, 64)), normal((6, 2))) | {
        "fc.weight_g_idx": np.arange(64, dtype=np.int32) // 32
    }
    assert reload(parts)["fc.weight"].group_size == 32


def test_each_expert_may_have_its_own_order_of_activations(reload):
    codes, scale = codes_of((3, 6, 64)), normal((3, 6, 2))
    order = np.random.default_rng(0).integers(2, size=(3, 2, 64), dtype=np.int32)
    parts = packed(codes, scale) | {
        "fc.weight_shape": np.tile([2, 64, 4, 64], (3, 1)),
        "fc.weight_g_idx": order.reshape(3, -1),
    }
    with pytest.warns(UserWarning, match="in the order of the activations"):
        w = reload(parts)["fc.weight"]
    np.testing.assert_array_equal(w, codes * np.take_along_axis(scale, order.repeat([2, 4], 1), -1))


@pytest.mark.parametrize(
    ("change", "stated", "cause"),
    [
        ({"fc.weight_shape": None}, {}, "its part 'fc.weight_shape' is missing"),
        ({"fc.weight_shape": np.array([7, 64])}, {}, r"its weight_shape, \[7, 64\], does not fit"),
        ({"fc.weight_shape": np.array([6, 128])}, {}, "128 columns in 2 bits"),
        ({"fc.weight_shape": np.array([6, 10**12])}, {}, "in no number of bits"),
        ({}, {"num_bits": 8}, r"of the \[8\] in config.json"),
        ({"fc.weight_scale": np.ones((5, 2), np.float32)}, {}, "5 scales do not divide 6"),
        ({"fc.weight_zero_point": np.ones((6, 2), np.int32)}, {}, "do not pack those of 6 outputs"),
        ({"fc.weight_packed": np.ones((6, 32), np.uint8)}, {}, "cannot decode"),
    ],
)
def test_bad_parts_name_their_cause(change, stated, cause, reload):
    with pytest.raises(ValueError, match=rf"'fc\.weight.*{cause}"):
        reload(packed(codes_of((6, 64)), normal((6, 2))) | change, **stated)
