"""Building CSR and CSC matrices, and what they say of bad input."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from flax import serialization
from helpers import assert_trees_close, assert_trees_equal, csr, normal, scattered_mask
from jax.test_util import check_grads

import jaxsparse
from jaxsparse import CSC, CSR
from jaxsparse._src.core.format import wrap

each_class = pytest.mark.parametrize("cls", [CSR, CSC])
SHAPE = (13, 9)


def in_scipy(cls, *args, **kwargs):
    return (scipy.sparse.csr_array if cls is CSR else scipy.sparse.csc_array)(*args, **kwargs)


def edges(count=70, seed=0):
    """Unsorted, with repeats and zeros."""
    rng = np.random.default_rng(seed)
    return *(rng.integers(size, size=count) for size in SHAPE), np.round(normal((count,), seed=seed) * 2)


def assert_leaves(matrix, theirs):
    matrix.validate()
    np.testing.assert_array_equal(matrix.indptr, theirs.indptr)
    np.testing.assert_array_equal(matrix.indices[: theirs.nnz], theirs.indices)
    np.testing.assert_array_equal(matrix.values[: theirs.nnz], theirs.data)
    assert not matrix.values[theirs.nnz :].any() and not matrix.indices[theirs.nnz :].any()


@each_class
def test_from_dense_has_the_leaves_of_scipy(cls):
    dense = csr(SHAPE)[1]
    w, theirs = cls.from_dense(dense), in_scipy(cls, dense)
    assert_leaves(w, theirs)
    assert_leaves(jax.jit(lambda dense: cls.from_dense(dense, theirs.nnz + 5))(dense), theirs)
    assert (w.nse, w.nbytes) == (theirs.nnz, 8 * theirs.nnz + 4 * len(theirs.indptr))
    assert repr(w) == f"{cls.__name__}(float32[13,9], nse={theirs.nnz})"
    assert {type(w), type(w.T)} == {CSR, CSC} and w.T.indices is w.indices
    assert type(w.to_scipy()) is type(theirs) and (w.to_scipy() != theirs).nnz == 0


@each_class
def test_a_mask_stores_zeros_and_drops_the_rest(cls):
    dense, mask = np.round(normal((2, *SHAPE))), scattered_mask(SHAPE)
    w = jax.jit(lambda dense: cls.from_dense(dense, mask=mask))(dense)
    assert w.nse == mask.sum() and (w.mask() == mask).all()
    assert_trees_equal(w.to_dense(), dense * mask)


def test_values_keep_their_bits():
    dense = np.array([[-0.0, 1e-42, np.inf], [0, np.nan, -1e-45]], np.float32)
    rows, columns = np.indices(dense.shape).reshape(2, -1)
    for w in CSC.from_dense(dense, mask=np.ones((2, 3))), CSR.from_coo(rows, columns, dense.ravel(), (2, 3)):
        assert np.asarray(w.to_dense()).tobytes() == dense.tobytes()
    assert CSR.from_dense(dense).nse == 4


@each_class
@pytest.mark.parametrize("traced", [False, True])
def test_edges_and_lines_are_sorted_and_added_up(cls, traced):
    rows, columns, values = edges()
    theirs = in_scipy(cls, (values, (rows, columns)), SHAPE)
    assert theirs.nnz < 70 and not theirs.data.all()
    lines, places = (rows, columns) if cls is CSR else (columns, rows)
    order = np.argsort(lines, kind="stable")
    indptr = np.searchsorted(lines[order], np.arange(len(theirs.indptr)))
    for build, arguments in [
        (cls.from_coo, (rows, columns, values)),
        (cls.from_arrays, (values[order], places[order], indptr)),
    ]:
        w = (jax.jit(build, static_argnums=3) if traced else build)(*arguments, SHAPE)
        assert w.nse == (70 if traced else theirs.nnz)
        assert_leaves(w, theirs)


@each_class
def test_batches_of_edges_with_counts(cls):
    rows, columns, _ = (np.stack(pair) for pair in zip(edges(), edges(seed=1), strict=True))
    values, counts = np.round(normal((2, 3, 70)) * 2), np.array([70, 20])
    rows[1, 20:], values[1, :, 20:] = -5, np.nan
    build = lambda rows, columns, values, count: cls.from_coo(rows, columns, values, SHAPE, count=count)
    for run in build, jax.jit(build), jax.vmap(build):
        w = run(rows, columns, values, counts)
        assert (w.shape, w.nse, w.pattern.batch_shape) == ((2, 3, *SHAPE), 70, (2,))
        for i, count in enumerate(counts):
            theirs = in_scipy(cls, (values[i, 2, :count], (rows[i, :count], columns[i, :count])), SHAPE)
            assert_leaves(cls(w.values[i, 2], jax.tree.map(lambda leaf, i=i: leaf[i], w.pattern)), theirs)


@each_class
@pytest.mark.parametrize("sum_duplicates", [False, True])
def test_the_order_leads_back_to_the_edges(cls, sum_duplicates):
    rows, columns, values = edges()
    w, order = cls.from_coo(rows, columns, values, SHAPE, sum_duplicates=sum_duplicates, return_order=True)
    w.validate()
    assert_trees_equal(w.to_dense(), scipy.sparse.coo_array((values, (rows, columns)), SHAPE).toarray())
    assert [at.tolist() for at in w.to_coo()[:2]] == [rows[order].tolist(), columns[order].tolist()]
    if sum_duplicates:
        assert set(order.tolist()) == set(np.unique(rows * 100 + columns, return_index=True)[1])
    else:
        assert w.values.tolist() == values[order].tolist() and sorted(order) == list(range(70))


def test_a_traced_edge_list_compiles_to_a_small_program():
    lists = [jax.ShapeDtypeStruct((10**6,), dtype) for dtype in ("int32", "int32", "float32")]
    build = jax.jit(lambda *lists: CSR.from_coo(*lists, (10**5, 10**5)).with_transpose())
    assert len(build.lower(*lists).as_text()) < 10**5


def test_edge_values_differentiate_and_padding_gets_nothing(x64):
    rows, columns, values = edges()
    fn = jax.jit(
        lambda values, count: CSR.from_coo(rows, columns, values, SHAPE, count=count) @ normal((9, 2))
    )
    check_grads(lambda values: fn(values, 50), (values.astype(float),), order=2)
    by_values = jax.grad(lambda values: fn(values, 50).sum())(np.where(np.arange(70) < 50, values, np.nan))
    assert by_values[:50].all() and not by_values[50:].any()


@pytest.mark.parametrize(
    ("dtype", "expected"), [("bool", 1), ("int8", 600 % 256), ("bfloat16", 600), ("complex64", 600)]
)
def test_repeats_of_other_dtypes(dtype, expected):
    zeros = np.zeros(600, np.uint8)
    w = CSR.from_coo(zeros, zeros, np.ones(600, jnp.dtype(dtype)), (1, 1))
    assert w.dtype == dtype and w.values.tolist() == [expected]


def test_a_wide_matrix_allocates_nothing_by_column():
    w = CSR.from_coo([1, 1], np.array([2**31 - 2, 5]), [1.0, 2.0], (2, 2**31 - 1))
    assert [array.tolist() for array in w.to_coo()] == [[1, 1], [5, 2**31 - 2], [2.0, 1.0]]


ONES = np.ones(3, np.float32)
BAD_INDICES = [
    (CSR.from_coo, ([0, -1, 0], [0, 1, 2], ONES), r"rows\[1\] is -1, but there are 2 rows"),
    (CSC.from_coo, ([0, 1, 0], [0, 1, 3], ONES), r"cols\[2\] is 3, but there are 3 columns"),
    (CSR.from_coo, ([0, 1, 0], [0, 2**32 + 1, 0], ONES), r"cols\[1\] is 4294967297"),
    (CSR.from_arrays, (ONES, [0, 3, 1], [0, 1, 3]), r"indices\[1\], in row 1, is 3, but there are 3 columns"),
    (
        CSC.from_arrays,
        (ONES, [0, 1, -1], [0, 1, 2, 3]),
        r"indices\[2\], in column 2, is -1, but there are 2 rows",
    ),
    (CSR.from_arrays, (ONES, [0, 1, 2], [1, 1, 3]), r"must start at 0, but indptr\[0\] is 1"),
    (CSR.from_arrays, (ONES, [0, 1, 2], [0, 2, 0]), r"must never fall, but indptr\[2\] is 0"),
    (CSR.from_arrays, (ONES, [0, 1, 2], [0, 2, 4]), r"must not pass the 3 indices, but indptr\[2\] is 4"),
]


@pytest.mark.parametrize(("build", "arguments", "message"), BAD_INDICES)
def test_bad_indices_raise_or_give_nan(build, arguments, message):
    with pytest.raises(ValueError, match=message):
        build(*arguments, (2, 3))
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda: build(*arguments, (2, 3)))()
    with jax.enable_x64():
        w = jax.jit(build, static_argnums=3)(*map(np.array, arguments), (2, 3))
    w.validate()
    assert np.isnan(w @ ONES).any()


@pytest.mark.parametrize("count", [-1, 4])
def test_a_bad_count(count):
    build = lambda count, values=ONES: CSR.from_coo([0, 1, 1], [0, 1, 2], values, (2, 3), count=count)
    with pytest.raises(ValueError, match=f"count is {count}, but there are 3 edges"):
        build(count)
    assert np.isnan(jax.vmap(build)(np.array([2, count])).sum((1, 2))).tolist() == [False, True]
    with pytest.raises(ValueError, match="did not fit"):
        jax.jit(build)(count, ONES.astype(int)).validate()


@each_class
def test_too_little_room(cls):
    dense = np.stack([np.eye(3, 4), np.eye(3, 4) + np.eye(3, 4, 2)])
    first = r"\(2, 2\)" if cls is CSR else r"\(1, 3\)"
    with pytest.raises(
        ValueError, match=rf"nse is 4, but there are 5 entries of matrix \[1\].*entry {first}"
    ):
        cls.from_dense(dense, 4)
    assert np.isnan(jax.jit(lambda w: cls.from_dense(w, 4).sum((1, 2)))(dense)).tolist() == [False, True]
    with pytest.raises(TypeError, match="Pass nse"):
        jax.jit(cls.from_dense)(dense)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: CSR.from_coo([0], [0], [1.0], (2**31, 2)), ValueError, "2\\^31"),
        (lambda: CSR.from_dense(np.eye(2), 2**31), ValueError, "2\\^31"),
        (lambda: CSR.from_coo(*[np.broadcast_to(0, 2**31)] * 3, (2, 2)), ValueError, "2\\^31"),
        (lambda: CSR.from_coo([0.0], [0], [1.0], (2, 2)), TypeError, "rows must be integers"),
        (lambda: CSR.from_coo([0, 1], [0], [1.0], (2, 2)), ValueError, "one index for each value"),
        (lambda: CSR.from_coo(0, 0, 1.0, (2, 2)), ValueError, "one index for each value"),
        (lambda: CSR.from_coo([0], [0], [1.0], 2), TypeError, "shape must be two integers"),
        (lambda: CSC.from_arrays([1.0], [0], [0, 1, 1], (2, 3)), ValueError, r"indptr of shape \(4,\)"),
        (lambda: CSR.from_dense(np.eye(2), mask=np.ones(2)), ValueError, "the mask"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_cached_transpose():
    w, dense = csr(SHAPE)
    both, theirs = w.with_transpose(), scipy.sparse.csc_array(dense)
    both.validate()
    assert both.indptr_t.tolist() == theirs.indptr.tolist()
    assert both.indices_t[:-2].tolist() == theirs.indices.tolist()
    assert both.values[both.order_t[:-2]].tolist() == theirs.data.tolist()
    product = jax.jit(lambda w: jaxsparse.matmul(w.T, jnp.ones(13), backend="native"))
    text = lambda w: product.lower(w).as_text().replace("_sorted", "")
    assert "sort" in text(w) and "sort" not in text(both)
    assert_trees_close((both + w - both * 3).to_dense(), -dense)
    other = CSR.from_dense(dense.round()).with_transpose()
    for stacked in jaxsparse.stack([both, other]), jaxsparse.stack([w, other]):
        stacked.validate()
        assert_trees_close(jnp.ones(13) @ stacked, np.stack([dense, dense.round()]).sum(1))
    corrupt = wrap(w.values, dataclasses.replace(both.pattern, order_t=both.order_t.at[4].add(1)))
    with pytest.raises(ValueError, match=r"order_t\[4\] disagrees"):
        corrupt.validate()


def test_patterns_that_differ_or_are_corrupt():
    a, b = CSC.from_dense(np.eye(2, 3)), CSC.from_dense(np.array([[1.0, 0, 0], [0, 0, 1]]))
    with pytest.raises(ValueError, match=r"differ at entry \(1, 1\)"):
        a / b
    unsorted = dataclasses.replace(a.pattern, indices=np.int32([1, 0]), indptr=np.int32([0, 2, 2, 2]))
    with pytest.raises(
        ValueError, match=r"indices\[1\], in column 0, is 0, but the indices of a column must never fall"
    ):
        wrap(a.values, unsorted).validate()
    with pytest.raises(TypeError, match="indices must be int32"):
        jnp.ones(2) @ jax.tree.map(lambda leaf: leaf.astype("float32"), a)


@pytest.mark.parametrize("transposed", [False, True])
def test_methods_agree_with_dense(transposed, strict):
    w, dense = csr((2, *SHAPE))
    w, dense = (w.mT, dense.mT) if transposed else (w, dense)
    for axis in None, -1, (0, 1):
        assert_trees_equal(w.map(jnp.round).sum(axis), dense.round().sum(axis))
    for scale in normal((dense.shape[1], 1)), normal(dense.shape[2:]), normal(dense.shape):
        assert_trees_close((w * scale).to_dense(), dense * np.broadcast_to(scale, dense.shape))
    assert_trees_equal(type(w).from_coo(*jax.jit(type(w).to_coo)(w), w.shape).mask(), dense != 0)


def test_a_checkpoint_knows_its_orientation():
    w = CSR.from_dense(csr((5, 5))[1])
    assert_trees_equal(serialization.from_bytes(w, serialization.to_bytes(w)), w)
    with pytest.raises(ValueError, match="csr_t_indices"):
        serialization.from_bytes(w.T, serialization.to_bytes(w))


@pytest.mark.parametrize("amount", [0, 0.37, 1])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8"])
def test_prune_keeps_the_largest_and_the_earlier_of_a_tie(amount, dtype):
    dense = np.round(normal((2, *SHAPE)) * 2)
    for scores in None, normal((2, *SHAPE), seed=1).round().astype(jnp.dtype(dtype)):
        w = jaxsparse.prune(dense.astype(jnp.dtype(dtype)), "unstructured", amount, scores=scores)
        ranked = abs(dense) if scores is None else scores.astype(np.float32)
        kept = np.argsort(np.argsort(-ranked.reshape(2, -1), kind="stable")) < round((1 - amount) * 117)
        assert type(w) is CSC and w.nse == max(1, kept[0].sum()) and (w.mask().reshape(2, -1) == kept).all()
        assert (w.to_dense().astype("float32") == dense * w.mask()).all()


def test_prune_keeps_nan():
    for scores in None, np.array([[-np.nan, np.inf, 0]]):
        assert (
            jaxsparse.prune(np.array([[np.nan, 9, 1]]), "unstructured", 2 / 3, scores=scores).indptr[1] == 1
        )
