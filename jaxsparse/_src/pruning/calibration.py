"""Runs a user's `calibrate` once for each group of matrices, so that only one group's statistics exist at a time."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.pruning.models import Model
from jaxsparse._src.pruning.statistics import Recorder
from jaxsparse._src.pruning.weights import Weight

Matrix = tuple[Weight, int]  # a kernel, and a place in its stack

# A group's statistics take no more than the greater of these.
GROUP_BYTES = 64 << 20
_GROUP_LAYERS = 4  # times those of the widest layer


def in_order(kernels: Sequence[Weight]) -> list[Matrix]:
    """Orders the matrices as they run. Neighbours with one stack shape are taken for the layers of one scan."""
    runs = (list(run) for _, run in itertools.groupby(kernels, lambda kernel: kernel.shape[:-2]))
    return [(kernel, i) for run in runs for i in range(run[0].count) for kernel in run]


def groups(matrices: Sequence[Matrix], diagonal: bool) -> list[list[Matrix]]:
    sizes = [4 * kernel.shape[-2] ** (1 if diagonal else 2) for kernel, _ in matrices]
    budget, left = max(GROUP_BYTES, _GROUP_LAYERS * max(sizes, default=0)), -1
    made: list[list[Matrix]] = []
    for matrix, size in zip(matrices, sizes, strict=True):
        if size > left:
            made.append([])
            left = budget
        made[-1].append(matrix)
        left -= size
    return made


class Calibration:
    def __init__(
        self, model: Model, kernels: Sequence[Weight], calibrate: Callable[[Any], Any], diagonal: bool
    ) -> None:
        self._model, self._kernels, self._calibrate = model, kernels, calibrate
        self._recorder = Recorder(diagonal)

    def statistics(self, group: Sequence[Matrix], values: Mapping[str, Any]) -> Iterator[jax.Array]:
        """Yields the statistics of each matrix's inputs, in the model with those values for its kernels."""
        numbers = {kernel: np.zeros(kernel.shape[:-2], np.int32) for kernel in self._kernels}
        for number, (kernel, i) in enumerate(group, 1):
            numbers[kernel].flat[i] = number
        taps = {kernel.path: self._recorder.tap(kernel.path, numbers[kernel]) for kernel in self._kernels}
        try:
            with self._model.tapped(values, taps) as model:
                self._calibrate(model)
            del model
            jax.effects_barrier()
            if idle := [repr(path) for path in taps if path not in self._recorder.seen]:
                raise _never_ran(", ".join(idle[:5]) + f" and {len(idle) - 5} more" * (len(idle) > 5))
            for number, (kernel, i) in enumerate(group, 1):
                yield _checked(self._recorder.take(number), kernel, i)
        finally:
            self._recorder.clear()  # JAX's caches keep the recorder


def _never_ran(names: str) -> ValueError:
    return ValueError(
        f"prune_model: calibrate never ran {names}. It must run the model that it is handed, on at least one "
        "batch, each time it is called, and return its results from any jit. "
        "Leave out layers that it does not reach with where=."
    )


def _checked(sums: jax.Array | None, kernel: Weight, i: int) -> jax.Array:
    if sums is None:
        raise _never_ran(kernel.name(i))
    if len(sums) != kernel.shape[-2]:
        raise ValueError(
            f"prune_model: {kernel.name(i)} got {len(sums)} input features, but by its axes, {kernel.axes}, "
            f"it has {kernel.shape[-2]}"
        )
    if not jnp.isfinite(sums).all():
        raise ValueError(
            f"prune_model: the inputs of {kernel.name(i)} hold NaN or infinity, or their squares do"
        )
    return sums
