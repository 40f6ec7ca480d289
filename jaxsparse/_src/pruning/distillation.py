"""The training step of `recover`, and the state that it carries."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxsparse._src.core.dtypes import acc_dtype
from jaxsparse._src.ops.placing import place_like, replicated
from jaxsparse._src.pruning.keep_zeros import keep_zeros
from jaxsparse._src.pruning.losses import Loss
from jaxsparse._src.pruning.parameters import Flattened
from jaxsparse._src.pruning.tracing import Apply
from jaxsparse._src.transform.static_leaves import check_static, hidden, revealed

Weights = dict[str, jax.Array]

# Gradients in float16 underflow, so the backward pass starts from a multiple of the loss, which falls if they overflow.
_FIRST_BOOST, _LEAST_BOOST = 2.0**14, 2.0**-14


class Distillation:
    """Trains float32 copies of some of a student's parameters. The student runs on them in its own dtypes.

    `trained` has all the paths of each such parameter, by its first.
    """

    def __init__(
        self,
        student: Flattened,
        teacher: Flattened,
        apply: Apply,
        loss: Loss,
        trained: Mapping[str, Sequence[str]],
        optimizer: optax.GradientTransformation,
    ) -> None:
        self._student, self._teacher, self._apply, self._loss = student, teacher, apply, loss
        self._trained, self._optimizer = trained, keep_zeros(optimizer)
        self._arrays = jax.tree.map(jnp.asarray, (student.arrays, teacher.arrays))
        self.given: Weights = {path: self._arrays[0][student.places[path]] for path in trained}
        self.pace = 1.0  # multiplies the optimizer's updates
        self.unit = 1.0  # divides the loss that the optimizer sees
        self._boost = _FIRST_BOOST
        self.restart_from(self.given)
        everywhere = replicated(next(iter(self.given.values())))
        self._state = jax.tree.map(
            lambda leaf: leaf if getattr(leaf, "committed", False) else place_like(leaf, everywhere),
            jax.tree.map(jnp.copy, self._optimizer.init(self._weights)),  # no two may share a donated buffer
        )
        shardings = jax.tree.map(
            lambda leaf: leaf.sharding if leaf.committed else None, (self._weights, self._state)
        )
        self._step = jax.jit(self._traced_step, donate_argnums=(0, 1), out_shardings=(*shardings, None, None))

    def restart_from(self, weights: Weights) -> None:
        self._weights = {path: jnp.array(w, acc_dtype(w.dtype)) for path, w in weights.items()}

    def stored(self) -> Weights:
        """Returns a copy of the trained parameters, in the student's dtypes."""
        return {path: jnp.array(w, self.given[path].dtype) for path, w in self._weights.items()}

    def model(self, weights: Weights, arrays: Sequence[Any]) -> Any:
        return self._student.rebuilt(
            arrays, {path: weights[first] for first, paths in self._trained.items() for path in paths}
        )

    def evaluate(self, batch: Any, when: str) -> float:
        """It runs the training step and drops the update, since compiling another program would take longer."""
        return self._run(batch, False, 1.0, when)[0]

    def train(self, batch: Any, usual_loss: float, when: str) -> None:
        while not self._run(batch, True, self._boost / usual_loss, when)[1]:
            self._boost /= 8
            if self._boost < _LEAST_BOOST:
                raise ValueError(f"recover: the loss is finite {when}, but its gradient is not")

    def _run(self, batch: Any, wanted: bool, boost: float, when: str) -> tuple[float, bool]:
        check_static(batch, "recover: data")
        self._weights, self._state, loss, is_taken = self._step(
            self._weights,
            self._state,
            self._arrays,
            hidden(batch),
            wanted,
            boost,
            boost * self.unit,
            self.pace,
        )
        if not math.isfinite(loss):
            raise ValueError(
                f"recover: the loss is {float(loss)} {when}. Check that the batch and both models' outputs are "
                "finite, and that the learning rate is not too high."
            )
        return float(loss), bool(is_taken)

    def _traced_step(
        self,
        weights: Weights,
        state: Any,
        arrays: tuple[list[Any], list[Any]],
        batch: Any,
        wanted: jax.Array,
        boost: jax.Array,
        divisor: jax.Array,
        pace: jax.Array,
    ) -> tuple[Weights, Any, jax.Array, jax.Array]:
        target = self._apply(self._teacher.rebuilt(arrays[1], {}), revealed(batch))

        def boosted(weights: Weights) -> tuple[jax.Array, jax.Array]:
            rounded = {path: w.astype(self.given[path].dtype) for path, w in weights.items()}
            loss = self._loss(self._apply(self.model(rounded, arrays[0]), revealed(batch)), target)
            return loss * boost, loss

        gradients, loss = jax.grad(boosted, has_aux=True)(weights)
        is_taken = functools.reduce(
            jnp.logical_and, (jnp.isfinite(gradient).all() for gradient in gradients.values()), wanted
        )
        updates, new_state = self._optimizer.update(
            jax.tree.map(lambda g: g / divisor, gradients), state, weights
        )
        new_weights = optax.apply_updates(weights, jax.tree.map(lambda update: pace * update, updates))
        weights, state = jax.tree.map(
            functools.partial(jnp.where, is_taken), (new_weights, new_state), (weights, state)
        )
        return weights, state, loss, is_taken
