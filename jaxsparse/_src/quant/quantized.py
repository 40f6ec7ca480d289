"""Matrices of 8-bit values with scales."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxsparse._src.core import compat, dtypes
from jaxsparse._src.core.diagnostics import describe, is_traced
from jaxsparse._src.core.grid import from_parts
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.sharding import replicate
from jaxsparse._src.quant.product import dequantized_values, name_quantized, quantized_dot
from jaxsparse._src.quant.rounding import magnitudes, round_to, scale_for
from jaxsparse._src.quant.scheme import Scheme, as_code_dtype, scheme_of


@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class Quantized(SparseMatrix):
    """An int8 or float8_e4m3fn `matrix` of any format, times a float32 `scale` for each column or each row.

    Products read the 8-bit values, and `x @ q` has x's float dtype. They are fast when the scales belong to the
    output features. `map`, `sum` and the other operators work on `dequantize()`.

    Args:
        matrix: The 8-bit matrix, `[..., k, n]`.
        scale: `[..., 1, n]`, `[..., k, 1]` or `[..., 1, 1]`.
        dtype: The float dtype that the matrix stands for.
        activations: Whether products also quantise each row of x, and so run on 8-bit tensor cores.
    """

    matrix: SparseMatrix
    scale: jax.Array
    activations: bool
    _dtype: jnp.dtype

    _trains = False

    def __init__(
        self,
        matrix: SparseMatrix,
        scale: ArrayLike,
        *,
        dtype: DTypeLike = jnp.float32,
        activations: bool = False,
    ) -> None:
        if not isinstance(matrix, SparseMatrix) or matrix.dtype not in dtypes.EIGHT_BIT:
            raise TypeError(
                f"Quantized takes a sparse matrix of int8 or float8_e4m3fn, not {_name(matrix)}. "
                "Use jaxsparse.quantize."
            )
        if (dtype := jax.dtypes.canonicalize_dtype(dtype)) not in dtypes.FLOATS:
            raise TypeError(f"Quantized: dtype must be a float of 16 bits or more, not {dtype}")
        if not isinstance(scale, jax.ShapeDtypeStruct):
            if jnp.iscomplexobj(scale := jnp.asarray(scale)):
                raise TypeError(f"Quantized: the scale must be real, not {describe(scale)}")
            scale = scale.astype(jnp.float32)
        self.__dict__.update(matrix=matrix, scale=scale, activations=bool(activations), _dtype=dtype)
        self.__post_init__()
        if self.scale.shape[:-2] != matrix.shape[:-2]:  # every leaf of a stack can be sliced
            self.__dict__["scale"] = jnp.broadcast_to(
                self.scale, (*matrix.shape[:-2], *self.scale.shape[-2:])
            )

    def __post_init__(self) -> None:
        """Checks again before each use, since a tree's leaves can be swapped for anything."""
        self.matrix.__post_init__()
        shape, scale = self.matrix.shape, self.scale
        if self.matrix.dtype not in dtypes.EIGHT_BIT or scale.dtype not in dtypes.FLOATS:
            raise TypeError(
                f"a Quantized needs 8-bit values and a float scale, not {describe(self.values)} and "
                f"{describe(scale)}. Casting every leaf of a tree destroys it: use astype on the matrix, or "
                "jaxsparse.split on the tree."
            )
        fits = all(mine in (1, theirs) for mine, theirs in zip(scale.shape[::-1], shape[::-1], strict=False))
        if not fits or not 2 <= scale.ndim <= len(shape) or 1 not in scale.shape[-2:]:
            raise ValueError(
                f"Quantized: the scale of {self.matrix} must be [1, {shape[-1]}] or [{shape[-2]}, 1], "
                f"not {describe(scale)}"
            )

    @property  # type: ignore[misc]
    def values(self) -> jax.Array:
        """The 8-bit values, without their scales."""
        return self.matrix.values

    @property  # type: ignore[misc]
    def pattern(self) -> Pattern:
        return self.matrix.pattern

    @property
    def dtype(self) -> jnp.dtype:
        return self._dtype

    @property
    def mT(self) -> Self:
        scale = self.scale
        if isinstance(scale, jax.ShapeDtypeStruct):
            return self.with_matrix(self.matrix.mT, jax.eval_shape(jnp.matrix_transpose, scale))
        return self.with_matrix(self.matrix.mT, scale.mT)

    def dequantize(self) -> SparseMatrix:
        """Returns the matrix of `dtype` that this stands for, at the same pattern."""
        self._check()
        return self.matrix.with_values(dequantized_values(self.values, self.pattern, self.scale, self.dtype))

    def with_matrix(self, matrix: SparseMatrix, scale: Any = None) -> Self:
        """Wraps another 8-bit matrix with these settings, and with these scales unless others are given."""
        return type(self)(
            matrix, self.scale if scale is None else scale, dtype=self.dtype, activations=self.activations
        )

    def with_values(self, values: ArrayLike) -> Self:
        """Returns a matrix with other 8-bit values at the same pattern and scales."""
        if jnp.result_type(values) != self.values.dtype:
            raise TypeError(
                f"{self} takes {self.values.dtype} values, not {describe(values)}. Use dequantize() first."
            )
        return self.with_matrix(self.matrix.with_values(values))

    def astype(self, dtype: DTypeLike) -> Any:
        """Changes the float dtype that the values stand for. Any other dtype gives a plain matrix."""
        if jnp.dtype(dtype) not in dtypes.FLOATS:
            return self.dequantize().astype(dtype)
        return type(self)(self.matrix, self.scale, dtype=dtype, activations=self.activations)

    def to_dense(self) -> jax.Array:
        return self.dequantize().to_dense()

    def to_coo(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.dequantize().to_coo()

    def map(self, fn: Callable[..., jax.Array], *others: SparseMatrix) -> Any:
        return self.dequantize().map(fn, *others)

    def sum(self, axis: int | Sequence[int] | None = None) -> jax.Array:
        return self.dequantize().sum(axis)

    def __getattr__(self, name: str) -> Any:
        """Forwards the format's index leaves and settings, such as `meta` and `block_shape`."""
        if "matrix" in self.__dict__ and isinstance(getattr(type(self.matrix), name, None), property):
            return getattr(self.matrix, name)
        return self._missing(name, name == "__jax_array__" and compat.is_jnp_converting())

    def __repr__(self) -> str:
        return name_quantized(self.matrix, self.scale, self.dtype, self.activations)

    @property
    def _scheme(self) -> Scheme:
        return Scheme.of(self.values.dtype, self.pattern.shape, self.scale.shape, self.activations)

    def _map_storage(self, fn: Callable[[SparseMatrix], SparseMatrix]) -> Self:
        return self.with_matrix(fn(self.matrix))

    def _split_storage(self, fn: Callable[[SparseMatrix], SparseMatrix], axis: int) -> Self:
        parts, scale = fn(self.matrix), self.scale
        if scale.shape[axis] == 1:
            return self.with_matrix(parts, scale[..., None, :, :])
        count, widths = parts.shape[-3], [(0, 0)] * scale.ndim
        widths[axis] = (0, count * parts.shape[axis] - scale.shape[axis])
        return self.with_matrix(parts, jnp.stack(jnp.split(jnp.pad(scale, widths), count, axis), -3))

    def _join_storage(self, fn: Callable[[SparseMatrix], SparseMatrix], axis: int, size: int) -> Any:
        """Dequantises parts that differ in a scale which the whole matrix could have only once."""
        scale = self.scale
        if scale.shape[axis] > 1:
            return self.with_matrix(fn(self.matrix), from_parts(scale, axis, size))
        first = replicate(scale, -3)[..., 0, :, :]
        if not is_traced(scale) and (np.asarray(scale) == np.asarray(first)[..., None, :, :]).all():
            return self.with_matrix(fn(self.matrix), first)
        return fn(self.dequantize())

    def _slice_storage(self, fn: Callable[[SparseMatrix], SparseMatrix], rows: slice) -> Self:
        return self.with_matrix(fn(self.matrix), self.scale if len(self.scale) == 1 else self.scale[rows])

    def _stack(self, matrices: Sequence[Any], stack: Callable[[Any], Any]) -> Self:
        return self.with_matrix(stack(q.matrix for q in matrices), jnp.stack([q.scale for q in matrices]))

    def _dot(self, x: jax.Array, bias: jax.Array | None = None, **options: Any) -> jax.Array:
        self._check()
        return quantized_dot(
            self.values, self.pattern, self.scale, x, bias, self._scheme, self.dtype, tuple(options.items())
        )

    def _leaf_sides(self) -> list[tuple[str | None, ...]]:
        return [*self.matrix._leaf_sides(), ("n", "k") if self.pattern.transposed else ("k", "n")]

    def _plain(self) -> SparseMatrix:
        return self.dequantize()

    def _scale(self, fn: Callable[[Any, Any], jax.Array], other: Any) -> Any:
        return self.dequantize()._scale(fn, other)

    def _flatten(self) -> Any:
        return (self.matrix, self.scale), (self.activations, self._dtype)

    def _flatten_with_keys(self) -> Any:
        return [
            (jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in ("matrix", "scale")
        ], self._flatten()[1]

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        matrix = object.__new__(cls)
        matrix.__dict__.update(
            zip(("matrix", "scale", "activations", "_dtype"), (*children, *static), strict=True)
        )
        return matrix


def quantize(w: SparseMatrix, dtype: DTypeLike, axis: int = -2, activations: bool = False) -> Quantized:
    """Rounds a sparse matrix's values to 8 bits, symmetrically, with one scale for each slice along `axis`.

    A slice that holds a NaN or an infinity becomes NaN. Works under `jit` and `vmap`, and has no derivative.

    Args:
        w: A sparse matrix of floats.
        dtype: int8, whose values stay within 127, or float8_e4m3fn.
        axis: The axis that products sum over: -2 for `x @ w`, -1 for `w @ x`.
        activations: Whether products also quantise each row of x, with a straight-through gradient.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> q = jaxsparse.quantize(jaxsparse.prune(jnp.array([[1.0], [-254.0], [2.0], [30.0]])), jnp.int8)
        >>> q.values[:2].ravel().tolist(), q.scale.tolist(), (jnp.ones(4) @ q).tolist()
        ([-127, 15], [[2.0]], [-224.0])
    """
    if not isinstance(w, SparseMatrix) or w.dtype not in dtypes.FLOATS:
        raise TypeError(
            f"quantize takes a sparse matrix of floats, such as jaxsparse.prune gives, not {_name(w)}"
        )
    if axis not in (-2, -1, w.ndim - 2, w.ndim - 1):
        raise ValueError(f"quantize: axis must be one of the last two of {w}, not {axis!r}")
    w = w._plain()
    w._check()
    values, scale = _round(w, as_code_dtype(dtype, "quantize: dtype"), axis % w.ndim - w.ndim)
    return Quantized(w.with_values(values), scale, dtype=w.dtype, activations=activations)


def _name(w: Any) -> str:
    return str(w) if isinstance(w, SparseMatrix) else describe(w)


@jax.jit(static_argnums=(1, 2))
def _round(w: SparseMatrix, dtype: jnp.dtype, axis: int) -> tuple[jax.Array, jax.Array]:
    w = jax.lax.stop_gradient(w).astype(jnp.float32)
    largest = w.pattern.largest(w.map(magnitudes).values, -3 - axis if w.pattern.transposed else axis)
    scale = scale_for(largest.mT if w.pattern.transposed else largest, dtype)
    return round_to((w / scale).values, dtype), scale


def quantized_like(matrix: SparseMatrix, like: SparseMatrix) -> SparseMatrix:
    """Returns `matrix` with the quantisation and dtype of a layer's kernel `like`. Codes that suit it are kept."""
    mine, theirs = scheme_of(matrix), scheme_of(like)
    if mine and not (theirs and mine.code_dtype == theirs.code_dtype and -2 not in mine.scale_axes):
        matrix = matrix.astype(jnp.promote_types(like.dtype, jnp.float32))._plain()
    if theirs is None:
        return matrix.astype(like.dtype)
    codes = matrix if isinstance(matrix, Quantized) else quantize(matrix, theirs.code_dtype)
    scale = jnp.broadcast_to(codes.scale, (*codes.shape[:-2], 1, codes.shape[-1]))
    return Quantized(codes.matrix, scale, dtype=like.dtype, activations=theirs.activations)
