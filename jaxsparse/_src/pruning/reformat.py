"""Swapping the kernels of a whole model for sparse matrices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.flax.copying import unshared
from jaxsparse._src.ops.choose import pack_stack
from jaxsparse._src.ops.conform import as_kernel, with_kernel_shape
from jaxsparse._src.ops.placing import place_like, place_matrix, replicated
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.pruning import formats
from jaxsparse._src.pruning.models import opened
from jaxsparse._src.pruning.weights import Axes, Weight, Where, kernels
from jaxsparse._src.quant.scheme import scheme_of

Func = Callable[[jax.Array], SparseMatrix | None]


def reformat_model(
    model: Any, func: Func | None = None, *, where: Where | None = None, axes: Axes | None = None
) -> Any:
    """Returns a new model whose pruned kernels are sparse matrices. `report` shows what became of each.

    By default each kernel takes the smallest format that holds it exactly and is faster than dense, or else stays
    as it is. NNX layers are replaced by sparse ones. Linen variables need `jaxsparse.intercept()`, and in any other
    tree a kernel must be used as `x @ w`, or as `x @ w.T` or `w @ x` if it is named `weight`.
    What layers shared, they still share.

    Args:
        model: An NNX module, Linen variables, or any pytree of parameters. It is not changed.
        func: Maps a dense kernel `[..., in, out]` to a matrix, which may be quantised, or to None to leave it.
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
    whole, values = opened(model, "reformat_model", layers=True), {}
    for kernel in kernels(whole.weights, where, axes, "reformat_model", to_replace=True):
        if scheme_of(kernel.value):
            continue
        try:
            matrix = _chosen(kernel) if func is None else _made(kernel, func)
        except Exception as error:
            error.add_note(
                f"reformat_model was converting {kernel.path!r}, which is {describe(kernel.value)}."
            )
            raise
        if matrix is not None:
            values[kernel.path] = jax.block_until_ready(_in_place_of(kernel, matrix))
    return unshared(whole.rebuilt(values), model)


def _chosen(kernel: Weight) -> SparseMatrix | None:
    """Converts a kernel to the format that pays. A sparse kernel changes only if it has been pruned further."""
    _, _, chosen, survey = formats.judge(kernel)
    if chosen is None or survey is None:
        return None
    if is_matrix(kernel.value) and chosen.nbytes * kernel.count >= kernel.value.nbytes:
        return None
    return pack_stack(kernel.on_host, kernel.shape[:-2], survey, chosen)


def _made(kernel: Weight, func: Func) -> SparseMatrix | None:
    dense = jax.tree.map(lambda leaf: place_like(leaf, replicated(leaf)), kernel.value)
    matrix = func(kernel.as_matrices(dense.to_dense() if is_matrix(dense) else jnp.asarray(dense)))
    if matrix is None:
        return None
    if not isinstance(matrix, SparseMatrix):
        raise TypeError(f"reformat_model: func must give a sparse matrix or None, not {describe(matrix)}")
    if matrix.shape != kernel.shape:
        raise ValueError(f"reformat_model: func gave {matrix} for a kernel of shape {kernel.shape}")
    if not jnp.issubdtype(matrix.dtype, jnp.floating):
        raise TypeError(f"reformat_model: func gave {matrix}, which has no scales. Use jaxsparse.quantize.")
    return as_kernel(matrix)


def _in_place_of(kernel: Weight, matrix: SparseMatrix) -> SparseMatrix:
    old = kernel.value
    if kernel.outputs_first:
        return place_matrix(matrix.mT, old)
    if is_matrix(old):
        return place_matrix(with_kernel_shape(matrix, old.kernel_shape), old)
    heads = old.shape[matrix.ndim - 2 :]
    return place_matrix(with_kernel_shape(matrix, heads if len(heads) > 2 else None), old)
