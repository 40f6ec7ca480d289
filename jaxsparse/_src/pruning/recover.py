"""Winning back a pruned model's accuracy, by training it to give what the dense model gives."""

import itertools
import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import optax

from jaxsparse._src.core.progress import bar
from jaxsparse._src.flax.copying import copied, unshared
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.pruning import names
from jaxsparse._src.pruning.distillation import Distillation, Weights
from jaxsparse._src.pruning.keep_zeros import as_optimizer
from jaxsparse._src.pruning.losses import Loss, as_loss
from jaxsparse._src.pruning.parameters import Flattened
from jaxsparse._src.pruning.relative_adam import relative_adam
from jaxsparse._src.pruning.tracing import Apply, Examined, check_data, examined
from jaxsparse._src.pruning.weights import Weight, Where

_CHECKS = 10  # on the held-back batch, at most, and with at least as many steps between two
_BACK_OFF = 4  # divides the default rate, whenever it has made the model worse than it was given


def recover(
    pruned: Any,
    dense: Any,
    apply: Apply,
    data: Iterable[Any],
    *,
    steps: int,
    optimizer: optax.GradientTransformation | None = None,
    loss: str | Loss = "kl",
    where: Where | None = None,
    progress: bool = True,
) -> Any:
    """Returns a new model, trained to give the outputs of `dense`. Its zeros, dtypes and shardings are as in `pruned`.

    It trains in float32. The first batch of `data` is held back, and the result is the model that did best on it,
    which may be the given one.

    Args:
        pruned: A dense model with zeros, as from `prune_model`. It is not changed.
        dense: The model to learn from.
        apply: `apply(model, batch)` gives either model's output, and can be traced as by `jit` and `grad`.
        data: Two or more batches. A sequence is gone through again and again, and an iterator once.
        steps: The number of batches to train on.
        optimizer: An Optax transformation. The default is Adam with a warm-up and a linear decay, whose rate follows
            the size of each weight.
        loss: `"kl"` for logits, `"mse"`, or a function of the pruned model's output and the dense one's.
        where: Picks the parameters that train by their paths, such as `"layers/0/mlp/kernel"`. The default takes the
            weights of products, norms and biases, and leaves embeddings alone.
        progress: Whether to show a bar, on a terminal or in a notebook.

    Raises:
        ValueError: If the loss or its gradient is not finite.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxsparse
        >>> dense, apply = {"w": jnp.array([[1.0], [2.0], [3.0], [4.0]])}, lambda params, x: x @ params["w"]
        >>> data = jax.random.normal(jax.random.key(0), (8, 16, 1)).repeat(4, 2)
        >>> better = jaxsparse.recover(jaxsparse.prune_model(dense), dense, apply, data, steps=200, loss="mse")
        >>> better["w"][:2].ravel().tolist(), round(float(better["w"].sum()))
        ([0.0, 0.0], 10)
    """
    if not hasattr(steps, "__index__") or operator.index(steps) < 0:
        raise ValueError(f"recover: steps must be a whole number from 0 up, not {steps!r}")
    distance, steps = as_loss(loss), operator.index(steps)
    check_data(apply, data, "recover")
    held_back, batches = _split(data)
    found = examined(pruned, apply, [held_back], None, "recover", layers=False)
    student, weights = Flattened(pruned), {path: weight for weight in found.weights for path in weight.paths}
    trained = _trained(student, weights, found, where)
    roles = {path: roles for path in trained if path in weights and (roles := weights[path].roles)}
    tx = relative_adam(roles, max(1, steps)) if optimizer is None else as_optimizer(optimizer, "recover")
    training = Distillation(student, Flattened(dense), apply, distance, trained, tx)
    best = (
        _best(training, held_back, batches, steps, optimizer is None, progress) if steps else training.given
    )
    return unshared(training.model(best, student.arrays), pruned)


def _split(data: Iterable[Any]) -> tuple[Any, Iterator[Any]]:
    """Returns the batch to hold back, and those to train on."""
    batches = iter(data)
    # A loader may fill one buffer again and again.
    first = [jax.tree.map(copied, batch) for batch in itertools.islice(batches, 2)]
    if len(first) < 2:
        raise ValueError(
            f"recover holds the first batch of data back to judge by, so it needs two or more, not {len(first)}"
        )

    def repeated() -> Iterator[Any]:
        yield first[1]
        yield from batches
        while following := list(itertools.islice(again := iter(data), 1, 2)):
            yield from itertools.chain(following, again)

    return first[0], repeated()


def _trained(
    student: Flattened, weights: Mapping[str, Weight], found: Examined, where: Where | None
) -> dict[str, Sequence[str]]:
    """Returns all the paths of each parameter that trains, by its first."""
    if sparse := [path for path, weight in weights.items() if is_matrix(weight.value)]:
        raise TypeError(
            f"recover takes a dense model with zeros, but {sparse[0]!r} is a sparse matrix. Call it before "
            "reformat_model, or on the result of to_dense_model."
        )
    if where is not None and not callable(where):
        raise TypeError(f"recover: where must be a function of a parameter's path, not {where!r}")
    assert found.findings
    gathered = {path for path, uses in found.findings.uses.items() if uses.is_gathered}

    def is_usual(path: str) -> bool:
        weight = weights.get(path)
        return weight.path not in gathered if weight and weight.linear else names.is_norm_or_bias(path)

    trained: dict[str, Sequence[str]] = {}
    for path, place in student.places.items():
        paths = weights[path].paths if path in weights else (path,)
        if student.arrays[place].size and any(map(where or is_usual, paths)):
            own = [each for each in paths if each in student.places]
            trained[own[0]] = own
    if not trained:
        some = ", ".join(map(repr, list(student.places)[:5]))
        raise ValueError(
            f"recover: {'where' if where else 'the default, which where= overrules,'} picks none of the model's "
            f"{len(student.places)} parameters{some and f', such as {some}'}"
        )
    return trained


def _best(
    training: Distillation, held_back: Any, batches: Iterator[Any], steps: int, adapts: bool, progress: bool
) -> Weights:
    """Trains, and returns the weights that did best on the held-back batch. With `adapts`, the rate is ours to set."""
    interval, done = max(_CHECKS, -(-steps // _CHECKS)), 0
    with bar("Recovering", steps, progress, in_bytes=False) as advance:
        best = training.given
        least = first = training.evaluate(held_back, "on the first batch, before any training")
        usual = abs(first) or 1.0
        training.unit = usual if adapts else 1.0
        while done < steps:
            start = done
            for batch in itertools.islice(batches, min(interval, steps - done)):
                done += 1
                training.train(batch, usual, f"at step {done}")
                advance(1)
            if done == start:
                warnings.warn(f"recover: data ran out after {done} of {steps} steps", stacklevel=3)
                break
            loss = training.evaluate(held_back, f"on the first batch, after step {done}")
            if loss < least:
                best, least = training.stored(), loss
            elif adapts and loss > first:
                training.restart_from(best)
                training.pace /= _BACK_OFF
    if best is training.given and first:
        warnings.warn(
            f"recover returns the model unchanged, since no step lowered its loss of {first:.3g} on the first batch",
            stacklevel=3,
        )
    return best
