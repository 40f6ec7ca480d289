"""Sums, products, selections and joins of CSR and CSC matrices, beside the same on dense arrays."""

import itertools
import operator
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from formats import VARIANTS
from helpers import (
    assert_trees_close,
    assert_trees_equal,
    bitmap,
    block,
    compilations,
    csr,
    multigraph,
    normal,
    semi,
)
from jax.experimental import checkify, sparse
from jax.sharding import PartitionSpec as P
from meshes import KINDS, mesh_of, run

import jaxsparse
from jaxsparse import CSC, CSR

SHAPE = 7, 9
ROWS, COLUMNS = np.array([5, -1, 0, 5]), np.array([8, 8, -9, 2])


def dense_of(result):
    return result.to_dense() if isinstance(result, jaxsparse.SparseMatrix) else result


def dense_block_diag(a, b):
    return jnp.block([[a, jnp.zeros_like(b)], [jnp.zeros_like(a), b]])


# Each takes two matrices. Where there is a second function, that is for their dense arrays.
OPERATIONS = {
    "a + b": [operator.add],
    "a - b": [operator.sub],
    "a * b": [operator.mul],
    "a * a - a": [lambda a, b: a * a - a],
    "abs and power": [lambda a, b: abs(a) ** 3 + b**2],
    "a @ b.T": [lambda a, b: jaxsparse.matmul(a, b.mT, nse=49), lambda a, b: a @ b.mT],
    "slices": [lambda a, b: a[..., 5:0:-2, 1:8:3]],
    "empty slices": [lambda a, b: a[..., 3:3, -20::-1]],
    "rows": [lambda a, b: a[..., ROWS, :]],
    "columns": [lambda a, b: a[..., COLUMNS]],
    "a mask": [lambda a, b: a[..., 2:, np.arange(9) % 4 < 2]],
    "outer": [lambda a, b: a[..., ROWS[:, None], COLUMNS]],
    "positions": [
        lambda a, b: a[..., ROWS, COLUMNS] + a[..., 5, :4] + a[..., 3:, -1] + a[..., 0, 0][..., None]
    ],
    "triangles": [
        lambda a, b: jaxsparse.add(jaxsparse.tril(a, -1), jaxsparse.triu(b, 2), nse=63),
        lambda a, b: jnp.tril(a, -1) + jnp.triu(b, 2),
    ],
    "concatenate": [
        lambda a, b: jaxsparse.concatenate(
            [jaxsparse.concatenate([a, b], -2), jaxsparse.concatenate([b, b], -2)], -1
        ),
        lambda a, b: jnp.block([[a, b], [b, b]]),
    ],
    "block_diag": [lambda a, b: jaxsparse.block_diag([a, b]), dense_block_diag],
    "diagonals": [
        lambda a, b: jnp.concatenate([a.diagonal(k) for k in (0, 4, -2, 9)], -1),
        lambda a, b: jnp.concatenate([a.diagonal(k, -2, -1) for k in (0, 4, -2, 9)], -1),
    ],
    "reductions": [lambda a, b: a.max(-1, keepdims=True) + a.min(-2, keepdims=True) * b.mean() + b.max()],
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("classes", list(itertools.product([CSR, CSC], repeat=2)), ids=str)
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_operations_and_their_gradients_agree_with_dense(name, classes, batch):
    ours, theirs = OPERATIONS[name][0], OPERATIONS[name][-1]
    a, b = multigraph(classes[0], (*batch, *SHAPE), 30), multigraph(classes[1], SHAPE, 21, seed=1)

    def with_gradients(fn):
        def compute(values, a, b):
            result = dense_of(fn(a.with_values(values[0]), b.with_values(values[1])))
            return (result * normal(result.shape)).sum(), result

        return jax.grad(compute, has_aux=True)

    def on_dense(a, b):
        return theirs(*jnp.broadcast_arrays(a.to_dense(), b.to_dense()))

    values = a.values, b.values
    expected = jax.jit(with_gradients(on_dense))(values, a, b)
    result = ours(a, b)
    assert_trees_close(dense_of(result), expected[1])
    if isinstance(result, jaxsparse.SparseMatrix):
        result.validate()
        assert type(result) is classes[0]
    assert_trees_close(jax.jit(with_gradients(ours))(values, a, b), expected)
    assert_trees_close(jax.jit(lambda values: with_gradients(ours)(values, a, b))(values), expected)


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name not in ("reductions", "a * a - a")])
@pytest.mark.parametrize("dtype", ["int8", "uint32", "bfloat16", "complex64"])
def test_operations_under_vmap_in_other_dtypes(name, dtype):
    ours, theirs = OPERATIONS[name][0], OPERATIONS[name][-1]
    a, b = (multigraph(CSR, (2, *SHAPE), edges, seed=edges).map(jnp.sign).astype(dtype) for edges in (30, 21))
    wide = [m.to_dense().astype("int32" if (dtype, name) == ("int8", "a @ b.T") else dtype) for m in (a, b)]
    expected = theirs(*wide)
    assert_trees_equal(dense_of(jax.jit(jax.vmap(ours))(a, b)), expected)
    assert_trees_equal(dense_of(ours(a[1], b[1])), expected[1])


@pytest.mark.parametrize("dtype", [bool, np.int32])
def test_a_traced_sum_that_cannot_hold_nan_has_room_for_the_union(dtype):
    a, b = (CSR.from_coo(*places, 1, (3, 3)).astype(dtype) for places in (([0, 1], [1, 2]), ([1, 2], [0, 1])))
    assert_trees_equal(jax.jit(lambda a, b: (a + b).to_dense())(a, b), a.to_dense() + b.to_dense())


@pytest.mark.parametrize("traced", [False, True])
def test_booleans_add_and_multiply_as_or_and_and(traced):
    a, b = (multigraph(CSR, (9, 9), 25, seed=seed).map(lambda v: v > -0.5) for seed in (0, 1))
    fn = lambda a, b: [
        jaxsparse.add(a, b, nse=60),
        a * b,
        jaxsparse.matmul(a, b, nse=81),
        a.max(0),
        a.diagonal(),
    ]
    x, y = a.to_dense(), b.to_dense()
    results = (jax.jit(fn) if traced else fn)(a, b)
    assert_trees_equal(list(map(dense_of, results)), [x | y, x & y, x @ y, x.any(0), x.diagonal()])


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 3)], ids=str)
@pytest.mark.parametrize("traced", [False, True])
def test_matrices_with_no_entries(shape, traced):
    a = CSR.from_coo([], [], np.zeros(0, np.float32), shape)
    fn = lambda a: [
        a + a.T.T,
        a * a,
        jaxsparse.matmul(a, a.T, nse=2),
        a[::-1, 1:],
        jaxsparse.tril(a),
        a.diagonal(),
    ]
    x = np.zeros(shape, np.float32)
    results = (jax.jit(fn) if traced else fn)(a)
    assert_trees_equal(list(map(dense_of, results)), [x, x, x @ x.T, x[:, 1:], x, x.diagonal()])


def test_concrete_results_have_the_capacity_that_scipy_gives():
    x, y = (scipy.sparse.random_array((300, 300), density=0.02, rng=seed, format="csr") for seed in (0, 1))
    a, b = jaxsparse.asarray(x, nse=5000), jaxsparse.asarray(y)
    for fn in (
        operator.add,
        operator.mul,
        operator.matmul,
        lambda a, b: a[[4, 4, 299]][:, 7:],
        lambda a, b: b.T @ a,
    ):
        result, expected = fn(a, b), fn(x, y)
        assert result.nse == result.nnz == expected.nnz
        np.testing.assert_allclose(result.to_dense(), expected.toarray(), 1e-5)
    assert (a - jaxsparse.asarray(x)).nnz == x.nnz  # the pattern does not depend on the values


def test_a_traced_product_takes_many_more_terms_than_it_has_results():
    x, y = normal((3, 70)), normal((70, 1500), seed=1) * (np.arange(70) % 9 > 0)[:, None].astype(np.float32)
    product = lambda u, v, a, b: jaxsparse.matmul(a.with_values(u), b.with_values(v), nse=4500).to_dense()
    a, b = CSR.from_dense(x), CSR.from_dense(y)
    assert_trees_close(jax.jit(product)(a.values, b.values, a, b), x @ y, 1e-4)
    second = lambda fn: jax.jit(jax.grad(lambda u: jax.grad(lambda v: (fn(u, v) ** 2).sum())(b.values).sum()))
    on_dense = lambda u, v: a.with_values(u).to_dense() @ b.with_values(v).to_dense()
    assert_trees_close(second(lambda u, v: product(u, v, a, b))(a.values), second(on_dense)(a.values), 1e-3)


def test_a_graph_is_normalised_under_jit_with_no_nse():
    @jax.jit
    def normalised(a):
        a = a + jaxsparse.eye(9)
        scale = jaxsparse.diags(a.sum(1) ** -0.5)
        return scale @ a @ scale

    a = abs(multigraph(CSR, (9, 9), 25))
    loops = a.to_dense() + np.eye(9)
    assert_trees_close(normalised(a).to_dense(), loops / np.sqrt(np.outer(loops.sum(1), loops.sum(1))))
    with pytest.raises(TypeError, match=r"matmul\(a, b, nse="):
        jax.jit(operator.matmul)(a, a)


@pytest.mark.parametrize("cached", [False, True])
def test_traced_operands_of_one_capacity_keep_it(cached):
    a, b = (jaxsparse.asarray(jaxsparse.eye(4, k=k), nse=7) for k in (0, 1))
    a = a.with_transpose() if cached else a
    total = jax.lax.scan(lambda carry, step: (carry - step, None), a, jaxsparse.stack([b, a]))[0]
    assert_trees_equal(jnp.eye(4) @ total, -b.to_dense())
    assert np.isnan(jax.jit(operator.add)(total, jaxsparse.asarray(b.T, "csr", nse=7)).to_dense()).all()
    edges, same = multigraph(CSR, SHAPE, 30), multigraph(CSR, SHAPE, 30)
    assert_trees_equal(jax.jit(operator.add)(edges, same), 2 * edges)  # whose repeats stay apart


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, nse: jaxsparse.add(a, a.T, nse=nse),
        lambda a, nse: jaxsparse.matmul(a, a, nse=nse),
        lambda a, nse: jaxsparse.take(a, ROWS, 0, nse=nse),
        lambda a, nse: jaxsparse.take(a, ROWS, 1, nse=nse),
    ],
)
def test_too_small_an_nse_raises_or_gives_nan(fn):
    a = jaxsparse.asarray(multigraph(CSR, (9, 9), 25).to_dense())
    expected, jitted = fn(a, None), jax.jit(fn, static_argnums=1)
    assert_trees_close(jitted(a, expected.nse), expected)
    assert fn(a, 99).nse == 99
    with pytest.raises(ValueError, match=f"but there are {expected.nse} entries"):
        fn(a, expected.nse - 1)
    for nse in 0, expected.nse - 1:
        assert np.isnan(jitted(a, nse).to_dense()).all()


@pytest.mark.parametrize("axis", [0, 1])
def test_traced_indices(axis):
    a = multigraph(CSR, (9, 9), 25)
    take = jax.jit(jax.vmap(lambda rows: jaxsparse.take(a, rows, axis, nse=40).to_dense()))
    good, *bad = take(np.array([[3, -9, 3], [3, 9, 0], [-10, 0, 0]]))
    assert_trees_close(good, jnp.take(a.to_dense(), np.array([3, 0, 3]), axis))
    assert np.isnan(bad).all()
    entry = jax.jit(lambda a, i: a[i, 2] + a[i])
    assert_trees_close(entry(a, 5), a.to_dense()[5, 2] + a.to_dense()[5])
    assert np.isnan(entry(a, 9)).all()


@pytest.mark.parametrize("name", sorted(OPERATIONS.keys() - {"empty slices"}))
def test_a_matrix_of_bad_indices_spoils_what_is_made_of_it(name):
    bad = jax.jit(lambda rows: CSR.from_coo(rows, rows, 1.0, SHAPE))(np.array([1, 7]))
    bad, fn = bad.with_values(jnp.ones(2)), OPERATIONS[name][0]
    for compute in fn, jax.jit(fn):
        assert np.isnan(dense_of(compute(bad, multigraph(CSR, SHAPE, 21)))).all()


@pytest.mark.parametrize("dtype", [bool, np.int32])
def test_integers_are_built_from_traced_indices(dtype):
    build = jax.jit(lambda rows: CSR.from_coo(rows, [0, 1], dtype(1), (3, 3)))
    assert_trees_equal(build(np.array([2, 0])).to_dense(), np.array([[0, 1, 0], [0, 0, 0], [1, 0, 0]], dtype))
    assert checkify.checkify(build)(np.array([2, 0]))[0].get() is None
    error, bad = checkify.checkify(build)(np.array([3, 0]))
    assert "out of range" in error.get()
    with pytest.raises(ValueError, match="did not fit"):
        bad.validate()
    for product in operator.matmul, jax.jit(operator.matmul), lambda a, x: jaxsparse.aggregate(a, x, "max"):
        assert np.isnan(product(bad, jnp.ones((3, 2)))).all()


def test_a_product_of_too_many_entries_is_refused_before_it_is_allocated():
    column = CSR.from_coo(np.arange(50_000), np.zeros(50_000, int), 1.0, (50_000, 1))
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"fewer than 2\^31"):
        column @ column.T
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e7
    with pytest.raises(ValueError, match=r"fewer than 2\^31"):
        jaxsparse.matmul(column.T, column, nse=2**31)


def test_work_follows_the_entries_and_not_the_shape():
    wide = CSR.from_coo([0, 1, 1], [5, 5, 2**31 - 2], [1.0, 2.0, 3.0], (2, 2**31 - 1))
    product = CSR.from_dense(np.ones((1, 2), np.float32)) @ (wide + wide[::-1])
    assert product.indices.tolist() == [5, 2**31 - 2] and product.values.tolist() == [6, 6]
    assert product[:, -2:].to_dense().tolist() == [[0, 6]]


def test_short_and_long_rows_of_a_wide_product_come_out_sorted():
    rng, width = np.random.default_rng(0), 200_000
    rows = np.repeat(np.arange(4), [2, 5, 300, 60_000])
    b = CSR.from_coo(rows, rng.integers(0, width, len(rows)), 1.0, (4, width))
    a = CSR.from_dense(np.array([[1, 0, 0, 0], [0, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 0]], np.float32))
    product, expected = a @ b, (a.to_scipy() @ b.to_scipy()).sorted_indices()
    for ours, theirs in ("values", "data"), ("indices", "indices"), ("indptr", "indptr"):
        np.testing.assert_array_equal(getattr(product, ours), getattr(expected, theirs))


def test_concrete_graphs_of_new_sizes_compile_nothing():
    def convert(x, coo):
        a, rows = jaxsparse.asarray(x.tocsr()), jnp.asarray(x.row)
        made = [jaxsparse.asarray(each, "csc", nse=999) for each in (x, x.tocsc(), x.toarray(), coo)]
        made += [CSR.from_coo(rows, x.col, 1.0, x.shape, return_order=True)[0], a.with_transpose(), made[0].T]
        made += [
            a + jaxsparse.eye(len(a.indptr) - 1),
            a @ a,
            a * a.T,
            a[[1, 0], 2:],
            jaxsparse.block_diag([a, a]),
        ]
        return [matrix.nnz for matrix in made]

    graphs = [scipy.sparse.random_array((n, n), density=0.3, rng=n, dtype="float32") for n in (11, 12, 13)]
    graphs = [(x, sparse.BCOO.from_scipy_sparse(x)) for x in graphs]
    with compilations() as compiled:
        assert all(all(convert(*graph)) for graph in graphs)
    assert compiled == []


def test_results_stay_on_the_device_of_their_operands():
    device = jax.devices("cpu")[3]
    a = jax.device_put(multigraph(CSR, (9, 9), 25), device)
    made = a + a.T, a @ a, a[2:], CSR.from_coo([0], [0], a.values[:1], (1, 1)), a.with_transpose()
    assert {where for leaf in jax.tree.leaves(made) for where in leaf.devices()} == {device}


@pytest.mark.parametrize(
    "arguments",
    [
        ([1.0, 2.0, 3.0],),
        ([1.0, 2.0], -2),
        ([[1.0, 2.0]], [1]),
        ([[1.0, 2.0, 3.0], [4.0, 5.0]], [0, 1]),
        ([-1.0, 2.0, -1.0], [-1, 0, 1], (3, 5)),
        (np.arange(12.0).reshape(3, 4), np.array([2, 0, -3]), (4, 4)),
        ([7.0], 3, (2, 3)),
    ],
    ids=str,
)
def test_diags_follows_scipy(arguments):
    expected = scipy.sparse.diags(*arguments).toarray().astype(np.float32)
    assert_trees_equal(jaxsparse.diags(*arguments, format="csc").to_dense(), expected)


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit])
def test_repeated_edges_stay_apart_or_become_one_entry(transform):
    edges = CSR.from_coo([0, 0, 0], [1, 1, 2], 1.0, (3, 3), sum_duplicates=False).with_transpose()
    apart = transform(
        lambda a: [jaxsparse.block_diag([a]), jaxsparse.triu(a), a[:, :3:1], a[:, 1:], a[[0]], a + a]
    )(edges)
    assert [matrix.nnz for matrix in apart] == [3] * 6
    for matrix in transform(lambda a: [abs(a), a**1, a * a / a, a * jaxsparse.asarray(a / a, "csc")])(edges):
        matrix.validate()
        assert jaxsparse.aggregate(matrix, jnp.array([0.0, 3, 4]), "min").tolist() == [4, 0, 0]
        assert (jnp.ones(3) @ matrix).tolist() == [0, 2, 1]


def test_eye():
    assert_trees_equal(jaxsparse.eye(3, 5, 1, "int8").to_dense(), np.eye(3, 5, 1, "int8"))
    assert jaxsparse.eye(3, k=7).nnz == 0 and jaxsparse.eye(0).shape == (0, 0)


def test_small_members():
    a = multigraph(CSR, SHAPE, 30).map(lambda values: values * (1 + 2j))
    dense = a.to_dense()
    assert_trees_close(
        [m.to_dense() for m in (a.real, a.imag, a.conj())], [dense.real, dense.imag, dense.conj()]
    )
    assert_trees_close(sum([a, a / a]).to_dense(), dense + a.mask())
    assert a.size == 63 and a.block_until_ready() is a and a.sum(1, keepdims=True).shape == (7, 1)
    assert (
        a.to_coo(return_mask=True)[3].tolist() == [True] * a.nnz + [False] * (a.nse - a.nnz) and a.nnz < a.nse
    )
    assert_trees_close(jaxsparse.softmax(a.real, axis=0).to_dense(), jaxsparse.softmax(a.real.T).T.to_dense())
    assert_trees_close(
        [a.trace(1), a.real.mean(0, jnp.float16)], [dense.trace(1), dense.real.mean(0, jnp.float16)], 1e-2
    )
    assert jaxsparse.tril(a).count_nonzero(1).tolist() == np.count_nonzero(np.tril(dense), axis=1).tolist()
    assert (a - jaxsparse.asarray(a, "csc")).count_nonzero() == 0
    assert CSR.from_dense(-np.ones((2, 2))).max() == -1  # where no zero is left out


@pytest.mark.parametrize("make", [semi, block, csr, bitmap])
def test_relu_on_a_product_of_integers(make):
    w = make((16, 8))[0].map(jnp.sign).astype("int8")
    x, bias = jnp.arange(-24, 24, dtype=jnp.int8).reshape(3, 16), jnp.arange(8)
    expected = jnp.maximum(x.astype(int) @ w.to_dense().astype(int) + bias, 0)
    assert_trees_equal(jaxsparse.matmul(x, w, bias=bias, activation="relu"), expected)


@pytest.mark.parametrize("cls", [sparse.COO, sparse.CSR, sparse.CSC, sparse.BCOO, sparse.BCSR])
def test_every_matrix_of_jax_converts(cls):
    dense = multigraph(CSR, SHAPE, 30).to_dense()
    theirs = cls.fromdense(dense, nse=None if cls is sparse.COO else 40)  # on a GPU, its padding is junk
    assert_trees_equal(
        [fn(theirs).to_dense() for fn in (jaxsparse.asarray, jax.jit(jaxsparse.asarray))], [dense] * 2
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a[7], IndexError, "index 7 is out of range for axis 0"),
        (lambda a: a[:, [0, -10]], IndexError, "index -10 is out of range for axis 1"),
        (lambda a: a[np.array([2**32])], IndexError, "4294967296"),
        (lambda a: a[0, 0, 0], IndexError, "too many"),
        (lambda a: a[1.0], IndexError, "takes integers"),
        (lambda a: a[None], IndexError, "no new axes"),
        (lambda a: a + a.to_scipy(), TypeError, "jaxsparse.asarray"),
        (lambda a: a[[True]], IndexError, "mask of 1"),
        (lambda a: a[[0, 1], [0, 1, 2]], IndexError, "do not broadcast"),
        (lambda a: a[[[0, 1]]], IndexError, "more dimensions"),
        (lambda a: jaxsparse.stack([a])[0, :, [1, 2]], IndexError, "two steps"),
        (lambda a: jax.jit(operator.getitem)(a, ROWS), TypeError, r"take\(a, indices, axis, nse="),
        (lambda a: jax.jit(lambda i: a[i:])(1), TypeError, "must be static"),
        (lambda a: jaxsparse.take(a, [9], 1), IndexError, "out of range"),
        (lambda a: jaxsparse.take(a, 1, 1), ValueError, "a list of indices"),
        (lambda a: a + a.T, ValueError, "shapes differ"),
        (lambda a: a @ a, TypeError, "9 columns do not meet 7 rows"),
        (lambda a: a**0, ValueError, "ones everywhere"),
        (lambda a: a ** np.ones(9), TypeError, "scalar"),
        (lambda a: a[:0].max(0), ValueError, "size 0"),
        (lambda a: jaxsparse.matmul(a, a.T, activation="relu"), TypeError, "no bias"),
        (lambda a: jaxsparse.concatenate([a, a.T]), ValueError, "as many columns"),
        (lambda a: jaxsparse.block_diag([]), ValueError, "at least one"),
        (lambda a: jaxsparse.tril(a.to_dense()), TypeError, "asarray"),
        (lambda a: jaxsparse.diags([[1, 2], [1, 2]], [0, 0]), ValueError, "no offset twice"),
        (lambda a: jaxsparse.diags([1, 2], 0, (3, 3)), ValueError, "needs 3 values"),
        (lambda a: jaxsparse.diags(1, 0), ValueError, "needs a shape"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(multigraph(CSR, SHAPE, 30))


@pytest.mark.parametrize(
    "call",
    [
        lambda w: w[1:],
        lambda w: w @ w,
        lambda w: w.max(),
        lambda w: w.diagonal(),
        jaxsparse.tril,
        lambda w: w + w.T,
    ],
)
def test_other_formats_point_to_asarray(call):
    with pytest.raises((TypeError, ValueError), match="asarray"):
        call(semi((8, 8))[0])


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("index", [-1, slice(None, 0, -1), np.array([2, 2, 0]), (1, ...)])
def test_every_format_indexes_its_stacks_and_has_what_keeps_its_pattern(name, index):
    w = VARIANTS[name]((3, 64, 32), "float32")[0]
    dense = np.asarray(w.to_dense())
    assert type(w[index]) is type(w)
    assert_trees_equal(w[index].to_dense(), dense[index])
    good, bad = jax.jit(lambda w, *at: [w[i].to_dense() for i in at])(w, 1, 3)
    assert_trees_close(good, dense[1])
    assert np.isnan(np.asarray(bad)[np.asarray(w[0].mask())]).all()
    made = jax.jit(
        lambda w: [(abs(w) ** 2).to_dense(), w.mean(1), w.to_bcoo().todense(), w.to_bcsr().todense()]
    )(w)
    assert_trees_close(made, [dense**2, dense.mean(1), dense, dense])
    assert w.nnz.tolist() == w.mask().sum((1, 2)).tolist()


def test_indexing_keeps_a_shared_pattern_shared():
    a = multigraph(CSR, (2, *SHAPE), 30)
    heads = a.with_values(normal((2, 3, a.nse)))
    for index in (1,), (slice(None), 2), (0, [2, 0]), (1, 2, slice(2, 5)):
        assert_trees_close(heads[index].to_dense(), heads.to_dense()[index])
    assert heads[1].indptr.ndim == 1
    assert_trees_close(
        (heads + a[1].T.T * heads[0]).to_dense(), heads.to_dense() + a[1].to_dense() * heads[0].to_dense()
    )


@pytest.mark.parametrize("kind", KINDS)
def test_stacks_that_are_sharded_by_batch(kind):
    def compute(a, b):
        made = a - 0.1 * b, a * b, abs(a), jaxsparse.matmul(a, b.mT, nse=49), a[:, 1:, 2:]
        return [matrix.to_dense() for matrix in made]

    a, b = (jaxsparse.asarray(multigraph(CSR, (2, *SHAPE), 20, seed), nse=40) for seed in (0, 1))
    run(compute, (a, b), (P("data"), P("data")), mesh_of(kind))
