"""Which format a dense weight with zeros gets."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import as_dense, assert_same_bits, blocky, normal, pruned, random_mask, wide

from jaxsparse import CSR, Bitmap, BlockSparse, SemiSparse
from jaxsparse._src.core.host_arrays import host_transpose
from jaxsparse._src.ops.choose import compress


def detected(dense):
    matrix = compress(np.ascontiguousarray(dense))
    if matrix is not None:
        matrix.validate()
        assert matrix.dtype == dense.dtype and matrix.nbytes < dense.nbytes
        np.testing.assert_array_equal(wide(as_dense(matrix)), wide(dense))
    return matrix


def chance(shape, share):
    return np.random.default_rng(shape).random(shape) < share


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "int8", "float8_e4m3fn"])
@pytest.mark.parametrize("shape", [(1, 16), (65, 131), (2100, 1030)])
def test_2_4_has_the_leaves_that_from_dense_gives(shape, dtype, x64):
    dense = (9 * normal(shape) * (random_mask(shape[::-1]).T & chance(shape, 0.8))).astype(jnp.dtype(dtype))
    assert_same_bits(detected(dense), SemiSparse.from_dense(dense, axis=-1))  # whose zeros have either sign


def test_one_full_group_at_the_very_end_is_seen():
    dense = pruned((1024, 2100), "bfloat16").T.copy()
    dense[-1, -3:] = np.nan, 1e-40, -np.inf
    assert isinstance(detected(dense), Bitmap)


@pytest.mark.parametrize("sides", [(16, 16), (4, 4), (64, 32), (1, 32), (32, 1), (24, 10), (128, 128)])
@pytest.mark.parametrize("shape", [(1536, 1920), (1001, 1003)])
def test_the_size_of_blocks_is_found(shape, sides):
    matrix = detected(blocky(shape, sides, "bfloat16", 0.1))
    assert isinstance(matrix, BlockSparse) and matrix.block_shape == sides


def test_zeros_inside_blocks_do_not_hide_them():
    dense = blocky((512, 768), (32, 32), "float16", 0.15)
    for inside in chance(dense.shape, 0.9), random_mask((768, 512)).T:
        assert detected(dense * inside).block_shape == (32, 32)


@pytest.mark.parametrize(
    ("dtype", "density", "cls"),
    [
        ("bfloat16", 0.72, None),
        ("bfloat16", 0.7, Bitmap),
        ("float32", 0.45, Bitmap),
        ("bfloat16", 0.06, Bitmap),
        ("bfloat16", 0.05, CSR),
        ("float32", 0.001, CSR),
    ],
)
def test_scattered_entries_become_a_bitmap_until_csr_wins(dtype, density, cls):
    dense = normal((1100, 2000), dtype) * chance((1100, 2000), density)
    assert isinstance(detected(dense), cls or type(None))


def test_2_4_stays_2_4_though_a_bitmap_would_be_somewhat_smaller():
    dense = pruned((512, 256), "bfloat16").T
    assert isinstance(detected(dense * chance(dense.shape, 0.47)), SemiSparse)
    assert isinstance(detected(dense * chance(dense.shape, 0.3)), Bitmap)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "int8", "float8_e4m3fn"])
@pytest.mark.parametrize("shape", [(3, 70), (65, 131), (2100, 1030)])
def test_a_bitmap_has_the_leaves_that_from_dense_gives(shape, dtype, x64):
    dense = (9 * normal(shape) * chance(shape, 0.6)).astype(jnp.dtype(dtype))
    assert_same_bits(detected(dense), Bitmap.from_dense(dense, axis=-1))


def test_an_embedding_with_unused_rows_stays_dense():
    dense = normal((4096, 256))
    dense[-256:] = 0
    assert detected(dense) is None


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (65, 129), (3000, 700)])
def test_turning(shape, dtype):
    matrix = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
    np.testing.assert_array_equal(host_transpose(matrix, shape[1] + 2), np.pad(matrix.T, [(0, 2), (0, 0)]))
