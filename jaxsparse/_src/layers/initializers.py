"""How a sparse layer starts."""

import math

import jax

from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.semi.pattern import SemiPattern


def random_semi_pattern(key: jax.Array, in_features: int, out_features: int) -> SemiPattern:
    return SemiPattern.from_scores(jax.random.bits(key, (in_features, out_features), "uint16"))


def initial_values(kernel: jax.Array, pattern: Pattern) -> jax.Array:
    """A fresh dense kernel's entries at a random pattern, scaled to keep the dense layer's output variance."""
    gain = math.sqrt(math.prod(pattern.shape) / max(1, pattern.nse))
    return pattern.gather(kernel.mT if pattern.transposed else kernel) * gain
