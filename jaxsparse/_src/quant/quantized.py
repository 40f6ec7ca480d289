"""Matrices of 8-bit or 4-bit codes with scales."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxsparse._src.core import compat, dtypes
from jaxsparse._src.core.diagnostics import describe, eagerly, first_true, is_traced, poison_matrices
from jaxsparse._src.core.format import matrix_class
from jaxsparse._src.core.grid import from_parts
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.sharding import replicate
from jaxsparse._src.quant.packed import Packed
from jaxsparse._src.quant.product import Options, dequantized_values, name_quantized, quantized_dot, unpacked
from jaxsparse._src.quant.scheme import (
    GROUP_MULTIPLE,
    Groups,
    Scheme,
    as_code_dtype,
    as_group_size,
    scale_key,
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class Quantized(SparseMatrix):
    """A `matrix` of 8-bit or 4-bit codes in any format, times a float32 `scale` for each column, row or group.

    Products read the codes, and `x @ q` has x's float dtype. They are fast when each scale belongs to one output
    feature. `map`, `sum` and the other operators work on `dequantize()`.

    Args:
        matrix: The codes `[..., k, n]`, in int8, float8_e4m3fn or int4.
        scale: `[..., 1, n]`, `[..., k, 1]` or `[..., 1, 1]`. With groups, `[..., ceil(k / group_size), n]` or
            `[..., k, ceil(n / group_size)]`.
        dtype: The float dtype that the matrix stands for.
        activations: Whether products also quantise each row of x, and so run on 8-bit tensor cores.
        group_size: How many consecutive entries share a scale, a multiple of 32. The last group may be short.
        code_dtype: int4, to store int8 codes that run from -8 to 7 in 4 bits.

    Raises:
        ValueError: A code is out of range. If it is traced, the scales of its matrix become NaN instead.
    """

    _stored: SparseMatrix  # `Packed`, if the codes have 4 bits
    # Scales for groups lie as the stored matrix does, so that a transposed view and its products copy none.
    _scales: jax.Array
    activations: bool
    _dtype: jnp.dtype
    _groups: Groups | None

    _trains = False

    def __init__(
        self,
        matrix: SparseMatrix,
        scale: ArrayLike,
        *,
        dtype: DTypeLike = jnp.float32,
        activations: bool = False,
        group_size: int | None = None,
        code_dtype: DTypeLike | None = None,
    ) -> None:
        if not isinstance(matrix, SparseMatrix) or matrix.dtype not in (*dtypes.EIGHT_BIT, dtypes.INT4):
            raise TypeError(
                f"Quantized takes a sparse matrix of int8, float8_e4m3fn or int4, not {name_of(matrix)}. "
                "Use jaxsparse.quantize."
            )
        if (dtype := jax.dtypes.canonicalize_dtype(dtype)) not in dtypes.FLOATS:
            raise TypeError(f"Quantized: dtype must be a float of 16 bits or more, not {dtype}")
        wanted = matrix.dtype if code_dtype is None else as_code_dtype(code_dtype, "Quantized: code_dtype")
        if wanted != matrix.dtype and (wanted, matrix.dtype) != (dtypes.INT4, jnp.int8):
            raise TypeError(f"Quantized: the codes of {matrix} cannot be stored as {wanted}")
        scale, groups = as_scale(scale), None
        if size := as_group_size(group_size, "Quantized"):
            by_rows = scale.shape[-2:] != Groups.of(size, -1, matrix.shape).scale_shape(matrix.shape)
            groups = Groups.of(size, -2 if by_rows else -1, matrix.shape)
        check_activations(activations, wanted, size, "Quantized")
        stored = Packed.of(matrix) if wanted == dtypes.INT4 else matrix
        self.__dict__.update(activations=bool(activations), _dtype=dtype, _groups=groups)
        self.__dict__.update(vars(self._holding(stored, self._as_stored(scale, stored))))
        if wanted != matrix.dtype:
            self.__dict__["_scales"] = _if_in_range(self._scales, matrix)

    def __post_init__(self) -> None:
        """Checks again before each use, since a tree's leaves can be swapped for anything."""
        self._stored.__post_init__()
        shape, scale, groups = self.shape, self._scale_type, self._groups
        if self.code_dtype not in (*dtypes.EIGHT_BIT, dtypes.INT4) or scale.dtype not in dtypes.FLOATS:
            raise TypeError(
                f"a Quantized needs 8-bit values and a float scale, not {describe(self.values)} and "
                f"{describe(scale)}. Casting every leaf of a tree destroys it: use astype on the matrix, or "
                "jaxsparse.split on the tree."
            )
        if groups and groups != Groups.of(groups.size, groups.axis, shape):
            raise ValueError(f"Quantized: {self._stored} was cut within a group of {groups.size}")
        allowed = [groups.scale_shape(shape)] if groups else [(1, shape[-1]), (shape[-2], 1), (1, 1)]
        batch = zip(scale.shape[-3::-1], shape[-3::-1], strict=False)
        if (
            scale.shape[-2:] not in allowed
            or scale.ndim > len(shape)
            or any(mine not in (1, theirs) for mine, theirs in batch)
        ):
            shapes = " or ".join(str(list(each)) for each in allowed[:2])
            hint = f" for groups of {groups.size}" if groups else ", unless group_size is given"
            raise ValueError(
                f"Quantized: the scale of {self._stored} must be {shapes}{hint}, not {describe(scale)}"
            )

    @property
    def scale(self) -> jax.Array:
        return self._as_stored(self._scales, self._stored)

    @property
    def matrix(self) -> SparseMatrix:
        """The matrix of the codes. Those of 4 bits are unpacked to int8."""
        return unpacked(self._stored)

    @property  # type: ignore[misc]
    def values(self) -> jax.Array:
        """The codes as they are stored, without their scales. Those of 4 bits lie two to a uint8."""
        return self._stored.values

    @property  # type: ignore[misc]
    def pattern(self) -> Pattern:
        return self._stored.pattern

    @property
    def dtype(self) -> jnp.dtype:
        return self._dtype

    @property
    def code_dtype(self) -> jnp.dtype:
        return dtypes.INT4 if isinstance(self._stored, Packed) else self.values.dtype

    @property
    def group_size(self) -> int | None:
        return self._groups.size if self._groups else None

    @property
    def mT(self) -> Self:
        if self._groups:
            return self._holding(self._stored.mT, self._scales, _groups=self._groups.flipped())
        return self._holding(self._stored.mT, _transposed(self._scales))

    def dequantize(self) -> SparseMatrix:
        """Returns the matrix of `dtype` that this stands for, at the same pattern."""
        self._check()
        codes = self.matrix
        return codes.with_values(
            dequantized_values(codes.values, self.pattern, self.scale, self.dtype, self._groups)
        )

    def with_matrix(self, matrix: SparseMatrix, scale: Any = None) -> Self:
        """Wraps another matrix of codes with these settings, and with these scales unless others are given."""
        return type(self)(
            matrix,
            self.scale if scale is None else scale,
            dtype=self.dtype,
            activations=self.activations,
            group_size=self.group_size,
            code_dtype=dtypes.INT4 if isinstance(self._stored, Packed) else None,
        )

    def with_values(self, values: ArrayLike) -> Self:
        """Returns a matrix with other codes, stored as `values` are, at the same pattern and scales."""
        if jnp.result_type(values) != self.values.dtype:
            raise TypeError(
                f"{self} takes {self.values.dtype} values, not {describe(values)}. Use dequantize() first."
            )
        return self._holding(self._stored.with_values(values), self._scales)

    def astype(self, dtype: DTypeLike) -> Any:
        """Changes the float dtype that the values stand for. Any other dtype gives a plain matrix."""
        if jnp.dtype(dtype) not in dtypes.FLOATS:
            return self.dequantize().astype(dtype)
        return self._holding(
            self._stored, as_scale(self._scales), _dtype=jax.dtypes.canonicalize_dtype(dtype)
        )

    def to_dense(self) -> jax.Array:
        return self.dequantize().to_dense()

    def map(self, fn: Callable[..., jax.Array], *others: SparseMatrix) -> Any:
        return self.dequantize().map(fn, *others)

    def __getattr__(self, name: str) -> Any:
        """Forwards the format's index leaves and settings, such as `meta` and `block_shape`."""
        if (stored := self.__dict__.get("_stored")) is not None:
            if name in self._children:
                return self._flatten()[0][self._children.index(name)]
            cls = (
                matrix_class(stored.pattern)
                if isinstance(getattr(stored, "pattern", None), Pattern)
                else type(stored)
            )
            if isinstance(getattr(cls, name, None), property):
                return getattr(self.matrix, name)
        return self._missing(name, name == "__jax_array__" and compat.is_jnp_converting())

    def __repr__(self) -> str:
        return name_quantized(self._stored, self._scale_type, self.dtype, self)

    @property
    def _children(self) -> tuple[str, ...]:  # type: ignore[override]
        return "packed" if isinstance(self._stored, Packed) else "matrix", scale_key(self.group_size)

    @property
    def _scheme(self) -> Scheme:
        axes = tuple(axis for axis in (-2, -1) if self._scale_type.shape[axis] != 1)
        return Scheme(self.code_dtype, axes, self._groups, self.activations)

    @property
    def _scale_type(self) -> Any:
        """Has the shape and dtype of `scale`, and takes no work."""
        leaf = self._scales
        return (
            self._as_stored(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), self._stored)
            if self._groups and hasattr(leaf, "dtype")
            else leaf
        )

    def _as_stored(self, scale: Any, stored: SparseMatrix) -> Any:
        """Converts `scale` to its leaf, or back."""
        return _transposed(scale) if self._groups and stored.pattern.transposed else scale

    def _holding(self, stored: SparseMatrix, scale: Any, **settings: Any) -> Self:
        """Returns a matrix with these leaves, which are checked."""
        matrix = object.__new__(type(self))
        matrix.__dict__.update(vars(self), _stored=stored, _scales=scale, **settings)
        matrix.__post_init__()
        if scale.shape[:-2] != stored.shape[:-2]:  # every leaf of a stack can be sliced
            matrix.__dict__["_scales"] = jnp.broadcast_to(scale, (*stored.shape[:-2], *scale.shape[-2:]))
        return matrix

    def _with_codes(self, codes: SparseMatrix, scale: Any) -> Self:
        """Works like `with_matrix`, on codes that are known to be in range."""
        groups = self._groups and Groups.of(self._groups.size, self._groups.axis, codes.shape)
        return self._holding(
            Packed.of(codes) if isinstance(self._stored, Packed) else codes,
            self._as_stored(scale, codes),
            _groups=groups,
        )

    def _with_pattern(self, pattern: Pattern) -> Self:
        return self._holding(self._stored._with_pattern(pattern), self._scales)

    def _map_storage(self, fn: Callable[[SparseMatrix], SparseMatrix]) -> Self:
        codes = self.matrix
        if (made := fn(codes)).values is codes.values and made.pattern.transposed == codes.pattern.transposed:
            return self._with_pattern(made.pattern)
        return self._with_codes(made, self.scale)

    def _entries_each(self, axis: int) -> int | None:
        """Returns how many entries along the axis share each scale, or None if one scale serves it all."""
        if self._groups:
            return self._groups.size if axis == self._groups.axis else 1
        return None if self.scale.shape[axis] == 1 else 1

    def _split_storage(self, fn: Callable[[SparseMatrix], SparseMatrix], axis: int) -> Self:
        parts, scale = fn(self.matrix), self.scale
        if (each := self._entries_each(axis)) is None:
            return self._with_codes(parts, scale[..., None, :, :])
        count, widths = parts.shape[-3], [(0, 0)] * scale.ndim
        if parts.shape[axis] % each and count > 1:
            raise ValueError(
                f"{count} parts of {parts.shape[axis]} would cut the groups of {self}. Take another count."
            )
        widths[axis] = (0, count * -(-parts.shape[axis] // each) - scale.shape[axis])
        return self._with_codes(parts, jnp.stack(jnp.split(jnp.pad(scale, widths), count, axis), -3))

    def _join_storage(self, fn: Callable[[SparseMatrix], SparseMatrix], axis: int, size: int) -> Any:
        """Dequantises parts whose scales the whole matrix could not have."""
        scale, each = self.scale, self._entries_each(axis)
        if each and (self.shape[axis] % each == 0 or self.shape[-3] == 1):
            return self._with_codes(fn(self.matrix), from_parts(scale, axis, -(-size // each)))
        first = replicate(scale, -3)[..., 0, :, :]
        if (
            not each
            and not is_traced(scale)
            and (np.asarray(scale) == np.asarray(first)[..., None, :, :]).all()
        ):
            return self._with_codes(fn(self.matrix), first)
        return fn(self.dequantize())

    def _slice_storage(self, fn: Callable[[SparseMatrix], SparseMatrix], rows: slice) -> Any:
        each = self._entries_each(-2)
        if each and rows.start % each:
            return fn(self.dequantize())
        scale = self.scale[rows.start // each : -(-rows.stop // each)] if each else self.scale
        return self._with_codes(fn(self.matrix), scale)

    def _stack(self, matrices: Sequence[Any], stack: Callable[[Any], Any]) -> Self:
        return self._with_codes(stack(q.matrix for q in matrices), jnp.stack([q.scale for q in matrices]))

    def _dot(self, x: jax.Array, bias: jax.Array | None = None, **options: Any) -> jax.Array:
        self._check()
        return _jitted_dot(self, x, bias, tuple(options.items()))

    def _divides(self, side: str, count: int) -> bool:
        axis = -2 if (side == "k") != self.pattern.transposed else -1
        packs_rows = isinstance(self._stored, Packed) and side == "k"
        unit = max(self._entries_each(axis) or 1, GROUP_MULTIPLE if packs_rows else 1)
        return super()._divides(side, count) and self.shape[axis] % (count * unit) == 0

    def _ones(self) -> SparseMatrix:
        return self.matrix._ones()

    def _leaf_sides(self) -> list[tuple[str | None, ...]]:
        return [
            *self._stored._leaf_sides(),
            ("n", "k") if self.pattern.transposed and not self._groups else ("k", "n"),
        ]

    def _failed(self, bad: jax.Array, unchecked: str) -> Self:
        return self._holding(self._stored, poison_matrices(self._scales, bad, unchecked))

    def _plain(self) -> SparseMatrix:
        return self.dequantize()

    def _scale(self, fn: Callable[[Any, Any], jax.Array], other: Any) -> Any:
        return self.dequantize()._scale(fn, other)

    def _flatten(self) -> Any:
        return (self._stored, self._scales), (self.activations, self._dtype, self._groups)

    def _flatten_with_keys(self) -> Any:
        children, static = self._flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, self._children), children, strict=True)), static

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        matrix = object.__new__(cls)
        matrix.__dict__.update(
            zip(("_stored", "_scales", "activations", "_dtype", "_groups"), (*children, *static), strict=True)
        )
        return matrix


@jax.jit(inline=True, static_argnums=3)
def _jitted_dot(q: Quantized, x: jax.Array, bias: jax.Array | None, options: Options) -> jax.Array:
    return quantized_dot(q._stored, q.scale, x, bias, q._scheme, q.dtype, options)


def _transposed(scale: Any) -> Any:
    if isinstance(scale, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((*scale.shape[:-2], *scale.shape[:-3:-1]), scale.dtype)
    return scale.mT if scale.ndim > 1 else scale


def name_of(w: Any) -> str:
    if isinstance(w, SparseMatrix):
        return str(w)
    return f"{type(w).__name__} of {describe(w)}" if hasattr(w, "to_dense") else describe(w)


def check_activations(activations: bool, code_dtype: jnp.dtype, group_size: int | None, caller: str) -> None:
    if activations and (group_size or code_dtype == dtypes.INT4):
        raise ValueError(
            f"{caller}: quantised activations run on 8-bit tensor cores, which take neither int4 nor groups. "
            "Use int8 or float8_e4m3fn with no group_size."
        )


def as_scale(scale: Any) -> Any:
    if isinstance(scale, jax.ShapeDtypeStruct):
        return scale
    if jnp.iscomplexobj(scale := jnp.asarray(scale)):
        raise TypeError(f"Quantized: the scale must be real, not {describe(scale)}")
    return scale.astype(jnp.float32)


def _if_in_range(scale: jax.Array, codes: SparseMatrix) -> jax.Array:
    """Raises if 4 bits cannot hold some int8 code or, if that is traced, makes NaN of its matrix's scales."""
    if isinstance(codes.values, jax.ShapeDtypeStruct):
        return scale
    with eagerly(codes):
        values = codes.pattern.cleared(codes.values)
        bad = (values < -8) | (values > 7)
    if is_traced(bad):
        return poison_matrices(scale, bad.any(range(codes.ndim - 2, bad.ndim)), "")
    if np.asarray(bad).any():
        index = first_true(bad)
        raise ValueError(
            f"Quantized: int4 codes run from -8 to 7, but values{list(index)} of {codes} is {np.asarray(values)[index]}"
        )
    return scale
