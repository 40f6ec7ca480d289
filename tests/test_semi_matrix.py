"""Building 2:4 matrices, their stored layout, and the ways back out."""

import copy
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FLOATS, assert_trees_equal, normal, pruned, random_mask, semi, wide

import jaxsparse
from jaxsparse import SemiSparse
from jaxsparse._src.formats.semi import layout

SHAPES = [
    (0, 0),
    (0, 3),
    (5, 0),
    (1, 1),
    (2, 3),
    (3, 2),
    (16, 8),
    (17, 5),
    (70, 1031),
    (2, 3, 22, 4),
    (0, 8, 2),
]


def test_the_layout_is_the_documented_one():
    column = np.array([1, 0, 0, 2, 0, 3, 4, 0, 5, 6], np.float32)[:, None]
    w = SemiSparse.from_dense(column)
    assert w.values.ravel().tolist() == [1, 2, 3, 4, 5, 6, 0, 0]
    assert (w.meta.dtype, w.meta.tolist()) == (np.uint16, [[0x449C]])
    assert (w.shape, w.ndim, w.nse, w.density, w.nbytes) == ((10, 1), 2, 6, 0.6, 34)
    assert repr(w) == "SemiSparse(float32[10,1], nse=6)"
    paths = [
        [jax.tree_util.keystr(p, simple=True, separator="/") for p, _ in jax.tree.leaves_with_path(m)]
        for m in (w, w.T)
    ]
    assert paths == [["values", "pattern/semi_meta"], ["values", "pattern/semi_t_meta"]]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("axis", [-2, -1])
def test_round_trip(shape, axis, strict):
    dense = pruned(shape) if axis == -2 else pruned(shape).mT
    w = SemiSparse.from_dense(dense, axis)
    w.validate()
    assert w.shape == dense.shape
    np.testing.assert_array_equal(w.to_dense(), dense)
    np.testing.assert_array_equal(w.mT.to_dense(), dense.mT)
    assert w.mT.values is w.values and w.mT.meta is w.meta


@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "int32", "complex64", "bool", "float8_e4m3fn"])
def test_every_dtype_round_trips(dtype, x64):
    dense = (pruned((22, 9)) * 5).astype(jnp.dtype(dtype))
    back = SemiSparse.from_dense(dense).to_dense()
    assert back.dtype == dense.dtype
    assert (np.asarray(back) == dense).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 1), (19, 7), (2, 130, 1036)], ids=str)
def test_the_kernels_convert_as_the_reference_does(dtype, shape, x64):
    dense = np.round(normal(shape) * 2).astype(jnp.dtype(dtype))  # many ties
    w = jaxsparse.prune(dense)
    assert_trees_equal([w.values, w.meta], jax.jit(layout.pack)(dense))
    assert_trees_equal(w.to_dense(), jax.jit(layout.expand, static_argnums=2)(w.values, w.meta, shape[-2]))
    other = normal(shape, dtype, seed=1)
    assert_trees_equal(w.pattern.gather(other), jax.jit(layout.gather)(other, w.meta))


@pytest.mark.parametrize("group", list(itertools.product([0.0, 1.0], repeat=4)), ids=str)
def test_all_sixteen_groups(group):
    dense = np.array(group, np.float32)[:, None]
    if sum(group) > 2:
        with pytest.raises(ValueError, match=f"column 0, rows 0-3 hold {int(sum(group))}"):
            SemiSparse.from_dense(dense)
    else:
        w = SemiSparse.from_dense(dense)
        w.validate()
        np.testing.assert_array_equal(w.to_dense(), dense)
        assert w.mask().sum() == 2


@pytest.mark.parametrize("dtype", FLOATS)
def test_negative_zero_is_zero_but_a_subnormal_or_nan_is_not(dtype, x64):
    tiny = jnp.finfo(dtype).smallest_subnormal
    dense = np.array([[-0.0], [-0.0], [tiny], [np.nan]], jnp.dtype(dtype))
    np.testing.assert_array_equal(wide(SemiSparse.from_dense(dense).to_dense()), wide(dense))
    dense[0] = 1
    with pytest.raises(ValueError, match="hold 3"):
        SemiSparse.from_dense(dense)


def test_the_error_names_the_first_bad_group():
    dense = pruned((3, 16, 20))
    dense[1, 8:12, 17:] = dense[2, :4, :4] = 1
    with pytest.raises(ValueError, match=r"column 17, rows 8-11 of matrix \[1\] hold 4.*jaxsparse.prune"):
        SemiSparse.from_dense(dense)
    with pytest.raises(ValueError, match=r"row 17, columns 8-11 of matrix \[1\]"):
        SemiSparse.from_dense(dense.mT, axis=-1)


def test_the_error_points_to_the_axis_that_fits():
    with pytest.raises(ValueError, match="pass axis=-1"):
        SemiSparse.from_dense(pruned((32, 32)).T)
    with pytest.raises(ValueError, match="pass axis=-2"):
        SemiSparse.from_dense(pruned((32, 32)), axis=1)


def test_traced_input_that_does_not_fit_gives_nan():
    dense = pruned((8, 3))
    dense[4:, 1] = 1
    product = lambda w: jnp.ones(8) @ SemiSparse.from_dense(w)
    assert np.isnan(jax.jit(product)(dense)).tolist() == [False, True, False]
    assert np.isnan(jax.jit(jax.grad(lambda w: product(w).sum()))(dense)).any()
    with pytest.raises(TypeError, match="int32 has no NaN"):
        jax.jit(SemiSparse.from_dense)(np.eye(4, dtype=np.int32))
    with pytest.raises(ValueError, match="column 1, rows 4-7"):  # a constant is known even inside jit
        jax.jit(lambda: product(dense))()


def test_a_mask_chooses_the_stored_positions():
    dense, mask = normal((2, 18, 5)), random_mask((18, 5))
    mask[:4, 0] = [False, False, False, True]
    dense[0, 3, 0] = 0
    w = SemiSparse.from_dense(dense, mask=mask)
    w.validate()
    np.testing.assert_array_equal(w.to_dense(), dense * mask)
    assert (np.asarray(w.mask()) >= mask).all()
    np.testing.assert_array_equal(
        SemiSparse.from_dense(dense.mT, -1, mask=mask.T).to_dense(), (dense * mask).mT
    )
    with pytest.raises(ValueError, match="at most 2 positions of the mask"):
        SemiSparse.from_dense(dense, mask=np.ones((18, 5), bool))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SemiSparse.from_dense(np.ones(4)), ValueError, "needs a matrix"),
        (lambda: SemiSparse.from_dense(np.zeros((4, 4, 4)), axis=0), ValueError, "one of the last two"),
        (
            lambda: SemiSparse.from_dense(np.zeros((4, 4)), mask=np.ones((4, 3))),
            ValueError,
            "must have the shape",
        ),
        (lambda: SemiSparse.from_dense(np.broadcast_to(0.0, (2**31, 4))), ValueError, r"below 2\^31"),
        (lambda: SemiSparse(np.ones((8, 2)), np.ones((1, 2))), TypeError, "use SemiSparse.from_dense"),
        (
            lambda: semi((16, 2))[0].with_values(np.ones((8, 3))),
            TypeError,
            r"needs values of shape \[..., 8, 2\]",
        ),
        (lambda: semi((3, 16, 2))[0].with_values(np.ones((2, 8, 2))), TypeError, "batch dimensions"),
        (lambda: semi((3, 16, 2))[0].T, ValueError, "Use .mT"),
        (lambda: semi((3, 16, 2))[0].to_scipy(), ValueError, "single matrix"),
        (lambda: np.asarray(semi((16, 2))[0]), TypeError, "to_dense"),
        (lambda: jax.jit(SemiSparse.validate)(semi((16, 2))[0]), TypeError, "outside jit"),
        (lambda: jaxsparse.prune(np.ones((4, 4)), "2-4"), ValueError, "must be"),
        (lambda: jaxsparse.prune(np.ones((4, 4)), "2:4", 0.9), ValueError, "drops half"),
        (lambda: jaxsparse.prune(np.ones((4, 4)), scores=np.ones((4, 2))), ValueError, "shaped like w"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("k", "word", "place"), [(16, 0x4544, "rows 8-11"), (16, 0x4441, "rows 0-3"), (7, 0x44C4, "rows 4-6")]
)
def test_validate_finds_a_corrupt_code(k, word, place):
    w, _ = semi((k, 3))
    corrupt = jax.tree.map(lambda leaf: leaf.at[0, 2].set(word) if leaf.dtype == np.uint16 else leaf, w)
    with pytest.raises(ValueError, match=f"corrupt at column 2, {place}"):
        corrupt.validate()


@pytest.mark.parametrize("shape", [(1, 2), (7, 3), (2, 21, 4)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_to_coo(shape, transposed):
    w, dense = semi(shape)
    w, dense = (w.mT, dense.mT) if transposed else (w, dense)
    rows, columns, values = map(np.asarray, jax.jit(SemiSparse.to_coo)(w))
    assert rows.shape == columns.shape == values.shape == (*shape[:-2], w.nse)
    back = np.zeros_like(dense)
    np.add.at(back, (*np.indices(rows.shape)[:-1], rows, columns), values)
    np.testing.assert_array_equal(back, dense)


def test_to_scipy_keeps_stored_zeros():
    w, dense = semi((22, 6), "bfloat16")
    scipy = w.T.to_scipy()
    assert (scipy.dtype, scipy.nnz) == (np.float32, w.nse)
    np.testing.assert_array_equal(scipy.toarray(), wide(dense.T))


def test_matrices_are_immutable_and_copyable():
    w = jaxsparse.prune(normal((9, 2))).T
    with pytest.raises(AttributeError):
        w.values = w.values
    assert_trees_equal(pickle.loads(pickle.dumps(w)), w)
    assert_trees_equal(copy.deepcopy(w), w)
    assert repr(jax.eval_shape(lambda: w)) == "SemiSparse(float32[2,9], nse=10, transposed)"
    assert "values=int" in repr(jax.tree.map(lambda leaf: 0, w))


@pytest.mark.parametrize("k", [1, 2, 3, 4, 39])
@pytest.mark.parametrize("by_scores", [False, True])
def test_prune_keeps_the_two_best_of_each_group(k, by_scores):
    dense = normal((2, k, 6))
    scores = np.round(normal((2, k, 6), seed=1)) - 5 if by_scores else abs(dense)
    expected = np.zeros_like(dense)
    for start in range(0, k, 4):
        best = start + np.argsort(-scores[:, start : start + 4], axis=1, kind="stable")[:, :2]
        np.put_along_axis(expected, best, np.take_along_axis(dense, best, 1), 1)
    w = jax.jit(jaxsparse.prune)(dense, scores=scores if by_scores else None)
    w.validate()
    np.testing.assert_array_equal(w.to_dense(), expected)
