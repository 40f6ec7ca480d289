"""Translates `jnp.matmul`'s conventions (sides, vectors, broadcasting, promotion) to those of our primitives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core import dtypes, epilogue, products
from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.epilogue import EpilogueArgs
from jaxsparse._src.core.format import unchecked
from jaxsparse._src.core.kernels import Product
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.sharding import broadcast

BACKENDS = (None, "xla", "native", "portable")
INT8_TERMS = 2**17  # a sum of fewer products of int8 cannot overflow int32


@functools.partial(
    jax.jit,
    inline=True,
    static_argnames=("sparse_first", "activation", "precision", "result_dtype", "backend", "quiet"),
)
def dot(
    values: jax.Array,
    pattern: Pattern,
    x: jax.Array,
    bias: jax.Array | None = None,
    scale: jax.Array | None = None,
    x_scale: jax.Array | None = None,
    unrounded: jax.Array | None = None,
    *,
    sparse_first: bool,
    activation: str | None = None,
    precision: Any = None,
    result_dtype: jnp.dtype | None = None,
    backend: str | None = None,
    quiet: bool = False,
) -> jax.Array:
    """Computes `activation(matrix @ x + bias)`, or the same with `x @ matrix`.

    An 8-bit matrix may come with a `scale` for each output feature, and x then with an `x_scale` for each token.
    These are shaped like the matrix and like x, but for a 1 along the axis that is summed over. The derivative
    with respect to such an x goes straight through to `unrounded`, the floats that it was rounded from.
    """
    operands = name_product(unchecked(values, pattern), x, sparse_first)
    axis = feature_axis(x, sparse_first)
    shape = result_shape(values, pattern, x, sparse_first, operands)
    if scale is None or result_dtype is None:
        dtype, result_dtype = choose_dtypes(values, x, result_dtype, operands)
    else:
        dtype = x.dtype
    _check_epilogue(bias, activation, shape, result_dtype, operands)

    # Kernels fuse a bias of one number per feature, and activate only floats.
    fused = bias is None or (
        bias.size == shape[axis] and bias.shape[axis:][:1] == (shape[axis],) and bias.ndim >= -axis
    )
    fused &= activation is None or jnp.issubdtype(result_dtype, jnp.floating)
    wanted = result_dtype if fused else dtypes.acc_dtype(result_dtype)
    product = plan(pattern, (axis, axis), dtype, wanted, precision, backend, operands)
    product = product.replace(activation=activation if fused else None, quiet=quiet)
    row = None
    if bias is not None and fused:
        as_given = bias.dtype == dtype and dtype in dtypes.HALVES
        row = bias.reshape(shape[axis]).astype(dtype if as_given else dtypes.acc_dtype(product.dtype))
    if scale is not None:
        scale = jnp.broadcast_to(
            jnp.squeeze(scale, -1 if sparse_first else -2), (*pattern.matrix_shape(values)[:-2], shape[axis])
        )
    if not dtypes.weight_only(dtype, values.dtype):
        values = values.astype(dtype)
    epilogue_args = EpilogueArgs(scale, x_scale, row, unrounded)
    y = _batched(values, pattern, x.astype(dtype), epilogue_args, product, sparse_first != pattern.transposed)
    return y.astype(result_dtype) if fused else epilogue.finish(y, bias, activation, result_dtype)


def name_product(matrix: Any, x: jax.Array, sparse_first: bool) -> str:
    return f"{matrix} @ {describe(x)}" if sparse_first else f"{describe(x)} @ {matrix}"


def feature_axis(x: jax.Array, sparse_first: bool) -> int:
    """Returns the axis that holds the features, in x and in the result."""
    return -2 if sparse_first and x.ndim > 1 else -1


def plan(
    pattern: Pattern,
    axes: tuple[int, int],
    dtype: jnp.dtype,
    result_dtype: jnp.dtype,
    precision: Any,
    backend: str | None,
    operands: str,
) -> Product:
    """Describes a product of `dtype` operands, whose result can be cast to `result_dtype` with one rounding."""
    check_backend(backend)
    if backend in ("native", "portable") and dtype not in dtypes.NATIVE:
        raise TypeError(f"cannot compute {operands} with backend={backend!r}: there is no kernel for {dtype}")
    # Lowering may happen outside a `jax.default_matmul_precision` block, so the default is read now.
    precision = jax.default_matmul_precision.value if precision is None else precision
    scalar = jax.ShapeDtypeStruct((1,), dtype)
    jax.eval_shape(functools.partial(jnp.dot, precision=precision), scalar, scalar)  # rejects a bad precision
    return Product(jax.tree.structure(pattern), axes, dtypes.written(dtype, result_dtype), precision, backend)


def check_backend(backend: Any) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")


def result_shape(
    values: jax.Array, pattern: Pattern, x: jax.Array, sparse_first: bool, operands: str
) -> tuple[int, ...]:
    axis = feature_axis(x, sparse_first)
    if problem := pattern.mismatch(values):
        raise TypeError(f"cannot compute {operands}: {problem}")
    if x.ndim == 0:
        raise TypeError(f"cannot compute {operands}: the dense operand is a scalar. Use * to scale.")
    inner, outer = pattern.shape[::-1] if sparse_first else pattern.shape
    if x.shape[axis] != inner:
        hint = " Did you mean its transpose, .T?" if x.shape[axis] == outer else ""
        raise TypeError(
            f"cannot compute {operands}: the dense operand has {x.shape[axis]} features where the sparse one "
            f"needs {inner}.{hint}"
        )
    try:
        batch = jnp.broadcast_shapes(pattern.matrix_shape(values)[:-2], x.shape[:-2])
    except (TypeError, ValueError):
        raise ValueError(f"cannot compute {operands}: their batch dimensions do not broadcast") from None
    core = list(x.shape[-2:])
    core[axis] = outer
    return (*batch, *core)


def choose_dtypes(a: Any, b: Any, result: jnp.dtype | None, operands: str) -> tuple[jnp.dtype, jnp.dtype]:
    """Returns the dtype that both operands take, and the result's."""
    try:
        dtype = jnp.result_type(a, b)
    except ValueError as error:
        raise TypeError(f"cannot compute {operands}: {error}") from None
    acc = dtypes.acc_dtype(dtype)
    if result is None:
        return dtype, acc if dtype == jnp.int8 else dtype
    if _kind(result) < _kind(dtype):
        raise TypeError(f"cannot compute {operands}: preferred_element_type={result} cannot hold its result")
    if dtype == jnp.int8 and result in dtypes.FLOATS[:3] and max((*a.shape, *b.shape, 0)) < INT8_TERMS:
        return dtype, result
    if _kind(result) > _kind(dtype) or result.itemsize > acc.itemsize:
        return np.promote_types(acc, result) if _kind(dtype) == 2 else result, result
    return dtype, result


def _kind(dtype: jnp.dtype) -> int:
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return next(i for i, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))


def _check_epilogue(
    bias: jax.Array | None, activation: str | None, shape: tuple[int, ...], dtype: jnp.dtype, operands: str
) -> None:
    exact = activation == "relu" and jnp.issubdtype(dtype, jnp.integer)
    if activation is not None and not exact and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"activation={activation!r} needs a real float result, but {operands} gives {dtype}")
    if bias is None:
        return
    if bias.ndim > len(shape) or any(
        b not in (1, s) for b, s in zip(bias.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"the bias {describe(bias)} does not broadcast to {shape}, the shape of {operands}")
    if _kind(bias.dtype) > _kind(dtype):
        raise TypeError(f"the bias {describe(bias)} does not fit {dtype}, the dtype of {operands}")


def _batched(
    values: jax.Array,
    pattern: Pattern,
    x: jax.Array,
    epilogue_args: EpilogueArgs,
    product: Product,
    transposed: bool,
) -> jax.Array:
    """Treats the batch dimensions along which the matrix would broadcast as tokens, so that it is never copied."""
    stack = pattern.matrix_shape(values)[:-2]
    if not stack:
        return products.matmul(x, values, jax.tree.leaves(pattern), product, transposed, epilogue_args)
    batch = jnp.broadcast_shapes(stack, x.shape[:-2])
    ones = [i for i, size in enumerate(stack) if size == 1]
    own = [len(batch) - len(stack) + i for i in range(len(stack)) if i not in ones]
    shared = [i for i in ones if i < len(pattern.batch_shape)]
    index = [jnp.squeeze(leaf, shared) for leaf in jax.tree.leaves(pattern)]

    def arrange(dense: jax.Array) -> jax.Array:
        shape = (*batch, *dense.shape[-2:])
        dims, theirs = (
            range(len(shape) - dense.ndim, len(shape)),
            range(len(stack) - len(batch), len(stack)),
        )
        return jnp.moveaxis(broadcast(dense, shape, dims, values, theirs), own, range(len(own)))

    epilogue_args = epilogue_args._replace(
        scale=None if epilogue_args.scale is None else jnp.squeeze(epilogue_args.scale, ones),
        x_scale=None if epilogue_args.x_scale is None else arrange(epilogue_args.x_scale),
        unrounded=None if epilogue_args.unrounded is None else arrange(epilogue_args.unrounded),
    )
    y = products.matmul(arrange(x), jnp.squeeze(values, ones), index, product, transposed, epilogue_args)
    return jnp.moveaxis(y, range(len(own)), own)
