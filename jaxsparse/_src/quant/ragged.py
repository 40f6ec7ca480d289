"""The operands of a ragged product with a quantised stack."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dtypes
from jaxsparse._src.core.format import format_of
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.row_groups import group_of_each
from jaxsparse._src.core.sharding import if_explicit, replicate
from jaxsparse._src.quant.product import as_floats, dequantized_values, straight_through, with_codes
from jaxsparse._src.quant.quantized import Quantized
from jaxsparse._src.quant.rounding import quantize_rows


class Operands(NamedTuple):
    x: jax.Array
    values: jax.Array
    pattern: Pattern
    finish: Callable[[jax.Array], jax.Array] | None = None  # scales the sums, if the values are codes


def ragged_operands(
    x: jax.Array, q: Quantized, sizes: jax.Array, backend: str | None, operands: str
) -> Operands:
    """Quantised activations are rounded as in any product, and then multiplied as floats."""
    scheme, codes, inputs = q._scheme, q.matrix.values, as_floats(x, q.dtype, q._scheme, operands)
    if scheme.activations and x.dtype != scheme.code_dtype:
        inputs = straight_through(inputs, *quantize_rows(x, -1, scheme.code_dtype, backend))
    by_column = not scheme.groups and -2 not in scheme.scale_axes and inputs.dtype in dtypes.FLOATS[:3]
    if by_column and (q.pattern.transposed or not format_of(q.pattern).coded) and len(sizes):
        scales = replicate(q.scale[:, 0], 0)
        of_rows = scales.at[group_of_each(sizes, len(x))].get(
            mode="fill", fill_value=0, out_sharding=if_explicit(scales)
        )
        return Operands(inputs, jax.lax.stop_gradient(codes), q.pattern, lambda y: y * of_rows)
    values = dequantized_values(codes, q.pattern, q.scale, jnp.finfo(inputs.dtype).dtype, scheme.groups)
    return Operands(inputs, values, with_codes(q._stored, q.scale, scheme, -2))
