"""Conversions from other libraries and between our formats."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import assert_trees_close, assert_trees_equal, csr, pruned, with_nan_padding
from jax.experimental import sparse as jsparse

import jaxsparse
from jaxsparse import CSC, CSR, Bitmap, BlockSparse, SemiSparse, asarray

CLASSES = {"2:4": SemiSparse, "bitmap": Bitmap, "block": BlockSparse, "csr": CSR, "csc": CSC}
OPTIONS = {"2:4": {}, "bitmap": {}, "block": {"block_shape": (3, 4)}, "csr": {}, "csc": {}}
CAPACITY = {
    "2:4": {},
    "bitmap": {"nse": 200},
    "block": {"nblocks": 20},
    "csr": {"nse": 200},
    "csc": {"nse": 200},
}


def fits_all(shape):
    """2:4, with empty blocks."""
    dense = pruned(shape)
    dense[..., 3:9, :4] = 0
    return dense


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("name", ["coo", "csr", "csc", "bsr", "dia", "dok", "lil"])
def test_every_scipy_format(name, kind):
    dense = csr((12, 10))[1]
    theirs = getattr(scipy.sparse, f"{name}_{kind}")(dense, **{"blocksize": (3, 2)} if name == "bsr" else {})
    w = asarray(theirs)
    assert type(w) is {"csc": CSC, "bsr": BlockSparse}.get(name, CSR)
    assert_trees_equal(w.to_dense(), dense)
    assert (w.to_scipy() != theirs).nnz == 0
    assert_trees_equal(asarray(theirs, "csc").to_dense(), dense)


def test_scipy_matrices_that_are_not_canonical():
    theirs = scipy.sparse.csr_array((np.float32([1, 0, 2]), np.int64([2, 0, 2]), np.int64([0, 3, 3])), (2, 3))
    w = asarray(theirs)
    assert (w.values.tolist(), w.indices.tolist(), theirs.indices.tolist()) == ([0, 3], [0, 2], [2, 0, 2])
    theirs.indices[1] = 7
    with pytest.raises(ValueError, match=r"indices\[1\], in row 0, is 7"):
        asarray(theirs)


@pytest.mark.parametrize(
    ("cls", "shape", "options"),
    [
        (jsparse.BCOO, (7, 6), {"nse": 40}),
        (jsparse.BCOO, (2, 7, 6), {"n_batch": 1}),
        (jsparse.BCOO, (2, 7, 6), {}),
        (jsparse.BCOO, (7, 6), {"n_dense": 1}),
        (jsparse.BCSR, (7, 6), {"nse": 40}),
        (jsparse.BCSR, (2, 7, 6), {"n_batch": 1}),
        (jsparse.BCSR, (2, 7, 6), {"n_dense": 1}),
    ],
    ids=str,
)
def test_bcoo_and_bcsr(cls, shape, options):
    dense = csr(shape)[1]
    theirs = cls.fromdense(dense, **options)
    for w in asarray(theirs), jax.jit(asarray)(theirs):
        w.validate()
        assert_trees_equal(w.to_dense(), dense)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(CLASSES, 2)))
def test_between_our_formats(source, target):
    dense = fits_all((2, 14, 10))
    w = with_nan_padding(asarray(dense, source, **OPTIONS[source]))
    traced = jax.jit(lambda w: asarray(w, target, **OPTIONS[target], **CAPACITY[target]))
    result = asarray(w, target, **OPTIONS[target])
    assert type(result) is CLASSES[target]
    for converted in result, traced(w):
        converted.validate()
        assert_trees_equal(converted.to_dense(), dense)
    if target in ("csr", "csc"):
        assert (result.mask() == w.mask()).all() and result.nse == w.mask().sum((1, 2)).max()


@pytest.mark.parametrize("target", CLASSES)
def test_a_transposed_view_with_a_shared_pattern_and_its_gradient(target):
    dense = fits_all((14, 10))
    w = asarray(dense.T, "block", block_shape=(2, 2)).T
    convert = lambda values: asarray(w.with_values(values), target, **OPTIONS[target]).to_dense()
    values = jnp.stack([w.values, 2 * w.values])
    assert_trees_equal(jax.jit(convert)(values), np.stack([dense, 2 * dense]))
    assert_trees_close(jax.grad(lambda values: (convert(values) ** 2).sum())(values), 2 * values)


def test_stored_zeros_keep_their_place_in_two_of_four():
    w = SemiSparse.from_dense(np.zeros((3, 8), np.float32), axis=-1, mask=np.tile([0, 1, 0, 1], (3, 2)))
    assert_trees_equal(asarray(asarray(w, "csr"), "2:4", axis=-1), w)


def test_a_huge_matrix_is_never_expanded():
    size = 3_000_000
    w = CSR.from_coo(
        [0, size - 1, size - 1], [size - 1, 4, 4], [1.0, 2.0, 3.0], (size, size), sum_duplicates=False
    )
    blocks = asarray(asarray(w, "csc"), "block", block_shape=(2, 1))
    back = asarray(asarray(blocks, block_shape=(1, 1)), "csr")
    assert [a.tolist() for a in back.to_coo()] == [
        [0, 1, size - 2, size - 1],
        [size - 1, size - 1, 4, 4],
        [1, 0, 0, 5],
    ]


@pytest.mark.parametrize("target", CLASSES)
@pytest.mark.parametrize("shape", [(0, 4), (5, 4)], ids=str)
def test_an_empty_matrix(target, shape):
    w = asarray(scipy.sparse.coo_array(shape, dtype="float32"), target, **OPTIONS[target])
    assert_trees_equal(asarray(w, "csc").to_dense(), np.zeros(shape, np.float32))


def test_what_needs_no_conversion_and_what_stays_quantised():
    q = jaxsparse.quantize(jaxsparse.prune(fits_all((14, 10))), "int8")
    assert asarray(q.matrix) is q.matrix and type(asarray([[1.0, 0.0]])) is CSR
    converted = asarray(q, "csc")
    assert type(converted.matrix) is CSC and converted.values.dtype == "int8"
    assert_trees_equal(converted.to_dense(), q.to_dense())


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("2:4", {}, "column 0, rows 0-3 hold 4"),
        ("block", {"block_shape": (2, 2), "nblocks": 3}, "nblocks is 3, but there are 4 blocks"),
        ("csc", {"nse": 15}, "nse is 15, but there are 16 entries"),
    ],
)
def test_what_does_not_fit_raises_or_gives_nan(target, options, message):
    w = CSR.from_dense(np.ones((4, 4)))
    with pytest.raises(ValueError, match=message):
        asarray(w, target, **options)
    assert np.isnan(jax.jit(lambda w: asarray(w, target, **options).sum())(w))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: asarray(w, "coo"), ValueError, "format must be one of"),
        (lambda w: asarray(w, "block"), TypeError, "needs block_shape"),
        (lambda w: asarray(w, "csc", nblocks=3), TypeError, "takes nse here, not nblocks"),
        (lambda w: CSR.from_dense(w.to_scipy()), TypeError, "not a csr_array.*jaxsparse.asarray"),
        (lambda w: jaxsparse.prune(w), TypeError, "needs a dense array, not a CSR"),
        (lambda w: jaxsparse.prune({"w": w}), TypeError, "needs an array, not a dict"),
        (lambda w: jaxsparse.prune(np.eye(4), 0.9), ValueError, "the pattern must be .* not 0.9"),
        (lambda w: asarray("w.mtx"), TypeError, "not a str"),
        (lambda w: asarray(scipy.sparse.coo_array([1.0, 0.0])), ValueError, "needs a matrix"),
        (jax.jit(lambda w: asarray(w, "block", block_shape=(2, 2))), TypeError, "Pass nblocks"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(CSR.from_dense(np.eye(4)))


WITH_INTEGERS = {
    "dense": asarray,
    "2:4": SemiSparse.from_dense,
    "block": lambda w: BlockSparse.from_dense(w, (1, 1)),
    "prune": jaxsparse.prune,
    "with_values": lambda w: CSR.from_dense(w != 0).with_values(w[w != 0]),
    "sparsify_like": lambda w: jaxsparse.sparsify_like(w, CSR.from_dense(w != 0)),
    **{
        name: lambda w, name=name: asarray(scipy.sparse.coo_array(w).asformat(name))
        for name in ("coo", "csc", "bsr")
    },
}


@pytest.mark.parametrize("build", WITH_INTEGERS.values(), ids=WITH_INTEGERS)
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_wide_integers_never_wrap(build, dtype):
    fits, too_large = (np.diag(np.array([1, value], dtype)) for value in (2**31 - 1, 2**32))
    np.testing.assert_array_equal(build(fits).to_dense(), fits)
    with pytest.raises(ValueError, match=r"the value at \[1.* is 4294967296, .* jax_enable_x64"):
        build(too_large)
    with jax.enable_x64():
        np.testing.assert_array_equal(build(too_large).to_dense(), too_large)
