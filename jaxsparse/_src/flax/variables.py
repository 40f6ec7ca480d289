"""The NNX variables of a sparse layer: its stored values, and the pattern that places them."""

from collections.abc import Iterator
from typing import Any, NoReturn

import jax
from flax import nnx

from jaxsparse._src.ops.trees import key_of

# The metadata key by which an `nnx.Param` says that it holds stored values, and not a dense kernel.
STORED_VALUES = "jaxsparse_stored_values"


class Pattern(nnx.Variable):
    """Holds an array of a sparse layer that must not train: indices, or quantised values and their scales.

    It is no `nnx.Param`, so gradients and optimizers pass it by. Arithmetic on it raises.
    """

    def _refuse_arithmetic(self, other: Any) -> NoReturn:
        raise TypeError(
            "arithmetic on the Pattern variables of a sparse layer would corrupt them. Select the parameters alone, "
            "as with nnx.EMA(model, decay, only=nnx.Param) or nnx.state(model, nnx.Param)."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse_arithmetic  # type: ignore[assignment]
    __truediv__ = __floordiv__ = _refuse_arithmetic  # type: ignore[assignment]


def is_node(node: Any) -> bool:
    """Whether NNX tracks it by identity, so that a walk through a pytree must stop there."""
    return isinstance(node, nnx.Pytree | nnx.Variable)


def holds_stored_values(node: Any) -> bool:
    return isinstance(node, nnx.Param) and node.has_metadata(STORED_VALUES)


def _variables_in(tree: Any) -> Iterator[tuple[tuple[Any, ...], nnx.Variable]]:
    """Yields each variable, with its path from the start of the state or module that holds it."""

    def is_unit(node: Any) -> bool:
        return isinstance(node, nnx.Variable | nnx.State | nnx.Module)

    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_unit):
        if isinstance(node, nnx.Variable):
            yield tuple(map(key_of, path)), node
        elif is_unit(node):
            yield from ((at, leaf) for at, leaf in nnx.iter_graph(node) if isinstance(leaf, nnx.Variable))


def values_without_pattern(tree: Any) -> str | None:
    """Returns the path of some stored values whose layer's pattern is nowhere in the tree, if there are any."""
    variables = list(_variables_in(tree))
    layers = {
        path[:i]
        for path, variable in variables
        for i, key in enumerate(path)
        if key == "pattern" and isinstance(variable, Pattern)
    }
    endings = {layer[i:] for layer in layers for i in range(len(layer))}
    for path, variable in variables:
        if holds_stored_values(variable):
            layer = path[:-1]
            if layer not in endings and not any(layer[i:] in layers for i in range(len(layer) + 1)):
                return "/".join(map(str, path))
    return None
