"""Pruning the linear kernels of a whole model."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.progress import bar
from jaxsparse._src.core.ranking import count_kept
from jaxsparse._src.core.sharding import if_explicit
from jaxsparse._src.core.structures import group_of
from jaxsparse._src.flax.copying import unshared
from jaxsparse._src.ops.placing import place_like
from jaxsparse._src.ops.restrict import sparsify_like
from jaxsparse._src.ops.trees import at_index, is_matrix
from jaxsparse._src.pruning import scores
from jaxsparse._src.pruning.admm import by_admm
from jaxsparse._src.pruning.calibration import Matrix, calibrated
from jaxsparse._src.pruning.prune import Layout, as_pattern
from jaxsparse._src.pruning.rounding import rounded, rounded_with_feedback
from jaxsparse._src.pruning.sparsegpt import by_sparsegpt
from jaxsparse._src.pruning.tracing import Apply, examined, stored, trace_calibrate
from jaxsparse._src.pruning.weights import Axes, Weight, Where, kernels
from jaxsparse._src.quant.scheme import as_options, scheme_of

_METHODS: dict[str, Callable[..., jax.Array]] = {
    "magnitude": lambda w, _, *kept: scores.by_magnitude(w, *kept),
    "wanda": lambda w, inputs, *kept: scores.by_wanda(w, inputs.sums, *kept),
    "sparsegpt": lambda w, inputs, *kept: by_sparsegpt(w, inputs.sums, *kept),
    "admm": lambda w, inputs, *kept: by_admm(w, inputs.sums, inputs.tokens, *kept),
}
_ADJUSTING = "sparsegpt", "admm"  # these read the whole Hessian, and change the entries that stay


def prune_model(
    model: Any,
    pattern: Layout = "2:4",
    amount: float | None = None,
    *,
    method: str | None = None,
    scope: str = "local",
    quantize: DTypeLike | None = None,
    group_size: int | None = None,
    apply: Apply | None = None,
    data: Iterable[Any] | None = None,
    calibrate: Callable[[Any], Any] | None = None,
    where: Where | None = None,
    axes: Axes | None = None,
    progress: bool = True,
) -> Any:
    """Returns a new model with zeros in its linear kernels. `reformat_model` then makes it smaller and faster.

    Embeddings, norms, convolutions and biases are left alone. A kernel that is already sparse keeps its pattern.

    Args:
        model: An NNX module, Linen variables, or any pytree of parameters. It is not changed.
        pattern: `"2:4"` or another `"N:M"`, `"unstructured"` or a block shape, as in `prune`.
        amount: The fraction of entries or blocks dropped. N:M needs none.
        method: `"magnitude"`; `"wanda"`, which weighs each entry by the size of its input; or `"sparsegpt"` or
            `"admm"`, which also adjust the entries that stay, to make up for the rest. ADMM loses least, and is the
            default with `apply` and `data`. Without them the default is magnitude.
        scope: `"local"` drops `amount` of each matrix, and `"global"` of all of them together.
        quantize: int4, int8 or float8_e4m3fn, to also round the entries that stay. They remain floats, which
            `reformat_model` stores exactly if it gets the same two keywords. With SparseGPT and ADMM, the entries
            make up for each other's rounding.
        group_size: How many inputs share a scale, as in `jaxsparse.quantize`.
        apply: `apply(model, batch)` runs the model, and can be traced as by `jit`. Its trace tells which weights
            meet products and along which axes. Without it, kernels are known by their layers and names.
        data: A sequence of batches for `apply`. Every method but magnitude calibrates on all of them.
        calibrate: In place of those two, a function that runs the model it is handed on sample data. It is traced
            too, but only to calibrate.
        where: Picks kernels by their paths, such as `"layers/0/mlp/kernel"`. With `apply` it overrules the defaults,
            which leave routers, tied embeddings and convolutions alone.
        axes: Without `apply`, `axes(path, kernel)` counts the `(batch, in, out)` axes of a weight that has more than
            two, or gives None to leave it alone. NNX's linear layers know their own.
        progress: Whether to show a bar, on a terminal or in a notebook.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> params, x = {"w": jnp.array([[1.0], [2.0], [3.0], [4.0]])}, jnp.array([9.0, 1.0, 1.0, 1.0])
        >>> jaxsparse.prune_model(params)["w"].ravel().tolist()
        [0.0, 0.0, 3.0, 4.0]
        >>> apply = lambda params, x: jnp.einsum("i,io->o", x, params["w"])
        >>> jaxsparse.prune_model(params, method="wanda", apply=apply, data=[x])["w"].ravel().tolist()
        [1.0, 0.0, 0.0, 4.0]
    """
    pattern = as_pattern(pattern, amount, "prune_model")
    code_dtype, group_size = as_options(quantize, group_size, "prune_model")
    if method is None:
        method = "magnitude" if apply is None else "admm"
    _check_method(method, scope, apply, calibrate)
    calibrates = method != "magnitude"
    whole, weights, traces, _ = examined(
        model, apply, data, axes, "prune_model", calibrates, None if calibrates else 1
    )
    picked = [kernel for kernel in kernels(weights, where, axes, "prune_model") if 0 not in kernel.shape]
    for kernel in picked:
        _check_kernel(kernel, method)
    if calibrates and calibrate is not None:
        traces = trace_calibrate(whole, calibrate)
    matrices = [(kernel, i) for kernel in picked for i in range(kernel.count)]
    values = {kernel.path: kernel.value for kernel in picked}

    def gathered(diagonal: bool) -> Iterator[tuple[Matrix, Any]]:
        if calibrates and traces:
            return calibrated(traces, picked, values, diagonal)
        return ((matrix, None) for matrix in matrices)

    with bar(
        "Pruning", sum(math.prod(kernel.shape) for kernel in picked), progress, in_bytes=False
    ) as advance:
        statistics = gathered(diagonal=method not in _ADJUSTING)
        if scope == "global" and not group_of(pattern):
            squares = list(gathered(diagonal=True))
            counts = dict(
                zip(
                    (matrix for matrix, _ in squares),
                    _global_counts(squares, pattern, amount, calibrates),
                    strict=True,
                )
            )
            statistics = statistics if method in _ADJUSTING else iter(squares)
        else:
            share = 0.5 if amount is None else amount
            counts = {
                matrix: count_kept(scores.units(matrix[0].shape, pattern), share, "amount")
                for matrix in matrices
            }
        for (kernel, i), inputs in statistics:
            w, own = kernel.dense(i), "magnitude" if inputs is None else method
            pruned = _METHODS[own](w, inputs, pattern, counts[kernel, i])
            if code_dtype is not None and own in _ADJUSTING:
                pruned = rounded_with_feedback(w, pruned, inputs.sums, inputs.tokens, code_dtype, group_size)
            elif code_dtype is not None:
                pruned = rounded(pruned, code_dtype, group_size)
            if own in _ADJUSTING and not jnp.isfinite(pruned).all():
                raise ValueError(
                    f"prune_model: the adjusted weights of {kernel.name(i)} overflow {pruned.dtype}"
                )
            values[kernel.path] = jax.block_until_ready(_with_matrix(kernel, values[kernel.path], i, pruned))
            advance(pruned.size)
            del w
    return unshared(whole.rebuilt(values), model)


def _check_method(method: Any, scope: Any, apply: Any, calibrate: Any) -> None:
    for name, given, choices in ("method", method, tuple(_METHODS)), ("scope", scope, ("local", "global")):
        if given not in choices:
            raise ValueError(
                f"prune_model: {name} must be one of {', '.join(map(repr, choices))}, not {given!r}"
            )
    if method != "magnitude" and calibrate is None and apply is None:
        raise ValueError(
            f"prune_model: {method!r} needs calibrate=, or apply= and data=, to run the model on sample batches"
        )
    if calibrate is not None and apply is not None:
        raise TypeError("prune_model calibrates on apply and data, so leave out calibrate=")
    if calibrate is not None and not callable(calibrate):
        raise TypeError(
            f"prune_model: calibrate must be a function, such as lambda model: model(x), not {describe(calibrate)}"
        )


def _check_kernel(kernel: Weight, method: str) -> None:
    if scheme_of(kernel.value):
        raise ValueError(
            f"prune_model: {kernel.path!r} is quantised. Prune it first, or leave it out with where=."
        )
    if method != "magnitude" and not jnp.isfinite(stored(kernel.value)).all():
        raise ValueError(f"prune_model: {kernel.path!r} holds NaN or infinity")


def _global_counts(
    squares: Sequence[tuple[Matrix, Any]], pattern: Layout, amount: Any, calibrated: bool
) -> Sequence[int]:
    def keys() -> Iterator[jax.Array]:
        for (kernel, i), inputs in squares:
            w = kernel.dense(i)
            # An expert with no statistics is ranked on the same scale as the others.
            sums = inputs.sums if inputs else jnp.ones(len(w)) if calibrated else None
            yield scores.global_keys(w, sums, scores.sides_of(pattern))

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
    index, roles = kernel.index(i), kernel.known_roles
    shape = [size for axis, size in enumerate(kernel.value.shape) if axis not in roles.batch]
    array, part = stored(value), roles.unstacked().as_weight(pruned, shape)
    if is_matrix(value):
        pattern = value.pattern.broadcast_to(value.shape[:-2]).map_index(lambda leaf: at_index(leaf, index))
        part = sparsify_like(part, pattern).values
    if index:
        places = tuple(None if isinstance(place, slice) else place for place in index)
        array = _put(jnp.array(array, copy=True) if value is kernel.value else array, places, part)
    else:
        array = place_like(part, array)
    return value.with_values(array) if is_matrix(value) else array


@functools.partial(jax.jit, donate_argnums=0)
def _put(stack: jax.Array, places: tuple[jax.Array | None, ...], part: jax.Array) -> jax.Array:
    index = tuple(slice(None) if place is None else place for place in places)
    return stack.at[index].set(part, out_sharding=if_explicit(stack))
