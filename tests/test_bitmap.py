"""What is particular to `Bitmap`. The format-wide suites have its products and transforms."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BACKENDS,
    assert_product,
    assert_same_bits,
    bitmap,
    bitmap_of,
    normal,
    scattered_mask,
    wide,
)
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxsparse
from jaxsparse import Bitmap, matmul


def with_offsets(w, offsets):
    """Skips the checks of concrete leaves, as a restored checkpoint does."""
    return jax.tree.unflatten(jax.tree.structure(w), [w.values, w.bits, jnp.asarray(offsets, jnp.int32)])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(3, 2), (16, 64), (33, 65), (3, 70, 130), (200, 7)])
def test_every_packer_gives_the_layout(shape, dtype):
    mask = scattered_mask(shape, 0.6)
    dense = np.where(mask, normal(shape, dtype), np.zeros((), jnp.dtype(dtype)))
    expected = bitmap_of(mask, dense, spare=0)
    expected = expected.with_values(jnp.nan_to_num(expected.values))
    assert_same_bits(Bitmap.from_dense(dense), expected)
    assert_same_bits(jax.jit(lambda w: Bitmap.from_dense(w, expected.nse))(dense), expected)
    assert_same_bits(Bitmap.from_dense(dense.mT, axis=-1).mT, expected)
    if len(shape) == 2 and min(shape) >= 16:
        assert_same_bits(jaxsparse.reformat_model({"kernel": dense})["kernel"], expected)
        assert_same_bits(jaxsparse.reformat_model({"weight": dense.T})["weight"].T, expected)


def test_half_of_a_16_bit_matrix_takes_57_percent_of_its_bytes():
    w = jaxsparse.prune(normal((512, 512), "bfloat16"), "unstructured", 0.5, format="bitmap")
    assert 0.5625 < w.nbytes / (2 * 512 * 512) < 0.565


def test_a_mask_keeps_its_zeros():
    w = Bitmap.from_dense(np.zeros((5, 3), "float32"), mask=np.tri(5, 3, dtype=bool))
    np.testing.assert_array_equal(w.mask(), np.tri(5, 3))


def test_too_small_a_capacity_raises_if_concrete_and_gives_nan_if_traced():
    dense = np.stack([np.eye(40, dtype="float32"), np.ones((40, 40), "float32")])
    with pytest.raises(ValueError, match="nse is 50, but there are 1600 entries of matrix"):
        Bitmap.from_dense(dense, 50)
    with pytest.raises(TypeError, match="Pass nse"):
        jax.jit(Bitmap.from_dense)(dense)
    w = jax.jit(lambda w: Bitmap.from_dense(w, 50))(dense)
    fits, overfull = jax.jit(lambda w: jnp.ones((3, 40)) @ w.with_values(jnp.ones_like(w.values)))(w)
    assert (fits == 1).all() and np.isnan(overfull).all()


def test_2_to_the_31_entries_are_refused():
    with pytest.raises(ValueError, match=r"2\^31"):
        Bitmap.from_dense(np.ones((4, 4), "float32"), 2**31)
    huge = jax.ShapeDtypeStruct((2**16, 2**16), jnp.bfloat16)
    with pytest.raises(ValueError, match=r"2\^31"):
        jax.eval_shape(lambda w: jaxsparse.prune(w, "4:8"), huge)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tokens", [1, 40, 1700])
@pytest.mark.parametrize("wrong", [-(2**31), -7, 1, 2**20, 2**31 - 1])
def test_a_wrong_offset_gives_nan_and_never_a_wrong_number(wrong, tokens, backend):
    (w, dense), x = bitmap((96, 128), "bfloat16"), normal((tokens, 96), "bfloat16")
    bad = with_offsets(w, w.offsets.at[2].set(wrong))
    with pytest.raises(ValueError, match=rf"offsets\[2\] is {wrong}, but \d+ bits come before it"):
        bad.validate()
    y = wide(jax.jit(lambda w: matmul(x, w, backend=backend))(bad))
    assert np.isnan(y[:, :64]).all()
    if not np.isnan(y[:, 64:]).all():
        assert_product(y[:, 64:].astype(x.dtype), x, dense[:, 64:])


def test_bits_past_the_last_row_fail_validation():
    w, _ = bitmap((20, 4))
    pattern = dataclasses.replace(w.pattern, bits=w.bits.at[1, 2].set(1 << 9))
    with pytest.raises(ValueError, match="column 2 has bits past its 20 entries"):
        pattern.validate()


def test_load_refuses_offsets_that_disagree_with_the_bits(tmp_path):
    path = tmp_path / "w.safetensors"
    jaxsparse.save(path, {"w": bitmap((96, 128))[0]})
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    tensors = load_file(path)
    next(tensor for key, tensor in tensors.items() if key.endswith("offsets"))[3] += 1
    save_file(tensors, path, metadata)
    with pytest.raises(ValueError, match=r"offsets\[3\]"):
        jaxsparse.load(path)


@pytest.mark.parametrize("tokens", [1, 12, 100])
def test_full_tiles_beside_empty_ones(tokens):
    mask = scattered_mask((9, 5), 0.5).repeat(32, 0).repeat(64, 1)
    dense, x = normal(mask.shape, "bfloat16") * mask, normal((tokens, len(mask)), "bfloat16")
    assert_product(x @ bitmap_of(mask, dense), x, dense)


def test_the_handler_refuses_operands_that_do_not_fit():
    w, x = bitmap((40, 8))[0], np.ones((2, 40), "float32")
    results = [np.zeros((2, 8), "float32"), *[np.zeros(1 << 16, "uint8")] * (jax.default_backend() == "cpu")]
    options = {"activation": np.int32(0), "scales": np.int32(0), "portable": False}
    for operands, message in [
        ((x, w.values, w.bits[:2], w.offsets), r"40 rows needs bits\[..., 3, n\]"),
        ((x, w.values, w.bits, w.offsets[:2]), r"offsets\[..., 3\]"),
        ((x, w.values, w.offsets, w.offsets), "bits must be uint16"),
        ((x[:1], w.values, w.bits, w.offsets), "same number of rows"),
    ]:
        call = jax.ffi.ffi_call("jaxsparse_bitmap_matmul", results)
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            jax.block_until_ready(call(*operands, options=options, transposed=False, layered=False))
