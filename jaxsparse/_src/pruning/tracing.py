"""Traces the function by which a user runs a model, with the model's weights as the first arguments."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.flax.rewrite import rewrite
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.pruning.models import Model, opened
from jaxsparse._src.pruning.traced_weights import as_used
from jaxsparse._src.pruning.weights import Weight, check_concrete
from jaxsparse._src.transform.finder import Findings, find
from jaxsparse._src.transform.static_leaves import check_static, hidden, revealed

Apply = Callable[[Any, Any], Any]

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


class Trace(NamedTuple):
    jaxpr: Any
    # By path. The jaxpr takes what each has `stored`, and then the leaves of a batch.
    weights: dict[str, Any]
    batches: list[list[Any]]


def stored(weight: Any) -> Any:
    return weight.values if is_matrix(weight) else weight


def check_data(apply: Any, data: Any, caller: str) -> None:
    if apply is None or data is None:
        raise TypeError(f"{caller}: apply(model, batch) and data, a sequence of batches, are needed together")
    if not callable(apply):
        raise TypeError(
            f"{caller}: apply must be a function, such as lambda model, x: model(x), not {describe(apply)}"
        )
    if isinstance(data, Mapping | str | bytes) or not isinstance(data, Iterable):
        raise TypeError(
            f"{caller}: data must be a sequence of batches, not a {type(data).__name__}. "
            "For one batch, pass [batch]."
        )


def _batches(apply: Any, data: Any, caller: str, most: int | None) -> list[Any] | None:
    """Checks both arguments, and returns None if neither was given."""
    if apply is None and data is None:
        return None
    check_data(apply, data, caller)
    # A loader may fill one buffer again and again.
    own = functools.partial(jax.tree.map, lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf)
    if not (batches := list(map(own, itertools.islice(data, most)))):
        raise ValueError(f"{caller}: data is empty. It needs at least one batch that apply can run.")
    check_static(batches, f"{caller}: data")
    return batches


def _trace_apply(model: Model, apply: Apply, batches: Sequence[Any], caller: str) -> list[Trace]:
    """Returns one trace for the batches of each signature."""
    run = rewrite(apply) if any(is_matrix(weight.value) for weight in model.weights) else apply
    alike = collections.defaultdict(list)
    for batch in batches:
        leaves, structure = jax.tree.flatten(hidden(batch))
        alike[structure, *map(jax.typeof, leaves)].append(leaves)
    advice = f"{caller} traces apply(model, batch) as jit does, so it must be a pure function of arrays"
    advice += f". The first batch of data is {jax.tree.map(describe, batches[0])}"

    def on_leaves(structure: Any, whole: Any, leaves: Sequence[Any]) -> Any:
        return run(whole, revealed(jax.tree.unflatten(structure, leaves)))

    return [
        _traced(model, functools.partial(on_leaves, key[0]), own, caller, advice)
        for key, own in alike.items()
    ]


class Examined(NamedTuple):
    model: Model
    weights: list[Weight]
    traces: list[Trace] | None = None
    findings: Findings | None = None


def examined(
    model: Any, apply: Any, data: Any, axes: Any, caller: str, layers: bool, most: int | None = 1
) -> Examined:
    """Describes the weights by a trace of the first batch or, without `apply`, by their classes and names.

    It traces up to `most` batches. `layers` is that of `opened`.
    """
    batches = _batches(apply, data, caller, most)
    whole = opened(model, caller, layers and not batches)
    if batches is None:
        return Examined(whole, whole.weights)
    if axes is not None:
        raise TypeError(f"{caller} learns the axes from apply and data, so leave out axes=")
    traces = _trace_apply(whole, apply, batches, caller)
    findings = find(traces[0].jaxpr, traces[0].weights)
    return Examined(whole, as_used(whole.weights, findings), traces, findings)


def trace_calibrate(model: Model, calibrate: Callable[[Any], Any]) -> list[Trace]:
    advice = (
        "prune_model traces calibrate as jit does, so it cannot read the values that the model gives. Remove "
        "whatever waits for them, converts them or branches on them, or pass "
        "apply=lambda model, batch: model(batch) and data=batches in its place"
    )
    return [_traced(model, lambda whole, _: calibrate(whole), [[]], "prune_model", advice)]


def _traced(model: Model, run: Apply, batches: list[list[Any]], caller: str, advice: str) -> Trace:
    for weight in model.weights:
        check_concrete(weight, caller)
    weights = {weight.path: weight.value for weight in model.weights if 0 not in stored(weight.value).shape}

    def of_arrays(arrays: Sequence[jax.Array], leaves: Sequence[jax.Array]) -> list[Any]:
        given = {
            path: weight.with_values(array) if is_matrix(weight) else array
            for (path, weight), array in zip(weights.items(), arrays, strict=True)
        }
        results = jax.tree.leaves(run(model.rebuilt(given), leaves))
        return [result for result in results if isinstance(result, jax.core.Tracer)]

    try:
        return Trace(
            jax.make_jaxpr(of_arrays)(list(map(stored, weights.values())), batches[0]), weights, batches
        )
    except Exception as error:
        if isinstance(error, _NEEDS_VALUES) or (
            isinstance(error, AttributeError) and "traced array" in str(error)
        ):
            raise TypeError(f"{advice}. JAX says: {str(error).splitlines()[0]}") from error
        error.add_note(f"{advice}.")
        raise
