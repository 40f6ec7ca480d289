"""Pruning the linear kernels of a whole model."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.progress import bar
from jaxsparse._src.core.ranking import count_kept
from jaxsparse._src.core.sharding import if_explicit
from jaxsparse._src.flax.copying import unshared
from jaxsparse._src.ops.placing import place_like
from jaxsparse._src.ops.restrict import sparsify_like
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.pruning import scores
from jaxsparse._src.pruning.calibration import Calibration, Matrix, groups, in_order
from jaxsparse._src.pruning.models import opened
from jaxsparse._src.pruning.prune import Layout, as_pattern
from jaxsparse._src.pruning.sparsegpt import by_sparsegpt
from jaxsparse._src.pruning.weights import Axes, Weight, Where, kernels
from jaxsparse._src.quant.scheme import scheme_of

_METHODS: dict[str, Callable[..., jax.Array]] = {
    "magnitude": lambda w, _, pattern, count: scores.by_magnitude(w, pattern, count),
    "wanda": scores.by_wanda,
    "sparsegpt": by_sparsegpt,
}


def prune_model(
    model: Any,
    pattern: Layout = "2:4",
    amount: float | None = None,
    *,
    method: str = "magnitude",
    scope: str = "local",
    calibrate: Callable[[Any], Any] | None = None,
    where: Where | None = None,
    axes: Axes | None = None,
    progress: bool = True,
) -> Any:
    """Returns a new model with zeros in its linear kernels. `reformat_model` then makes it smaller and faster.

    Embeddings, norms, convolutions and biases are left alone. A kernel that is already sparse keeps its pattern.

    Args:
        model: An NNX module, Linen variables, or any pytree of parameters. It is not changed.
        pattern: `"2:4"`, `"unstructured"` or a block shape, as in `prune`.
        amount: The fraction of entries or blocks dropped. 2:4 needs none.
        method: `"magnitude"`; `"wanda"`, which weighs each entry by the size of its input; or `"sparsegpt"`, which
            also adjusts the entries that stay, to make up for the rest.
        scope: `"local"` drops `amount` of each matrix, and `"global"` of all of them together.
        calibrate: For Wanda and SparseGPT, a function that runs the model it is handed on sample data. It may use
            `jit`, `scan` and `vmap`, and is called again for each group of layers.
        where: Picks kernels by their paths, such as `"layers/0/mlp/kernel"`.
        axes: `axes(path, kernel)` counts the `(batch, in, out)` axes of a weight that has more than two, or gives
            None to leave it alone. NNX's linear layers know their own.
        progress: Whether to show a bar, on a terminal or in a notebook.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> params, x = {"w": jnp.array([[1.0], [2.0], [3.0], [4.0]])}, jnp.array([9.0, 1.0, 1.0, 1.0])
        >>> jaxsparse.prune_model(params)["w"].ravel().tolist()
        [0.0, 0.0, 3.0, 4.0]
        >>> jaxsparse.prune_model(params, method="wanda", calibrate=lambda p: x @ p["w"])["w"].ravel().tolist()
        [1.0, 0.0, 0.0, 4.0]
    """
    pattern = as_pattern(pattern, amount, "prune_model")
    _check_method(method, scope, calibrate)
    whole = opened(model, "prune_model", layers=method != "magnitude")
    picked = [
        kernel for kernel in kernels(whole.weights, where, axes, "prune_model") if 0 not in kernel.shape
    ]
    for kernel in picked:
        _check_kernel(kernel, method)
    matrices, values = in_order(picked), {kernel.path: kernel.value for kernel in picked}

    def gathered(diagonal: bool) -> Iterator[tuple[Matrix, Any]]:
        if method == "magnitude" or calibrate is None:
            yield from ((matrix, None) for matrix in matrices)
            return
        calibration = Calibration(whole, picked, calibrate, diagonal)
        for group in groups(matrices, diagonal):
            yield from zip(group, calibration.statistics(group, values), strict=True)

    with bar(
        "Pruning", sum(math.prod(kernel.shape) for kernel in picked), progress, in_bytes=False
    ) as advance:
        statistics = gathered(diagonal=method != "sparsegpt")
        if scope == "global" and pattern != "2:4":
            squares = list(gathered(diagonal=True))
            counts = _global_counts(squares, pattern, amount)
            statistics = statistics if method == "sparsegpt" else iter(squares)
        else:
            sizes = (scores.units(kernel.shape, pattern) for kernel, _ in matrices)
            counts = [count_kept(size, 0.5 if amount is None else amount, "amount") for size in sizes]
        for ((kernel, i), sums), count in zip(statistics, counts, strict=True):
            pruned = _METHODS[method](kernel.dense(i), sums, pattern, count)
            if method == "sparsegpt" and not jnp.isfinite(pruned).all():
                raise ValueError(
                    f"prune_model: the adjusted weights of {kernel.name(i)} overflow {pruned.dtype}"
                )
            values[kernel.path] = jax.block_until_ready(_with_matrix(kernel, values[kernel.path], i, pruned))
            advance(pruned.size)
    return unshared(whole.rebuilt(values), model)


def _check_method(method: Any, scope: Any, calibrate: Any) -> None:
    for name, given, choices in ("method", method, tuple(_METHODS)), ("scope", scope, ("local", "global")):
        if given not in choices:
            raise ValueError(
                f"prune_model: {name} must be one of {', '.join(map(repr, choices))}, not {given!r}"
            )
    if method != "magnitude" and calibrate is None:
        raise ValueError(
            f"prune_model: {method!r} needs calibrate=, a function that runs the model on sample data"
        )
    if calibrate is not None and not callable(calibrate):
        raise TypeError(
            f"prune_model: calibrate must be a function, such as lambda model: model(x), not {describe(calibrate)}"
        )


def _check_kernel(kernel: Weight, method: str) -> None:
    if scheme_of(kernel.value):
        raise ValueError(
            f"prune_model: {kernel.path!r} is quantised. Prune it first, or leave it out with where=."
        )
    if method != "magnitude" and not jnp.isfinite(getattr(kernel.value, "values", kernel.value)).all():
        raise ValueError(f"prune_model: {kernel.path!r} holds NaN or infinity")


def _global_counts(squares: Sequence[tuple[Matrix, Any]], pattern: Layout, amount: Any) -> Sequence[int]:
    def keys() -> Iterator[jax.Array]:
        return (
            scores.global_keys(kernel.dense(i), sums, scores.sides_of(pattern))
            for (kernel, i), sums in squares
        )

    total = count_kept(
        sum(scores.units(kernel.shape, pattern) for (kernel, _), _ in squares), amount, "amount"
    )
    counts = scores.global_counts(keys, total) if squares else []
    emptied = [kernel.name(i) for ((kernel, i), _), count in zip(squares, counts, strict=True) if not count]
    if total and emptied:
        warnings.warn(f"prune_model: scope='global' leaves nothing of {', '.join(emptied)}", stacklevel=3)
    return counts


def _with_matrix(kernel: Weight, value: Any, i: int, pruned: jax.Array) -> Any:
    """Writes one pruned matrix into a kernel's stack, in place once `value` is a copy of the kernel."""
    index = np.unravel_index(i, kernel.shape[:-2])
    array, pruned = value.values if is_matrix(value) else value, pruned.T if kernel.outputs_first else pruned
    if is_matrix(value):
        pattern = value.pattern.broadcast_to(value.shape[:-2]).map_index(lambda leaf: leaf[index])
        pruned = sparsify_like(pruned, pattern).values
    part = pruned.reshape(array.shape[len(index) :])
    if index:
        array = _put(jnp.array(array, copy=True) if value is kernel.value else array, index, part)
    else:
        array = place_like(part, array)
    return value.with_values(array) if is_matrix(value) else array


@functools.partial(jax.jit, donate_argnums=0)
def _put(stack: jax.Array, index: tuple[jax.Array, ...], part: jax.Array) -> jax.Array:
    return stack.at[index].set(part, out_sharding=if_explicit(stack))
