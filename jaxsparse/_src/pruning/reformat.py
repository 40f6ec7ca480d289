"""Swapping the kernels of a whole model for sparse matrices."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.flax.copying import unshared
from jaxsparse._src.ops.choose import pack_stack
from jaxsparse._src.ops.conform import as_kernel, labelled, standing_like, with_kernel_shape
from jaxsparse._src.ops.panels import as_matrix, part_pattern
from jaxsparse._src.ops.placing import place_like, place_matrix, replicated
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.pruning import formats
from jaxsparse._src.pruning.tracing import Apply, examined
from jaxsparse._src.pruning.weights import Axes, Weight, Where, kernels
from jaxsparse._src.quant import quantize as quant
from jaxsparse._src.quant.scheme import as_options, scheme_of

Func = Callable[[jax.Array], SparseMatrix | None]


def reformat_model(
    model: Any,
    func: Func | None = None,
    *,
    quantize: DTypeLike | None = None,
    group_size: int | None = None,
    apply: Apply | None = None,
    data: Iterable[Any] | None = None,
    where: Where | None = None,
    axes: Axes | None = None,
) -> Any:
    """Returns a new model whose pruned kernels are sparse matrices. `report` shows what became of each.

    By default each kernel takes a format that holds it exactly, is smaller, and is faster than dense at few tokens,
    or else stays as it is. With `apply` and `data`, `rewrite(apply)` runs the result, whatever the model. Stock NNX
    layers are replaced by sparse ones, and need no more. What layers shared, they still share.

    Args:
        model: An NNX module, Linen variables, or any pytree of parameters. It is not changed.
        func: Maps a dense kernel `[..., in, out]` to a matrix, which may be quantised, to `Panels`, or to None to
            leave it.
        quantize: int4, int8 or float8_e4m3fn, to quantise each kernel that is sparse afterwards.
        group_size: How many inputs share a scale, as in `jaxsparse.quantize`.
        apply: Runs the model, as in `prune_model`.
        data: Batches for `apply`, of which only the first is traced.
        where: Picks kernels by their paths, as in `prune_model`.
        axes: Counts the axes of larger weights, as in `prune_model`.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> jaxsparse.reformat_model(jaxsparse.prune_model({"w": jnp.ones((64, 8))}))
        {'w': SemiSparse(float32[64,8], nse=256)}
    """
    if func is not None and not callable(func):
        raise TypeError(
            f"reformat_model: func must be a function of a kernel, such as CSC.from_dense, not {func!r}"
        )
    code_dtype, group_size = as_options(quantize, group_size, "reformat_model")
    (whole, weights, *_), values = examined(model, apply, data, axes, "reformat_model", layers=True), {}
    for kernel in kernels(weights, where, axes, "reformat_model", to_replace=True):
        try:
            matrix = (
                None if scheme_of(kernel.value) else _chosen(kernel) if func is None else _made(kernel, func)
            )
            if code_dtype is not None:
                matrix = _quantized(kernel, matrix, code_dtype, group_size)
        except Exception as error:
            error.add_note(
                f"reformat_model was converting {kernel.path!r}, which is {describe(kernel.value)}."
            )
            raise
        if matrix is not None:
            values[kernel.path] = jax.block_until_ready(_in_place_of(kernel, matrix))
    if code_dtype is not None and not values:
        warnings.warn(
            "reformat_model quantised nothing, because no kernel is sparse enough. Call prune_model first.",
            stacklevel=2,
        )
    return unshared(whole.rebuilt(values), model)


def _chosen(kernel: Weight) -> SparseMatrix | None:
    """Converts a kernel to the format that pays. A sparse kernel changes only if that makes it smaller.

    Panels stay, in spite of their padding, unless they have been pruned further.
    """
    _, _, chosen, survey = formats.judge(kernel)
    if chosen is None or survey is None:
        return None
    if is_matrix(old := kernel.value):
        in_panels = part_pattern(old.pattern) is not old.pattern
        pruned_further = in_panels and sum(survey.counts) < old.pattern.cleared(old._ones().values).sum()
        if chosen.nbytes * kernel.count >= old.nbytes or (in_panels and not pruned_further):
            return None
    return pack_stack(kernel.on_host, kernel.shape[:-2], survey, chosen)


def _made(kernel: Weight, func: Func) -> SparseMatrix | None:
    dense = jax.tree.map(lambda leaf: place_like(leaf, replicated(leaf)), kernel.value)
    matrix = func(
        kernel.known_roles.as_matrices(dense.to_dense() if is_matrix(dense) else jnp.asarray(dense))
    )
    if matrix is None:
        return None
    if not isinstance(matrix := as_matrix(matrix), SparseMatrix):
        raise TypeError(f"reformat_model: func must give a sparse matrix or None, not {describe(matrix)}")
    if matrix.shape != kernel.shape:
        raise ValueError(f"reformat_model: func gave {matrix} for a kernel of shape {kernel.shape}")
    if not jnp.issubdtype(matrix.dtype, jnp.floating):
        raise TypeError(f"reformat_model: func gave {matrix}, which has no scales. Use jaxsparse.quantize.")
    return as_kernel(matrix)


def _quantized(
    kernel: Weight, matrix: SparseMatrix | None, code_dtype: jnp.dtype, group_size: int | None
) -> SparseMatrix | None:
    """Quantises the kernel's new matrix, or the one that it has already."""
    if matrix is None and is_matrix(old := kernel.value):
        matrix = old.mT if kernel.known_roles.is_transpose else old
    scheme = scheme_of(matrix)
    if scheme and (scheme.code_dtype, scheme.group_size) != (code_dtype, group_size):
        raise ValueError(
            f"reformat_model: {kernel.path!r} is {scheme} already, and a second rounding loses more. Start from the "
            "floats or from to_dense_model, or leave it out with where=."
        )
    if matrix is None or scheme:
        return matrix
    return quant.quantize(matrix, code_dtype, group_size=group_size)


def _in_place_of(kernel: Weight, matrix: SparseMatrix) -> SparseMatrix:
    old, roles = kernel.value, kernel.known_roles
    if roles.is_transpose:
        matrix = matrix.mT
    elif not is_matrix(old):
        matrix = with_kernel_shape(matrix, *roles.recorded(old.shape))
    return place_matrix(labelled(standing_like(matrix, old) if is_matrix(old) else matrix, kernel.path), old)
