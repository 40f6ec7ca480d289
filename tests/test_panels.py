"""`Panels` on one device. test_sharding.py spreads them over a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization, traverse_util
from helpers import (
    assert_product,
    assert_trees_close,
    assert_trees_equal,
    bitmap,
    block,
    csc,
    csr,
    normal,
    semi,
)

import jaxsparse
from jaxsparse import CSC, Panels, quantize


def transposed(w, dense):
    return w.mT, dense.mT


def quantized(w, _):
    q = quantize(w, jnp.int8)
    return q, q.to_dense()


MAKERS = {
    "block": lambda shape: block(shape, (4, 3)),
    "block_view": lambda shape: transposed(*block((*shape[:-2], shape[-1], shape[-2]), (4, 3))),
    "bitmap": bitmap,
    "bitmap_view": lambda shape: transposed(*bitmap((*shape[:-2], shape[-1], shape[-2]))),
    "csr": csr,
    "csc": csc,
    "both_ways": lambda shape: (csr(shape)[0].with_transpose(), csr(shape)[1]),
    "int8": lambda shape: quantized(*csc(shape)),
    "empty": lambda shape: (jaxsparse.CSR.from_dense(np.zeros(shape, "float32")), np.zeros(shape, "float32")),
}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize(("count", "axis"), [(3, -1), (3, -2), (1, -1), (12, -2)])
def test_panels_are_the_same_matrix(kind, count, axis):
    w, dense = MAKERS[kind]((10, 14))
    panels = Panels.from_matrix(w, count, axis)
    panels.parts.validate()
    assert (panels.shape, panels.dtype, panels.parts.shape[0]) == (w.shape, w.dtype, count)
    np.testing.assert_array_equal(panels.to_dense(), dense)
    for shape in (), (2, 5):
        x, y = normal((*shape, 10)), normal((*shape[:1], 14, *shape[1:]))
        assert_product(x @ panels, x, dense), assert_product(panels @ y, dense, y)


@pytest.mark.parametrize("kind", ["block", "csc", "int8"])
def test_a_stack_of_layers_scans(kind):
    (w, dense), x = MAKERS[kind]((2, 10, 10)), normal((3, 10))
    panels = Panels.from_matrix(w, 2)
    np.testing.assert_array_equal(panels.to_dense(), dense)
    assert_trees_close(jax.lax.scan(lambda x, w: (x @ w, None), x, panels)[0], x @ dense[0] @ dense[1])


@pytest.mark.parametrize("kind", ["block", "csc"])
def test_training_and_saving(kind, tmp_path):
    (w, _), x = MAKERS[kind]((10, 14)), normal((3, 10))
    params, sparsity = jaxsparse.split({"w": Panels.from_matrix(w, 3)})
    gradients = jax.grad(lambda params: jnp.sin(x @ jaxsparse.merge(params, sparsity)["w"]).sum())(params)
    expected = jax.grad(lambda values: jnp.sin(x @ w.with_values(values)).sum())(w.values)
    tree = jaxsparse.merge(gradients, sparsity)
    assert_trees_close(tree["w"].to_dense(), w.with_values(expected).to_dense())
    jaxsparse.save(tmp_path / "file", tree)
    assert_trees_equal(jaxsparse.load(tmp_path / "file", tree), tree)


def test_a_file_knows_how_panels_were_cut(tmp_path):
    """These two have parts of one shape."""
    wide, tall = Panels.from_matrix(csr((4, 7))[0], 2), Panels.from_matrix(csr((8, 4))[0], 2, axis=-2)
    tree = {
        "w": wide,
        "split": jaxsparse.split(tall),
        "int8": jaxsparse.split(wide.replace(parts=quantize(wide.parts, "int8"))),
    }
    jaxsparse.save(tmp_path / "file", tree)
    assert_trees_equal(jaxsparse.load(tmp_path / "file"), tree)
    with pytest.raises(
        ValueError, match="'w' has Panels of axis=-1 and size=7, but like has axis=-2 and size=8"
    ):
        jaxsparse.load(tmp_path / "file", tree | {"w": tall})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: Panels.from_matrix(semi((16, 4))[0], 2), TypeError, "sharded as they are"),
        (lambda w: Panels.from_matrix(np.eye(4), 2), TypeError, r"not float64\[4,4\]"),
        (lambda w: quantize(Panels.from_matrix(w, 2), "int8"), TypeError, r"not Panels of float32\[4,6\]"),
        (lambda w: Panels.from_matrix(w, 0), ValueError, "count must be 1 or more"),
        (lambda w: Panels.from_matrix(w, 2, 2), ValueError, "axis must be one of the last two"),
        (jax.jit(lambda w: Panels.from_matrix(w, 2)), TypeError, "outside jit"),
        (lambda w: Panels.from_matrix(w, 2) @ np.ones(5), TypeError, "x needs 6 features"),
        (lambda w: np.ones(5) @ Panels.from_matrix(w, 2), TypeError, "has 5 features"),
        (lambda w: np.ones(4) @ jaxsparse.split(Panels.from_matrix(w, 2))[0], TypeError, "merge first"),
        (lambda w: np.ones(4) @ Panels.from_matrix(jaxsparse.stack([w, w]), 2), TypeError, "scan or vmap"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(csr((4, 6))[0])


def test_checkpoints_name_the_leaves_as_they_always_have():
    panels = Panels.from_matrix(CSC.from_dense(np.eye(4, dtype=np.float32)), 2)
    names = [("parts", "values"), ("parts", "pattern", "csr_t_indices"), ("parts", "pattern", "csr_t_indptr")]
    state = serialization.to_state_dict(panels)
    assert list(traverse_util.flatten_dict(state)) == names
    paths = [
        jax.tree_util.keystr(path, simple=True, separator="/")
        for path, _ in jax.tree.leaves_with_path(panels)
    ]
    assert paths == ["/".join(name) for name in names]
    assert_trees_equal(serialization.from_state_dict(jax.tree.map(jnp.zeros_like, panels), state), panels)
    with pytest.raises(ValueError, match="parts"):
        serialization.from_state_dict(panels, state["parts"])


@pytest.mark.parametrize("kind", ["bitmap", "block", "int8"])
@pytest.mark.parametrize("axis", [-1, -2])
def test_functions_that_read_a_matrix_take_panels(kind, axis, torch):
    (w, dense), x = MAKERS[kind]((10, 14)), normal((3, 10))
    panels = Panels.from_matrix(w, 3, axis)
    assert_product(jaxsparse.matmul(x, panels, activation="relu"), x, dense, activation="relu")
    assert_product(jaxsparse.einsum("ti,io->to", x, panels), x, dense)
    assert_trees_close(jaxsparse.asarray(panels, "csr").to_dense(), dense)
    assert_trees_close(jaxsparse.to_dense_model({"w": panels}), {"w": dense})
    assert_trees_close(jaxsparse.to_torch(panels, dense=True).numpy(), dense)
    (row,) = jaxsparse.report({"w": panels}).rows
    assert (row.path, row.shape) == ("w", (10, 14)) and "3 panels" in row.format
