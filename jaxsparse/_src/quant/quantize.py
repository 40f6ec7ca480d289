"""Rounds a sparse matrix of floats to a `Quantized`."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxsparse._src.core import dtypes
from jaxsparse._src.core.grid import repeated
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.sharding import sharded_like
from jaxsparse._src.quant.packed import Packed
from jaxsparse._src.quant.product import spread_scales
from jaxsparse._src.quant.quantized import Quantized, check_activations, name_of
from jaxsparse._src.quant.rounding import round_to, scales_of
from jaxsparse._src.quant.scheme import Groups, as_code_dtype, as_group_size


def quantize(
    w: SparseMatrix,
    dtype: DTypeLike,
    axis: int = -2,
    activations: bool = False,
    *,
    group_size: int | None = None,
) -> Quantized:
    """Rounds a sparse matrix's values to 8 or 4 bits, with one scale for each slice along `axis`, or for each group.

    Whatever shares a scale with a NaN or an infinity becomes NaN. Works under `jit` and `vmap`, and has no derivative.

    Args:
        w: A sparse matrix of floats.
        dtype: int8, whose codes stay within 127; float8_e4m3fn; or int4, whose codes run from -8 to 7.
        axis: The axis that products sum over: -2 for `x @ w`, -1 for `w @ x`.
        activations: Whether products also quantise each row of x, with a straight-through gradient.
        group_size: How many consecutive entries along `axis` share a scale, stored or not. It is a multiple of 32,
            and the last group may be short.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> q = jaxsparse.quantize(jaxsparse.prune(jnp.array([[1.0], [-254.0], [2.0], [30.0]])), jnp.int8)
        >>> q.values[:2].ravel().tolist(), q.scale.tolist(), (jnp.ones(4) @ q).tolist()
        ([-127, 15], [[2.0]], [-224.0])
        >>> jaxsparse.quantize(jaxsparse.prune(jnp.ones((256, 8))), jnp.int4, group_size=128)
        Quantized(SemiSparse(int4[256,8], nse=1024), scale=float32[2,8], float32, group_size=128)
    """
    if not isinstance(w, SparseMatrix) or w.dtype not in dtypes.FLOATS:
        raise TypeError(
            f"quantize takes a sparse matrix of floats, such as jaxsparse.prune gives, not {name_of(w)}"
        )
    if axis not in (-2, -1, w.ndim - 2, w.ndim - 1):
        raise ValueError(f"quantize: axis must be one of the last two of {w}, not {axis!r}")
    axis, dtype = axis % w.ndim - w.ndim, as_code_dtype(dtype, "quantize: dtype")
    size = as_group_size(group_size, "quantize")
    check_activations(activations, dtype, size, "quantize")
    w, groups = w._plain(), Groups.of(size, axis, w.shape) if size else None
    w._check()
    values, scale = _round(w, dtype, axis, groups)
    codes = w.with_values(values)
    stored = Packed.of(codes) if dtype == dtypes.INT4 else codes
    scale = scale.mT if groups and w.pattern.transposed else scale
    return Quantized._unflatten((bool(activations), w.dtype, groups), (stored, scale))


@jax.jit(static_argnums=(1, 2, 3))
def _round(
    w: SparseMatrix, dtype: jnp.dtype, axis: int, groups: Groups | None
) -> tuple[jax.Array, jax.Array]:
    given = jax.lax.stop_gradient(w)
    w = given.astype(jnp.float32)
    if groups is None:
        scale = scales_of(given.values, w.pattern, dtype, axis, None)
        return round_to((w / scale).values, dtype), scale

    def scaled(w: SparseMatrix, scale: jax.Array) -> jax.Array:
        return w.pattern.cleared(w.values / spread_scales(w.pattern, scale, groups))

    scale = sharded_like(
        w.to_dense(), lambda w: scales_of(w.values, w.pattern, dtype, axis, groups.size), given
    )
    return round_to(sharded_like(w.values, scaled, w, scale), dtype), scale


def quantized_like(matrix: SparseMatrix, like: SparseMatrix) -> SparseMatrix:
    """Returns `matrix` with the quantisation and dtype of a layer's kernel `like`. Codes that suit it are kept."""
    if isinstance(matrix, Quantized) and not (isinstance(like, Quantized) and _can_hold(like, matrix)):
        matrix = matrix.astype(jnp.promote_types(like.dtype, jnp.float32))._plain()
    if not isinstance(like, Quantized):
        return matrix.astype(like.dtype)
    size, (*batch, k, n) = like.group_size, matrix.shape
    q = matrix if isinstance(matrix, Quantized) else quantize(matrix, like.code_dtype, group_size=size)
    rows = -(-k // size) if size else 1
    scale = q.scale if q.scale.shape[-2] in (1, rows) else repeated(q.scale, q.group_size // size, -2, rows)  # type: ignore[operator]
    scale = jnp.broadcast_to(scale, (*batch, rows, n)).astype(jnp.float32)
    stored = q._stored if q.code_dtype == like.code_dtype else q.matrix
    groups = Groups.of(size, -2, matrix.shape) if size else None
    return like._holding(stored, like._as_stored(scale, stored), _groups=groups)


def _can_hold(like: Quantized, q: Quantized) -> bool:
    """Whether a layer's codes are wide enough for those of `q`, and each of its groups lies within one of `q`."""
    if like.code_dtype != q.code_dtype and (like.code_dtype, q.code_dtype) != (jnp.int8, dtypes.INT4):
        return False
    if q._groups and q._groups.axis == -1:
        return False
    return q.scale.shape[-2] == 1 or bool(
        q.group_size and like.group_size and q.group_size % like.group_size == 0
    )
