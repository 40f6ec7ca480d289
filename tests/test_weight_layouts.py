"""`prune_model` finds the input axis of each weight, or asks for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_trees_close, assert_trees_equal, normal

from jaxsparse import SemiSparse, prune, prune_model, reformat_model

X = normal((40, 32)) * np.arange(1, 33, dtype=np.float32)


@pytest.mark.parametrize("name", ["weight", "fc.weight", "attention.in_proj_weight", "weight_hh_l0"])
@pytest.mark.parametrize("shape", [(16, 32), (32, 32)], ids=str)
def test_torch_and_equinox_weights_have_their_outputs_first(shape, name):
    w = normal(shape)
    pruned = prune_model({"layer": {name: w}})
    np.testing.assert_array_equal(pruned["layer"][name], prune(w.T).to_dense().T)
    for func in None, SemiSparse.from_dense:
        matrix = reformat_model(pruned, func)["layer"][name]
        assert_trees_equal(matrix, prune(w.T).T)
    assert_trees_equal(prune_model({name: matrix})[name], matrix)


@pytest.mark.parametrize(
    "use", [lambda w: X @ w.T, lambda w: w @ X.T, lambda w: jax.vmap(lambda x: w @ x)(X)]
)
def test_such_weights_calibrate_as_they_are_used(use):
    w = normal((16, 32))
    expected = prune_model({"w": w.T}, method="wanda", calibrate=lambda tree: X @ tree["w"])["w"]
    pruned = prune_model({"weight": w}, method="wanda", calibrate=lambda tree: use(tree["weight"]))
    assert_trees_close(pruned["weight"], expected.T)


def test_a_weight_that_is_used_the_other_way_round_raises():
    with pytest.raises(ValueError, match=r"'weight' is taken for \[out, in\]"):
        prune_model({"weight": normal((32, 32))}, method="wanda", calibrate=lambda tree: X @ tree["weight"])


def test_a_larger_weight_may_be_a_stack_or_a_convolution():
    tree = {"stack.weight": normal((3, 8, 16)), "features.0.weight": normal((8, 4, 3, 3))}
    with pytest.raises(ValueError, match="Pass axes="):
        prune_model(tree)
    pruned = prune_model(tree, axes=lambda path, w: (1, 1, 1) if w.ndim == 3 else None)
    assert_trees_equal(pruned, tree | {"stack.weight": prune(tree["stack.weight"].mT).to_dense().mT})


def test_axes_apply_to_a_plain_tree():
    tree = {
        "q": normal((16, 4, 8)),
        "stack": normal((2, 16, 8)),
        "other": normal((2, 8, 8)),
        "w": normal((8, 8)),
    }
    axes = lambda path, w: {"q": (0, 1, 2), "stack": (1, 1, 1), "other": None}[path]
    expected = {name: prune(w).to_dense() for name, w in tree.items()}
    assert_trees_equal(prune_model(tree), expected)
    expected |= {"q": prune(tree["q"].reshape(16, 32)).to_dense().reshape(16, 4, 8), "other": tree["other"]}
    assert_trees_equal(prune_model(tree, axes=axes), expected)
    assert reformat_model(expected, axes=axes)["q"].kernel_shape == (16, 4, 8)


@pytest.mark.parametrize("name", ["experts", "wi"])
@pytest.mark.parametrize("style", ["nnx", "linen"])
def test_experts_are_not_passed_over_for_their_router(style, name):
    stack, others = (
        normal((4, 16, 8)),
        {"pos_embedding": normal((1, 50, 16)), "cls_token": normal((1, 1, 16))},
    )
    if style == "nnx":
        bare = {key: nnx.Param(jnp.asarray(w)) for key, w in (others | {name: stack}).items()}
        layers = {"router": nnx.Linear(16, 4, rngs=nnx.Rngs(0)), "wide": nnx.Linear(16, 64, rngs=nnx.Rngs(0))}
        model = nnx.Dict(**layers, **bare)
    else:
        model = {
            "router": {"kernel": normal((16, 4))},
            "wide": {"kernel": normal((16, 64))},
            name: stack,
            **others,
        }
    with pytest.raises(ValueError, match=f"'{name}' is float32.*Pass axes="):
        prune_model(model)
    pruned = prune_model(model, axes=lambda path, w: (1, 1, 1))
    for result in pruned, reformat_model(pruned):
        np.testing.assert_array_equal(result[name][...], prune(stack).to_dense())
        np.testing.assert_array_equal(result["pos_embedding"][...], others["pos_embedding"])
    np.testing.assert_array_equal(prune_model(model, where=lambda path: "kernel" in path)[name][...], stack)
