"""Runs a traced model once over all batches, and stops before each matrix to give the statistics of its inputs."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxsparse._src.core import compat
from jaxsparse._src.pruning.compiling import untuned_jit
from jaxsparse._src.pruning.schedule import Compiled, Schedule
from jaxsparse._src.pruning.tracing import Trace, stored
from jaxsparse._src.pruning.weights import Weight
from jaxsparse._src.transform.records import NO_MATRIX, Record, statistics
from jaxsparse._src.transform.unroller import unrolled

Matrix = tuple[Weight, int]  # a kernel, and a place in its stack
Key = tuple[str, int]  # the same by the kernel's path
Sums = dict[Key, jax.Array]

_TOKENS_AT_ONCE = 256


class Statistics(NamedTuple):
    sums: jax.Array  # `x.T @ x` of a matrix's inputs, or only its diagonal
    tokens: float  # the rows of `x`, or infinity if a loop of unknown length has summed them up


# An expert that has seen fewer tokens is pruned by magnitude. docs/performance.md gives the basis.
FEWEST_TOKENS = 16


def calibrated(
    traces: Sequence[Trace], kernels: Sequence[Weight], values: Mapping[str, Any], diagonal: bool
) -> Iterator[tuple[Matrix, Statistics | None]]:
    """Yields each matrix with the statistics of its inputs, in the order in which they run.

    An expert to which a router has sent too few tokens has none.
    It reads the kernels from `values` as it goes, so a matrix that is replaced there acts on all that follow it.
    """
    by_path, compiled = {kernel.path: kernel for kernel in kernels}, Compiled()
    runs = [_Run(trace, kernels, values, diagonal, compiled) for trace in traces]
    order = dict.fromkeys(key for run in runs for key in run.records)
    every = ((kernel, i) for kernel in kernels for i in range(kernel.count))
    if idle := [kernel.name(i) for kernel, i in every if (kernel.path, i) not in order]:
        raise _never_ran(", ".join(idle[:5]) + f" and {len(idle) - 5} more" * (len(idle) > 5))
    sums: Sums = {}
    last: Any = None
    for key in order:
        kernel, i = by_path[key[0]], key[1]
        sources = [run.sources(key) for run in runs]
        if last and None not in sources and sources == last[0]:  # as for query, key and value
            for run in runs:
                run.skip(key)
        else:
            last = None
            tokens = sum(run.add(key, sums) for run in runs)
            own = sums.pop(key, None)
            is_routed = any(record.is_routed for run in runs for record in run.records.get(key, []))
            too_few = is_routed and (tokens < FEWEST_TOKENS or own is None)
            last = sources, None if too_few else Statistics(_checked(own, kernel, i), tokens)
        yield (kernel, i), last[1]


class _Run:
    """The batches of one trace, each with the values that are still to be read."""

    def __init__(
        self,
        trace: Trace,
        kernels: Sequence[Weight],
        values: Mapping[str, Any],
        diagonal: bool,
        compiled: Compiled,
    ) -> None:
        wanted = {kernel.path: kernel.known_roles for kernel in kernels}
        closed, shapes = unrolled(trace.jaxpr, trace.weights, wanted, diagonal)
        jaxpr, constants = compat.open_jaxpr(closed)
        self._paths = dict(zip(jaxpr.invars, trace.weights, strict=False))
        self._weights, self._diagonal = collections.ChainMap(values, trace.weights), diagonal  # type: ignore[arg-type]
        self._constants = dict(zip(jaxpr.constvars, constants, strict=True))
        self._batches = [
            dict(zip(jaxpr.invars[len(self._paths) :], batch, strict=True)) for batch in trace.batches
        ]
        self._schedule = Schedule(jaxpr, self._paths, compiled)
        made: list[Record] = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr.outvars)
        self.records: dict[Key, list[Record]] = collections.defaultdict(list)
        for record in made:
            for number in dict.fromkeys(record.possible):
                self.records[record.name, number].append(record)
        # How many matrices have yet to read each record.
        self._left = {id(record): len(set(record.possible)) for record in made}
        self._summed = [record for record in made if record.is_summed]

    def sources(self, key: Key) -> list[Any] | None:
        """Tells which inputs a matrix gets, or returns None if only running can."""
        own = self.records.get(key, [])
        if any(record.is_summed or record.numbers not in self._constants for record in own):
            return None
        return [(record.x, _rows(record, self._constants[record.numbers], key[1])) for record in own]

    def add(self, key: Key, sums: Sums) -> float:
        """Adds the statistics of one matrix, and those that a loop has summed up on the way. Counts its tokens."""
        tokens = math.inf if any(record.is_summed for record in self.records.get(key, [])) else 0
        own = [record for record in self.records.get(key, []) if not record.is_summed]
        asked = [record for record in self.records.get(key, []) if self._left[id(record)]]
        pieces = [
            (piece, list(map(self._shared, piece.inputs)))
            for piece in self._schedule.pieces_for(jax.tree.leaves(asked))
        ]
        ready = [
            record for record in self._summed if all(map(self._schedule.is_made, jax.tree.leaves(record)))
        ]
        self._summed = [record for record in self._summed if not any(record is each for each in ready)]
        spent = self._finished(own) + self._schedule.released(jax.tree.leaves(ready))
        self._left |= {id(record): 0 for record in ready}
        for batch in self._batches:
            for piece, shared in pieces:
                arguments = (
                    batch[atom] if value is None else value
                    for atom, value in zip(piece.inputs, shared, strict=True)
                )
                batch.update(zip(piece.outputs, piece.run(*arguments), strict=True))
                _drop(batch, piece.spent)
            for record in own:
                x, numbers = (self._read(atom, batch) for atom in (record.x, record.numbers))
                rows = _rows(record, numbers, key[1])
                tokens += len(rows) * x.shape[-2]
                for part in _in_parts(rows, x.shape[-2]):
                    sums[key] = _added(sums.get(key), x, part, self._diagonal)
            for record in ready:
                totals, numbers = (self._read(atom, batch) for atom in (record.x, record.numbers))
                for row, number in enumerate(np.asarray(numbers).tolist()):
                    if number != NO_MATRIX:
                        sums[record.name, number] = sums.get((record.name, number), 0) + totals[row]
            _drop(batch, spent)
            jax.block_until_ready(sums.get(key))  # or the work of all batches would queue up, with its memory
        return tokens

    def skip(self, key: Key) -> None:
        spent = self._finished(self.records.get(key, []))
        for batch in self._batches:
            _drop(batch, spent)

    def _finished(self, records: Sequence[Record]) -> list[Any]:
        for record in records:
            self._left[id(record)] -= 1
        return self._schedule.released(
            jax.tree.leaves([record for record in records if not self._left[id(record)]])
        )

    def _shared(self, atom: Any) -> Any:
        """Returns an input that all batches have in common, on a device, or else None."""
        value = self._read(atom, {})
        return value if value is None or isinstance(value, jax.Array) else jnp.asarray(value, atom.aval.dtype)

    def _read(self, atom: Any, batch: Mapping[Any, Any]) -> Any:
        if isinstance(atom, core.Literal):
            return atom.val
        if atom in self._paths:
            return stored(self._weights[self._paths[atom]])
        return self._constants.get(atom, batch.get(atom))


def _drop(batch: dict[Any, Any], variables: Sequence[Any]) -> None:
    for variable in variables:
        batch.pop(variable, None)


def _rows(record: Record, numbers: Any, number: int) -> list[int]:
    """Returns the places in a record's `x` that belong to one matrix."""
    return [row % record.x.aval.shape[0] for row in np.flatnonzero(np.asarray(numbers) == number).tolist()]


def _in_parts(rows: list[int], tokens_each: int) -> np.ndarray:
    """Joins places that have few tokens each, as a router's have, into parts of one size. -1 fills the last."""
    size = 1 if len(rows) == 1 else max(1, _TOKENS_AT_ONCE // max(1, tokens_each))
    return np.array(rows + [-1] * (-len(rows) % size), np.int32).reshape(-1, size)


@untuned_jit(static_argnums=3, donate_argnums=0)
def _added(sums: jax.Array | None, x: jax.Array, rows: jax.Array, diagonal: bool) -> jax.Array:
    inputs = jnp.where(rows[:, None, None] < 0, jnp.zeros((), x.dtype), x[rows])
    more = statistics(inputs.reshape(-1, x.shape[-1]), diagonal)
    return more if sums is None else sums + more


def _never_ran(names: str) -> ValueError:
    return ValueError(
        f"prune_model: calibrate never ran {names}, or apply did not on any batch. It must run the model that it is "
        "handed. Leave out the layers that it does not reach with where=."
    )


def _checked(sums: jax.Array | None, kernel: Weight, i: int) -> jax.Array:
    if sums is None:
        raise _never_ran(kernel.name(i))
    if not jnp.isfinite(sums).all():
        raise ValueError(
            f"prune_model: the inputs of {kernel.name(i)} hold NaN or infinity, or their squares do"
        )
    return sums if len(sums.devices()) == 1 else jnp.asarray(np.asarray(sums))
