"""What the name and shape of a weight say about its use, where no layer's class does."""

import dataclasses
import math
import re
from collections.abc import Container, Sequence

import jax.numpy as jnp

from jaxsparse._src.core.dense_weights import Roles
from jaxsparse._src.pruning.weights import Weight

# These words mark what is not a linear kernel.
_NORM = re.compile(r"norm|(?<![a-z])(ln|lnf|bn|rms)(?![a-z])", re.IGNORECASE)
_OTHER_LAYER = re.compile(rf"{_NORM.pattern}|embed|(?<![a-z])(emb|wte|wpe|pos|conv)(?![a-z])", re.IGNORECASE)
_STATISTIC = re.compile(r"running|(?<![a-z])(mean|var|variance|std|eps|epsilon)(?![a-z])", re.IGNORECASE)
_OTHER_LEAF = re.compile(r"bias|scale|gamma|beta", re.IGNORECASE)
_MAYBE_VECTOR = re.compile(r"^(b[qkvo]?|g)(?![a-z])|_b$", re.IGNORECASE)
_CONVOLUTION = re.compile(r"(^|/)(Scan|Vmap|Checkpoint|Jit)*Conv(Transpose|Local)?_\d+/kernel$")
_OUTPUTS_FIRST = re.compile(r"(^|[./])(weight|(in|q|k|v)_proj_weight|weight_(ih|hh|hr)(_l\d+(_reverse)?)?)$")
_EXPERTS = re.compile(r"expert|(?<![a-z])moe", re.IGNORECASE)


def is_kernel(path: str) -> bool:
    return path.rpartition("/")[2] == "kernel"


def is_convolution(path: str) -> bool:
    """Whether Linen has named its layer as a convolution."""
    return bool(_CONVOLUTION.search(path))


def has_outputs_first(path: str) -> bool:
    """Whether it has a name that torch and Equinox give to an `[out, in]` weight."""
    return bool(_OUTPUTS_FIRST.search(path))


def may_be_linear(path: str, maybe_vectors: bool) -> bool:
    """Whether nothing in its name speaks against it. With `maybe_vectors`, it is one row or lies beside a stack."""
    leaf = path.rpartition("/")[2]
    return not (
        _OTHER_LAYER.search(path)
        or _OTHER_LEAF.search(leaf)
        or (maybe_vectors and _MAYBE_VECTOR.search(leaf))
    )


def is_norm_or_bias(path: str) -> bool:
    """Whether its name is that of a bias, or of what a norm learns."""
    leaf = path.rpartition("/")[2]
    named = _NORM.search(path) or _OTHER_LEAF.search(leaf) or _MAYBE_VECTOR.search(leaf)
    return bool(named) and not _STATISTIC.search(leaf)


def with_experts(weights: Sequence[Weight], of_other_layers: Container[str] = ()) -> list[Weight]:
    """Counts bare parameters that look like experts as linear kernels, so that they are never passed over.

    Their axes stay unknown, so the caller has to count them or to leave them out. `of_other_layers` holds the paths
    of weights whose layers are known to be something else. Any other bare matrix is marked as unknown.
    """
    linear = [weight.value.shape for weight in weights if weight.linear]
    routers, size = {shape[-2:] for shape in linear}, sum(map(math.prod, linear))
    stacks = {weight.value.shape[:-2] for weight in weights if weight.value.ndim > 2}

    def is_unknown(weight: Weight) -> bool:
        path, shape = weight.path, weight.value.shape
        if weight.linear or path in of_other_layers or not jnp.issubdtype(weight.value.dtype, jnp.floating):
            return False
        return not is_convolution(path) and all(
            may_be_linear(each, shape[:-1] in stacks) for each in weight.paths
        )

    def looks_like_experts(weight: Weight) -> bool:
        path, shape = weight.path, weight.value.shape
        named = bool(_EXPERTS.search(path))
        if len(shape) == 2:
            return named and min(shape) > 1
        routed = any((width, count) in routers for count in shape[:-2] for width in shape[-2:] if count > 1)
        return named or routed or (1 not in shape and math.prod(shape) > size > 0)

    def as_linear(weight: Weight) -> Weight:
        roles = Roles.counted(0, 1, 1) if weight.value.ndim == 2 and is_kernel(weight.path) else None
        return dataclasses.replace(weight, linear=True, roles=roles, obstacle="it is a bare parameter")

    def marked(weight: Weight) -> Weight:
        if not is_unknown(weight):
            return weight
        if looks_like_experts(weight):
            return as_linear(weight)
        is_matrix = sum(size > 1 for size in weight.value.shape) > 1
        return dataclasses.replace(weight, is_unknown=is_matrix)

    return list(map(marked, weights))
