"""Building block matrices, reading them back, and refusing bad ones."""

import dataclasses
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from flax import serialization
from helpers import assert_trees_close, assert_trees_equal, block, block_mask, blocky, normal, wide

import jaxsparse
from jaxsparse import BlockSparse

SHAPES = [((12, 8), (4, 2)), ((13, 21), (3, 4)), ((5, 3), (8, 8)), ((9, 7), (1, 1)), ((2, 3, 17, 9), (2, 4))]
each_shape = pytest.mark.parametrize(("shape", "block_shape"), SHAPES, ids=str)


def test_the_stored_layout():
    grid = np.array([[0, 1, 0, 2], [0, 0, 0, 0], [3, 4, 0, 0]], np.float32)
    w = BlockSparse.from_dense(np.kron(grid, np.ones((2, 3), np.float32))[:5, :11], (2, 3), nblocks=5)
    leaves = {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(w)
    }
    assert leaves.pop("values")[:, 0].tolist() == [[1, 1, 1], [2, 2, 0], [3, 3, 3], [4, 4, 4], [0, 0, 0]]
    assert {name: leaf.tolist() for name, leaf in leaves.items()} == {
        "pattern/block_indices": [1, 3, 0, 1, 0],
        "pattern/block_indptr": [0, 2, 2, 4],
        "pattern/block_indices_t": [2, 0, 2, 0, 0],
        "pattern/block_indptr_t": [0, 1, 3, 3, 4],
        "pattern/block_order_t": [2, 0, 3, 1, 4],
    }
    assert all(leaf.dtype == jnp.int32 for leaf in leaves.values())
    assert (w.shape, w.nblocks, w.nse, w.density, w.nbytes) == ((5, 11), 5, 30, 5 / 12, 4 * (30 + 24))
    assert repr(w.T) == "BlockSparse(float32[11,5], 5 blocks of 3x2, transposed)"
    assert w.T.values is w.values and w.T.order_t is w.order_t


@each_shape
def test_from_dense_builds_what_numpy_does(shape, block_shape, x64, strict):
    expected, dense = block(shape, block_shape)
    expected = expected.with_values(jnp.nan_to_num(expected.values))
    build = lambda dense: BlockSparse.from_dense(dense, block_shape, expected.nblocks)
    assert_trees_equal(build(dense), expected)
    assert_trees_equal(jax.jit(build)(dense), expected)
    assert BlockSparse.from_dense(dense, block_shape).nblocks == expected.nblocks - 2


@each_shape
@pytest.mark.parametrize("transposed", [False, True])
def test_reading_back(shape, block_shape, transposed, strict):
    (w, dense), mask = block(shape, block_shape), block_mask(shape, block_shape)
    w, dense, mask = (w.mT, dense.mT, mask.mT) if transposed else (w, dense, mask)
    w.validate()
    np.testing.assert_array_equal(w.to_dense(), dense)
    np.testing.assert_array_equal(w.mask(), mask)
    entries = jax.jit(BlockSparse.to_coo)(w)
    for i in np.ndindex(shape[:-2]):
        rows, columns, values = (np.asarray(array[i]) for array in entries)
        assert len(values) == w.nse and mask[i][rows, columns].all()
        np.testing.assert_array_equal(
            scipy.sparse.coo_array((values, (rows, columns)), dense.shape[-2:]).toarray(), dense[i]
        )
    if w.ndim == 2:
        assert w.to_scipy().nnz == mask.sum()
        np.testing.assert_array_equal(w.to_scipy().toarray(), dense)
    for axis in None, -1, -2:
        assert_trees_close(w.sum(axis), dense.sum(axis))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float8_e4m3fn", "bfloat16", "complex64"])
def test_any_dtype_round_trips(dtype):
    dense = np.round(blocky((9, 10), (2, 3)) * 9).astype(jnp.dtype(dtype))
    w = BlockSparse.from_dense(dense, (2, 3))
    again = BlockSparse.from_bsr(w.values, w.indices, w.indptr, w.shape)
    assert w.dtype == again.dtype == dtype and (np.asarray(again.to_dense()) == dense).all()


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (0, 4, 4), (4, 4)], ids=str)
@pytest.mark.parametrize("nblocks", [None, 2])
def test_matrices_that_store_nothing(shape, nblocks):
    w = BlockSparse.from_dense(-np.zeros(shape, np.float32), (2, 3), nblocks)
    w.validate()
    assert (
        w.shape == w.to_dense().shape == shape
        and w.nblocks == (nblocks or min(1, *shape[-2:]))
        and not w.mask().any()
    )
    assert not (jnp.ones(shape[-2]) @ w).any() and not (2 * w).values.any() and not w.to_coo()[2].any()
    assert BlockSparse.from_bsr(w.values, w.indices, w.indptr, shape).shape == shape
    assert not jaxsparse.prune(np.ones(shape), (2, 3), 1).indptr.any()


def test_nan_and_subnormals_are_not_zero():
    dense = np.diag(np.array([np.nan, 0, 1e-40], np.float32))
    assert BlockSparse.from_dense(dense, (1, 1)).indices.tolist() == [0, 2]


def test_a_mask_of_entries_or_of_blocks():
    dense, mask = normal((2, 6, 6)), np.eye(6, dtype=bool)
    w = jax.jit(lambda dense: BlockSparse.from_dense(dense, (2, 2), mask=mask))(dense)
    assert w.nblocks == 3
    np.testing.assert_array_equal(w.to_dense(), dense * mask)
    whole = BlockSparse.from_dense(dense, (2, 2), mask=np.eye(3))
    np.testing.assert_array_equal(whole.to_dense(), dense * np.kron(np.eye(3), np.ones((2, 2))))


def test_too_few_blocks_raise_or_give_nan():
    dense = np.stack([np.diag([1, 0, 1, 0, 0, 0]), np.eye(6)]).astype(np.float32)
    build = lambda dense: BlockSparse.from_dense(dense, (2, 2), 2)
    with pytest.raises(
        ValueError, match=r"nblocks is 2.* 3 blocks of matrix \[1\].*block \(2, 2\) is the first"
    ):
        build(dense)
    y = jnp.ones(6) @ jax.jit(build)(dense)
    assert np.isnan(y).any(1).tolist() == [False, True]
    with pytest.raises(TypeError, match="int8 has no NaN"):
        jax.jit(build)(dense.astype(np.int8))
    with pytest.raises(TypeError, match="Pass nblocks"):
        jax.jit(lambda dense: BlockSparse.from_dense(dense, (2, 2)))(dense)
    with pytest.raises(ValueError, match="nblocks=0"):
        jax.jit(lambda dense: BlockSparse.from_dense(dense, (2, 2), 0))(dense)


@pytest.mark.parametrize("traced", [False, True])
def test_from_bsr_sorts_adds_and_ignores_padding(traced, strict):
    values, indices, indptr = normal((2, 7, 2, 3)), np.array([2, 0, 2, 1, 0, 99, -5]), np.array([0, 3, 3, 5])
    values[:, 5:], values[:, 3] = np.nan, -0.0
    build = lambda *arrays: BlockSparse.from_bsr(*arrays, (5, 8))
    w = (jax.jit(build) if traced else build)(values, indices, indptr)
    w.validate()
    assert w.nblocks == (7 if traced else 6) and w.indices[:4].tolist() == [0, 2, 0, 1]
    assert np.signbit(w.values[:, 3, 0]).all() and not w.values[:, 3, 1].any()
    for i in range(2):
        expected = scipy.sparse.bsr_array((values[i, :5], indices[:5], indptr), (6, 9)).toarray()[:5, :8]
        np.testing.assert_array_equal(w.to_dense()[i], expected)
    gradient = jax.grad(lambda values: build(values, indices, indptr).to_dense().sum())(values)
    assert gradient[0].sum((1, 2)).tolist() == [4, 6, 4, 3, 3, 0, 0]


@pytest.mark.parametrize(
    ("indices", "indptr", "message"),
    [
        ([0, 3, 1], [0, 1, 3], r"indices\[1\], in block row 1, is 3, but there are 3 block columns"),
        ([0, 1, -1], [0, 3, 3], r"indices\[2\], in block row 0, is -1"),
        ([0, 1, 2**32], [0, 1, 3], r"indices\[2\].* is 4294967296"),
        ([0, 1, 2], [0, 2, 1], r"never fall, but indptr\[2\] is 1, after 2"),
        ([0, 1, 2], [0, 2, 0], "never fall"),
        ([0, 1, 2], [0, 2, 4], r"must not pass the 3 indices, but indptr\[2\] is 4"),
        ([0, 1, 2], [1, 2, 3], "must start at 0"),
    ],
)
def test_bad_indices_raise_or_give_nan(indices, indptr, message, x64):
    build = lambda indices, indptr: BlockSparse.from_bsr(jnp.ones((3, 2, 2)), indices, indptr, (4, 6))
    with pytest.raises(ValueError, match=message):
        build(indices, indptr)
    w = jax.jit(jax.vmap(build))(np.array([[0, 1, 2], indices]), np.array([[0, 1, 3], indptr]))
    assert np.isnan(w @ jnp.ones(6)).any(1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: BlockSparse.from_dense(np.ones((4, 4)), 2), TypeError, "block_shape must be two integers"),
        (lambda: BlockSparse.from_dense(np.ones((4, 4)), (2, 0)), ValueError, "between 1 and"),
        (lambda: BlockSparse.from_dense(np.ones((4, 4)), (2, 2), -1), ValueError, "nblocks cannot be -1"),
        (lambda: BlockSparse.from_dense(np.ones((4, 4)), (2, 2), 4.0), TypeError, "static integer"),
        (lambda: BlockSparse.from_dense(np.ones((4, 4)), (2, 2), 2**29), ValueError, r"fewer than 2\^31"),
        (lambda: BlockSparse.from_dense(np.ones((4, 4)), (2**20, 2**20)), ValueError, r"fewer than 2\^31"),
        (
            lambda: BlockSparse.from_dense(np.ones((4, 4)), (2, 2), mask=np.ones((3, 3))),
            ValueError,
            "or of its grid",
        ),
        (
            lambda: BlockSparse.from_bsr(np.ones((1, 2, 2)), [0.0], [0, 1], (2, 2)),
            TypeError,
            "must be integers",
        ),
        (lambda: BlockSparse.from_bsr(np.ones((2, 2, 2)), [0], [0, 1], (2, 2)), ValueError, "needs values"),
        (
            lambda: BlockSparse.from_bsr(np.ones((1, 2, 2)), [0], [0, 1], (4, 2)),
            ValueError,
            "needs 3 entries",
        ),
        (lambda: jaxsparse.prune(np.ones((4, 4)), (2, 2)), ValueError, "amount is the fraction dropped"),
        (lambda: jaxsparse.prune(np.ones((4, 4)), (2, 2), 1.5), ValueError, "cannot be 1.5"),
        (
            lambda: jnp.ones(8) @ jax.tree.map(jnp.float32, block((8, 8))[0]),
            TypeError,
            "indices must be int32",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("leaf", "at", "value", "message"),
    [
        ("indices", 0, 7, r"indices\[0\], in block row 0, is 7"),
        ("indices", 1, 0, "must rise"),
        ("indptr", 1, 9, "must never fall"),
        ("order_t", 1, 0, r"order_t\[1\] disagrees"),
        ("indices_t", 0, 1, r"indices_t\[0\] disagrees"),
        ("indptr_t", 1, 0, r"indptr_t\[1\] disagrees"),
    ],
)
def test_validate_names_the_fault(leaf, at, value, message):
    w = BlockSparse.from_dense(np.ones((4, 4)), (2, 2))
    pattern = dataclasses.replace(w.pattern, **{leaf: getattr(w, leaf).at[at].set(value)})
    with pytest.raises(ValueError, match=message):
        BlockSparse(w.values, pattern).validate()


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
@pytest.mark.parametrize("amount", [0, 0.35, 0.9])
def test_prune_keeps_the_blocks_of_largest_norm(amount, size, strict):
    dense = normal((2, 11, 14)) * np.float32(size)
    w = jax.jit(lambda dense: jaxsparse.prune(dense, (3, 4), amount))(dense)
    norms = (np.pad(wide(dense), ((0, 0), (0, 1), (0, 2))).reshape(2, 4, 3, 4, 4) ** 2).sum((2, 4))
    count = round((1 - amount) * 16)
    kept = norms >= np.sort(norms.reshape(2, 16))[:, -count, None, None]
    assert w.nblocks == count
    np.testing.assert_array_equal(w.to_dense(), dense * kept.repeat(3, 1).repeat(4, 2)[:, :11, :14])


def test_prune_by_scores_with_ties_and_nan():
    scores = np.array([[-9, 1, 0, 0, 0, 0, np.nan, 0]], np.float32)
    assert jaxsparse.prune(np.ones((1, 8)), (1, 2), 0.5, scores=scores).indices.tolist() == [1, 3]


def test_stack_pads_unequal_counts():
    dense = [blocky((10, 9), (2, 2), density=density) for density in (0.1, 0.9)]
    matrices = [BlockSparse.from_dense(array, (2, 2)) for array in dense]
    stacked = jaxsparse.stack(matrices)
    stacked.validate()
    assert matrices[0].nblocks < stacked.nblocks == matrices[1].nblocks
    assert_trees_equal(stacked, BlockSparse.from_dense(np.stack(dense), (2, 2)))
    with pytest.raises(ValueError, match="one format, orientation and shape"):
        jaxsparse.stack([matrices[0], BlockSparse.from_dense(dense[0], (2, 1))])


@pytest.mark.parametrize("shape", [(), (9,), (10, 1), (10, 9), (3, 1, 1, 9)], ids=str)
def test_scaling_never_touches_padding(shape, strict):
    (w, dense), scale = block((2, 10, 9)), normal(shape)
    assert_trees_close((w * scale).to_dense(), dense * scale)
    assert_trees_close((w.mT / np.atleast_2d(scale).mT).to_dense(), (dense / scale).mT)
    assert np.isfinite(jax.grad(lambda scale: (w / scale).to_dense().sum())(scale)).all()


def test_operators_need_one_pattern():
    a, b = (BlockSparse.from_dense(np.array([row], np.float32), (1, 1)) for row in ([1, 1, 0], [1, 0, 1]))
    assert jax.jit(operator.add)(a, a).to_dense().tolist() == [[2, 2, 0]]
    with pytest.raises(ValueError, match=r"differ at block \(1, 0\)"):
        a.T + b.T
    assert np.isnan(jax.jit(operator.add)(a, b).values).all()
    with pytest.raises(ValueError, match="differ in size"):
        a + BlockSparse.from_dense(np.ones((1, 3)), (1, 1))


def test_flax_serialization_knows_the_format_and_orientation():
    w = BlockSparse.from_dense(blocky((8, 8), (2, 2)), (2, 2))
    assert_trees_equal(serialization.from_bytes(w, serialization.to_bytes(w)), w)
    for other in w.T, jaxsparse.prune(jnp.ones((8, 8))):
        with pytest.raises(ValueError, match="but the target needs"):
            serialization.from_bytes(other, serialization.to_bytes(w))
