"""Adds a format by the steps in docs/architecture.md, and checks that the rest of the library takes it."""

import dataclasses

import formats
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_product, assert_trees_close, assert_trees_equal, normal

import jaxsparse
from jaxsparse._src.core.format import FORMATS, Format, Variant
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.survey import Candidate


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RowPattern(Pattern):
    """Stores some whole rows of a single matrix."""

    rows: jax.Array
    size: tuple[int, int]

    format, index_names, values_ndim = "rows", ("rows",), 2
    batch_shape = property(lambda self: self.rows.shape[:-1])
    stored_shape = property(lambda self: self.size)
    values_shape = property(lambda self: (self.rows.shape[-1], self.size[1]))
    nse = property(lambda self: self.rows.shape[-1] * self.size[1])

    def problem(self):
        return None if self.rows.dtype == jnp.int32 else "rows must be int32"

    def validate_indices(self):
        if self.broken():
            raise ValueError("a row is out of range")

    def broken(self):
        return ((self.rows < 0) | (self.rows >= self.size[0])).any(-1)

    def marked(self, bad):
        return dataclasses.replace(self, rows=jnp.where(bad, -1, self.rows))

    def unmarked(self):
        return self

    def live(self, ndim):
        return None

    def expand(self, values):
        return jnp.zeros(self.size, values.dtype).at[self.rows].set(values)

    def gather(self, dense):
        return jnp.broadcast_to(dense, self.size)[self.rows]

    def entries(self, values):
        rows, columns = jnp.meshgrid(self.rows, jnp.arange(self.size[1]), indexing="ij")
        return rows.ravel(), columns.ravel(), values.ravel()

    def largest(self, sizes, axis):
        return self.expand(sizes).max(axis, keepdims=True)

    def along_rows(self, fn, values):
        return fn(values, jnp.array([0, self.size[1]], jnp.int32))

    def arguments(self):
        return {"count": self.rows.shape[-1]}

    def for_layers(self, values):
        return values, self

    def locate(self, leaf, index, other):
        return f"rows[{index[-1]}]"


class RowSparse(jaxsparse.SparseMatrix):
    @classmethod
    def from_dense(cls, w):
        rows = np.flatnonzero(np.any(w, 1)).astype(np.int32)
        return cls(w[rows], RowPattern(rows=rows, size=w.shape))


@dataclasses.dataclass
class Reference:
    pattern: RowPattern
    product: object

    def matmul(self, x, values, epilogue_args, transposed):
        (source, target), w = self.product.sides(transposed), self.pattern.expand(values).astype(x.dtype)
        y = jnp.moveaxis(jnp.moveaxis(x, source, -1) @ (w.T if transposed else w), -1, target)
        return epilogue_args.finish(y, target, self.product.activation, self.product.dtype)

    def sampled(self, a, b, batch_ndim):
        a, b = (jnp.moveaxis(array, axis, -1) for array, axis in zip((a, b), self.product.axes, strict=True))
        return self.pattern.gather(jnp.tensordot(a, b, [tuple(range(a.ndim - 1))] * 2))


def candidate(survey, limit, for_speed):
    nbytes = int(survey.masks[0].any(1).sum()) * (survey.shape[1] * survey.itemsize + 4)
    return Candidate("rows", nbytes, lambda dense, mask: RowSparse.from_dense(dense))


ROWS = Format(
    name="rows",
    variants={"rows": Variant(RowSparse, lambda matrix: RowSparse.from_dense(matrix.to_dense()))},
    variant_of=lambda pattern: "rows",
    kernels=lambda pattern, product, platform: Reference(pattern, product),
    capacity_option="count",
    compress_like=lambda dense, pattern: RowSparse.from_dense(dense),
    random_pattern=lambda key, shape, layer, count: RowPattern(rows=jnp.arange(count), size=shape),
    candidate=candidate,
    host_places=lambda pattern, part: (pattern.rows[part, None], np.arange(pattern.size[1])),
    decode=lambda fields, shape, node: RowPattern(**fields, size=shape),
)

DENSE = normal((30, 12)) * np.isin(np.arange(30), [1, 2, 3, 11, 17, 28])[:, None]
X = normal((5, 30))


@pytest.fixture
def w(monkeypatch):
    monkeypatch.setitem(FORMATS, "rows", ROWS)
    return jaxsparse.asarray(DENSE, "rows")


def test_every_format_has_cases_in_the_format_wide_suites():
    assert list(formats.FORMATS) == list(FORMATS)


def test_products_and_their_gradients(w):
    assert_product(jax.jit(lambda w: X @ w)(w), X, DENSE)
    assert_product(w.T @ X.T, DENSE.T, X.T)
    ours = jax.grad(lambda x, values: jnp.sin(x @ w.with_values(values)).sum(), (0, 1))(X, w.values)
    theirs = jax.grad(lambda x, dense: jnp.sin(x @ dense).sum(), (0, 1))(X, DENSE)
    assert_trees_close(ours, (theirs[0], theirs[1][w.pattern.rows]))
    q = jaxsparse.quantize(w, jnp.int8)
    assert_product(X @ q, X, q.to_dense())


def test_conversions_and_files(w, tmp_path):
    blocks = jaxsparse.asarray(w, "block", block_shape=(4, 5))
    assert (blocks.to_dense() == DENSE).all()
    assert_trees_equal(jaxsparse.asarray(blocks, "rows"), w)
    assert_trees_equal(jaxsparse.sparsify_like(blocks, w), w)
    jaxsparse.save(tmp_path / "w", {"w": w})
    assert_trees_equal(jaxsparse.load(tmp_path / "w"), {"w": w})


def test_models(w):
    layer = nnx.Linear(30, 12, use_bias=False, rngs=nnx.Rngs(0))
    layer.kernel.set_value(jnp.asarray(DENSE))
    sparse = jaxsparse.reformat_model(layer)
    assert [row.format for row in jaxsparse.report(sparse).rows] == ["rows"]
    assert_product(sparse(X), X, DENSE)
    assert_product(jaxsparse.to_flax({"weight": 2 * DENSE.T}, sparse)(X), X, 2 * DENSE)
