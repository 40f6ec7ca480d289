"""The experts of a mixture, which torch keeps under numbered names or fused into one tensor, and JAX in a stack."""

import re
from typing import Any

import numpy as np

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.ops import choose

_NUMBERED = re.compile(r"(.*experts)[./](\d+)[./](.+)")
_FUSED = re.compile(r".*experts[./].+")


def numbered(name: str) -> tuple[str, int] | None:
    """Splits `experts.3.up_proj.weight` into `experts.up_proj.weight` and 3."""
    match = _NUMBERED.fullmatch(name)
    return match and (f"{match[1]}.{match[3]}", int(match[2]))


def is_fused(name: str, weight: Any) -> bool:
    return bool(_FUSED.fullmatch(name)) and not numbered(name) and weight.ndim == 3


def compressed(dense: np.ndarray) -> SparseMatrix | None:
    """Stores fused experts in the best format. Most models have `[experts, out, in]`, but some `[experts, in, out]`."""
    if not dense.any():  # as for a matrix, it is taken for untrained
        return None
    found = choose.compress_stack(dense)
    if found is not None and found.pattern.format == "bitmap":
        other = choose.compress_stack(np.ascontiguousarray(dense.swapaxes(1, 2)))
        return other.mT if other is not None and other.pattern.format == "semi" else found
    return found


def mixture_of(path: str) -> str:
    """Returns the start of a path, which the stacks of one mixture share."""
    return path.rpartition("experts")[0]
