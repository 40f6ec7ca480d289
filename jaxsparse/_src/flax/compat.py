"""Workarounds for Flax: for what differs between its versions, and for what it does not make public."""

import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any

from flax import linen as nn
from flax import nnx
from flax.core import Scope
from flax.errors import ScopeParamShapeError

SHARDING_KEY = "out_sharding"  # in the metadata of an NNX variable
SHARDING_KEYS = SHARDING_KEY, "sharding", "sharding_names"  # Flax still accepts the older two


def calling_modules() -> list[nn.Module | None]:
    """Returns the Linen modules whose calls are under way, outermost first."""
    return nn.module._context.module_stack


def cache_index() -> Any:
    """Returns where in its cache the calling attention layer has put the token that it decodes, or None.

    Flax does not pass this to an `attention_fn`, so it is read from the layer's frame. The search ends at any of JAX's
    transformations, which could reuse their trace for another token.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").startswith("jax."):
            break
        if isinstance(frame.f_locals.get("self"), nn.MultiHeadDotProductAttention | nnx.MultiHeadAttention):
            return frame.f_locals.get("cur_index")
    return None


def before_construction(cls: type, check: Callable[[Any, Any], None]) -> None:
    """Makes one of NNX's wrappers call `check(wrapper, layer_instance)` first, since it offers no hook."""
    construct = cls.__init__  # type: ignore[misc]

    @functools.wraps(construct)
    def __init__(self: Any, layer_instance: Any, *args: Any, **kwargs: Any) -> None:
        check(self, layer_instance)
        construct(self, layer_instance, *args, **kwargs)

    cls.__init__ = __init__  # type: ignore[misc]


def on_wrong_shape(hint: Callable[[Any], str | None]) -> None:
    """Adds `hint(value)` to the error that Linen raises for a parameter of the wrong shape, since it offers no hook."""
    param = Scope.param

    @functools.wraps(param)
    def with_hint(self: Scope, name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return param(self, name, *args, **kwargs)
        except ScopeParamShapeError as error:
            if note := hint(self.get_variable("params", name)):
                error.add_note(note)
            raise

    Scope.param = with_hint  # type: ignore[assignment]
