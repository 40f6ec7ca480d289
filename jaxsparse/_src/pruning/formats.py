"""Decides whether a model's kernel is worth storing sparse, and in which format."""

import math
from typing import NamedTuple

from jaxsparse._src.core import dtypes
from jaxsparse._src.core.survey import Candidate, Survey
from jaxsparse._src.ops.choose import choose
from jaxsparse._src.pruning.weights import Weight


class Verdict(NamedTuple):
    density: float  # the share of entries that are not zero
    reason: str  # why the kernel should stay dense, if it should
    chosen: Candidate | None = None
    survey: Survey | None = None


def judge(kernel: Weight) -> Verdict:
    """Chooses the smallest format that pays. A stack needs one format for all of its matrices."""
    dtype = kernel.value.dtype
    if dtype not in dtypes.FLOATS or 0 in kernel.shape:
        return Verdict(1.0, "empty" if 0 in kernel.shape else f"{dtype} needs its scales")
    survey = Survey.of(map(kernel.on_host, range(kernel.count)), axis=-2)
    density = sum(survey.counts) / math.prod(kernel.shape)
    if not 0 < density < 0.99:
        return Verdict(density, "not pruned" if density else "all zeros, so taken for untrained")
    chosen, reason = choose(survey, for_speed=True)
    return Verdict(density, reason, chosen, survey)
