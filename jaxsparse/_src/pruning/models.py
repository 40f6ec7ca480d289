"""One way in to every kind of model."""

from typing import Any

import jax
from flax import linen as nn
from flax import nnx
from flax.training import train_state

from jaxsparse._src.flax.variables import Pattern, holds_stored_values
from jaxsparse._src.pruning.nnx_models import NnxModel
from jaxsparse._src.pruning.tree_models import TreeModel

Model = NnxModel | TreeModel


def opened(model: Any, caller: str, layers: bool = False) -> Model:
    """Wraps any kind of model. A caller that runs or replaces `layers` needs an NNX module, and not its state."""
    if isinstance(model, train_state.TrainState):
        raise TypeError(f"{caller} takes the variables of a TrainState, such as {{'params': state.params}}")
    if isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes the variables of a Linen model, as from init, not the module")

    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module | nnx.Variable))
    if any(
        cls.__module__.startswith("torch") and cls.__name__ in ("Tensor", "Module")
        for node in nodes
        for cls in type(node).__mro__
    ):
        raise TypeError(
            f"{caller} takes JAX or NumPy arrays. Convert torch's with jaxsparse.from_torch first."
        )
    if any(isinstance(node, nnx.Module) for node in nodes):
        return NnxModel(model)
    if any(
        isinstance(node, nnx.Variable if layers else Pattern) or holds_stored_values(node) for node in nodes
    ):
        raise TypeError(f"{caller} needs the NNX module here, not its state: use nnx.merge first")
    return TreeModel(model)
