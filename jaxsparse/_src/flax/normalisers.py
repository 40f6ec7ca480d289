"""Keeps sparse layers out of Flax's `WeightNorm` and `SpectralNorm`.

Those wrappers rescale the parameters behind a layer's back, and would take its stored values for a dense kernel.
Flax tells a layer nothing of its wrapper, so `compat` has to reach into Flax.
"""

from typing import Any, NoReturn

from flax import linen as nn
from flax import nnx

from jaxsparse._src.flax import compat
from jaxsparse._src.flax.variables import Pattern


def _refuse(wrapper: Any, layer: str) -> NoReturn:
    raise TypeError(
        f"{type(wrapper).__name__} needs a dense kernel, but {layer} holds only its stored values. "
        "Wrap a dense layer, or leave the wrapper out."
    )


def check_not_normalised(layer: nn.Module) -> None:
    """Raises if a Linen layer is being called from inside one of the wrappers."""
    for caller in compat.calling_modules():
        if isinstance(caller, nn.WeightNorm | nn.SpectralNorm):
            _refuse(caller, f"the {type(layer).__name__} at {'/'.join(layer.path)!r}")


def guard_nnx_wrappers() -> None:
    """Makes the NNX wrappers refuse a sparse layer when they are built, before they have changed its values."""

    def check(wrapper: Any, layer: Any) -> None:
        if any(isinstance(node, Pattern) for _, node in nnx.iter_graph(layer)):
            _refuse(wrapper, "a sparse layer")

    for cls in nnx.WeightNorm, nnx.SpectralNorm:
        compat.before_construction(cls, check)
