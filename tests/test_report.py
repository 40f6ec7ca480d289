"""report and spy."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import bitmap, block, csc, csr, normal, paneled, semi
from matplotlib.figure import Figure
from models import Transformer, case

from jaxsparse import CSR, AttentionMask, prune, prune_model, quantize, reformat_model, report, spy


def test_rows_and_totals():
    dense = prune_model(Transformer(11), where=lambda path: "attention" not in path or "query" in path)
    sparse = reformat_model(dense, where=lambda path: "down" not in path)
    found = report(sparse)
    rows = {row.path: row for row in found.rows}
    assert list(rows)[-2:] == ["layers/10/up/kernel", "positions/embedding"] and len(rows) == 67
    up = rows["layers/0/up/kernel"]
    assert (up.shape, up.format, up.density, up.dense_bytes, up.nbytes) == ((32, 64), "2:4", 0.5, 8192, 4352)
    assert rows["layers/0/down/kernel"].reason == "not reformatted, though 2:4 would pay"
    assert rows["layers/0/attention/key/kernel"].reason == "not pruned"
    assert rows["positions/embedding"].reason == "not a linear kernel"
    assert [found.dense_bytes, found.nbytes] == [
        sum(a.nbytes for a in jax.tree.leaves(m)) for m in (dense, sparse)
    ]
    assert len(str(found).splitlines()) == found._repr_html_().count("<tr>") == 69


def test_it_says_from_how_many_tokens_dense_is_faster():
    w = jax.random.normal(jax.random.key(0), (64, 64))
    found = report({"a": prune(w), "b": prune(w, "4:8"), "c": w})
    semi, bitmap, dense = (row.dense_from for row in found.rows)
    assert semi is None and dense is None and 32 < bitmap < 256
    assert "dense wins from" in str(found) and f"{bitmap} tokens" in str(found)


def test_dense_overtakes_a_bitmap_sooner_if_it_has_few_outputs():
    def dense_from(w):
        return report({"w": prune(w, "4:8")}).rows[0].dense_from

    assert 32 < dense_from(normal((8192, 16))) <= 70 < 140 < dense_from(normal((16, 8192))) <= 270


def test_unknown_axes_are_a_reason_and_no_error():
    assert sum("pass axes=" in row.reason for row in report(case("linen").model).rows) == 4


def test_names_stay_text():
    found = report({"<b>\x1b[2J$x$": normal((4, 4))})
    assert "<b>\\x1b[2J$x$" in str(found) and "&lt;b&gt;\\x1b" in found._repr_html_()
    assert "whole model" in str(report({}))


def drawn(w, **options):
    ax = spy(w, ax=Figure().subplots(), **options)
    ax.figure.savefig(io.BytesIO())
    return np.asarray(ax.images[0].get_array())


@pytest.mark.parametrize("make", [semi, bitmap, block, csr, csc, paneled(bitmap, 3, -1)])
def test_a_small_picture_is_the_pattern(make):
    w, dense = make((3, 21, 10))
    for matrix in w, w.mT, w.pattern, w * 0, quantize(w, jnp.int8):
        expected = w.mask()[2]
        np.testing.assert_array_equal(
            drawn(matrix, index=2), expected.T if matrix.shape[-1] == 21 else expected
        )
    np.testing.assert_array_equal(drawn(dense), dense[0] != 0)


def test_a_huge_matrix_shows_its_lone_entries():
    rows, columns = np.array([*[0] * 1000, 999_999]), np.array([*range(1000), 2**31 - 2])
    shades = drawn(CSR.from_coo(rows, columns, jnp.ones(1001), (10**6, 2**31 - 1)))
    assert shades.shape == (256, 256) and np.count_nonzero(shades) == 2
    assert shades[0, 0] == 1 and 0.2 <= shades[-1, -1] < 0.21


def test_spy_makes_its_own_figure_and_draws_nothing_too():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    assert spy(prune(normal((32, 16)), (8, 4), 0.5)).get_title() == "32 x 16, block 8x4"
    pyplot.close("all")
    assert not drawn(np.zeros((0, 5))).any() and not drawn(CSR.from_dense(jnp.zeros((3, 5)))).any()


@pytest.mark.parametrize("cells", [3, 47, 256])
def test_spy_draws_an_attention_mask_as_it_would_its_array(cells):
    mask = AttentionMask.documents(np.arange(600) // np.array([[9], [290]])) & AttentionMask.causal(
        (600, 600)
    )
    np.testing.assert_allclose(*(drawn(w, index=(1, 0), cells=cells) for w in (mask, mask.to_dense())))


def test_what_spy_refuses():
    with pytest.raises(TypeError, match=r"not float32\[3\]"):
        spy(jnp.ones(3))
    with pytest.raises(ValueError, match=r"no matrix \[2\] in a batch of shape \(2,\)"):
        spy(jnp.ones((2, 3, 3)), index=2)
    with pytest.raises(ValueError, match="cells must be"):
        spy(jnp.ones((3, 3)), cells=0)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(spy)(jnp.ones((3, 3)))
