"""Teaches `flax.serialization` to save and restore matrices, patterns and `Panels`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from flax import serialization
from flax.core import meta

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.flax.boxes import is_box
from jaxsparse._src.ops.panels import Panels
from jaxsparse._src.quant.quantized import Quantized, as_scale


def register_serialization() -> None:
    """Registers each of our pytree classes. Flax looks a node up by its exact class, so subclasses count too."""
    restorers: dict[type, Callable[..., Any]] = dict.fromkeys(_subclasses(SparseMatrix), _restore_matrix)
    restorers |= {Quantized: _restore_quantized, Panels: _restore_panels}
    for cls, restore in restorers.items():
        serialization.register_serialization_state(cls, _state, restore)
    for cls in _subclasses(Pattern):
        serialization.register_serialization_state(
            cls, lambda pattern: serialization.to_state_dict(pattern.named_leaves()), _restore_pattern
        )


def _subclasses(cls: type) -> list[type]:
    children: list[type] = cls.__subclasses__()
    return list(dict.fromkeys(each for child in children for each in (child, *_subclasses(child))))


def _names(node: Any) -> Sequence[str]:
    """Checkpoints hold each node's children under these names."""
    return ("parts",) if isinstance(node, Panels) else node._children[:2]


def _state(node: Any) -> dict[str, Any]:
    return serialization.to_state_dict({name: getattr(node, name) for name in _names(node)})


def _restored_children(node: Any, state: dict[str, Any]) -> list[Any]:
    names = _names(node)
    if sorted(state) != sorted(names):
        raise ValueError(
            f"the saved matrix has {sorted(state)}, but a {type(node).__name__} needs {list(names)}"
        )
    return [serialization.from_state_dict(getattr(node, name), state[name]) for name in names]


def _restore_matrix(matrix: SparseMatrix, state: dict[str, Any]) -> SparseMatrix:
    """Checks the leaves without their Linen boxes, and returns them in their boxes."""
    children = _restored_children(matrix, state)
    return matrix._with(*meta.unbox(children))._unflatten(None, children)


def _restore_quantized(matrix: Quantized, state: dict[str, Any]) -> Quantized:
    children = _restored_children(matrix, state)
    stored, scale = meta.unbox(children)
    checked = matrix._holding(stored, as_scale(scale))
    return matrix._unflatten(matrix._flatten()[1], children) if is_box(children[1]) else checked


def _restore_panels(panels: Panels, state: dict[str, Any]) -> Panels:
    return panels.replace(parts=_restored_children(panels, state)[0])


def _restore_pattern(pattern: Pattern, state: dict[str, Any]) -> Pattern:
    keys = list(pattern.named_leaves())
    if sorted(state) != sorted(keys):
        raise ValueError(f"the saved pattern has {sorted(state)}, but the target needs {keys}")
    fields = serialization.from_state_dict(pattern.named_leaves(), state)
    return dataclasses.replace(
        pattern, **{name: fields[key] for name, key in zip(pattern.index_names, keys, strict=True)}
    )
