"""Sums over the inputs that layers get while a user's function runs the model.

A kernel is handed a `Tap`, a pytree with a number for each matrix of its stack. Whatever `scan` or `vmap` does to
the kernel it does to the numbers, so the sums reach the right matrix. The numbers are data, so one compiled program
serves every pass, whichever matrices it gathers for.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxsparse._src.core import compat
from jaxsparse._src.core.dtypes import acc_dtype

# A number is kept as floats, which `grad` accepts, each small enough to survive a cast of the model to bfloat16.
_BASE = 256
_PLACES = _BASE ** np.arange(3, dtype=np.int32)


class Recorder:
    """Adds up `x.T @ x` for each number, or only its diagonal."""

    def __init__(self, diagonal: bool) -> None:
        self._diagonal = diagonal
        self._eager: dict[int, Any] = {}
        self._traced: dict[int, Any] = {}  # in NumPy, since a callback that ran JAX could deadlock
        self._lock = threading.Lock()
        self.seen: set[str] = set()  # the paths of kernels that were run or traced

    def tap(self, path: str, numbers: np.ndarray) -> "Tap":
        """Makes the tap of a kernel whose matrices have these numbers.

        Zero stands for one whose inputs are not wanted.
        """
        return Tap(jnp.asarray(numbers[..., None] // _PLACES % _BASE, jnp.float32), path, self)

    def take(self, number: int) -> jax.Array | None:
        parts = [sums.pop(number) for sums in (self._eager, self._traced) if number in sums]
        return functools.reduce(jnp.add, map(jnp.asarray, parts)) if parts else None

    def clear(self) -> None:
        self._eager.clear()
        self._traced.clear()

    def add(self, x: jax.Array, number: jax.Array) -> None:
        """Adds inputs to the statistics of a matrix. All axes of `x` but the last count tokens."""
        if key := int(number):
            self._eager[key] = self._eager.get(key, 0) + _products(x, self._diagonal)

    def add_traced(self, x: jax.Array, number: jax.Array) -> None:
        def send() -> None:
            jax.debug.callback(self._receive, number, _products(x, self._diagonal))

        jax.lax.cond(number > 0, send, lambda: None)

    def _receive(self, number: Any, products: Any) -> None:
        with self._lock:
            if (key := np.asarray(number).item()) in self._traced:
                self._traced[key] += np.asarray(products)
            else:
                self._traced[key] = np.array(products)


# Takes `x`, a number, and any arrays to pass through. If there are some, and nothing uses them, it is dead code.
_record_p = Primitive("jaxsparse_record")
_record_p.multiple_results = True


def _impl(add: Callable[..., None], x: Any, number: Any, *through: Any, recorder: Recorder) -> list[Any]:
    add(recorder, x, number)
    return list(through)


def _batch(args: Sequence[Any], dims: Sequence[int | None], recorder: Recorder) -> tuple[Any, Any]:
    """Batches a recording: examples become tokens, and the layers of a stack are recorded one after another."""
    x, numbers, *through = args
    x = x if dims[0] is None else jnp.moveaxis(x, dims[0], 0)
    if dims[1] is None:
        return _record_p.bind(x, numbers, *through, recorder=recorder), dims[2:]

    def one(through: list[Any], at: Any) -> tuple[list[Any], None]:
        return list(_record_p.bind(x if at[0] is None else at[0], at[1], *through, recorder=recorder)), None

    return jax.lax.scan(one, through, (None if dims[0] is None else x, numbers))[0], dims[2:]


def _dead_code(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    live = any(used) or not used
    return [live] * len(equation.invars), equation if live else None


_record_p.def_impl(functools.partial(_impl, Recorder.add))
_record_p.def_effectful_abstract_eval(
    lambda x, number, *through, recorder: (through, compat.callback_effects())
)
mlir.register_lowering(_record_p, mlir.lower_fun(functools.partial(_impl, Recorder.add_traced)))
ad.primitive_jvps[_record_p] = lambda args, dots, recorder: (
    _record_p.bind(*args, recorder=recorder),
    dots[2:],
)
batching.primitive_batchers[_record_p] = _batch
compat.register_dead_code_rule(_record_p, _dead_code)


@jax.jit(static_argnums=1)
def _products(x: jax.Array, diagonal: bool) -> jax.Array:
    x = x.reshape(-1, x.shape[-1]).astype(jnp.result_type(x, float))
    if diagonal:
        return jnp.square(x.astype(acc_dtype(x.dtype))).sum(0)
    return jnp.matmul(x.T, x, precision="highest", preferred_element_type=acc_dtype(x.dtype))


@functools.partial(jax.tree_util.register_dataclass, data_fields=["digits"], meta_fields=["path", "recorder"])
@dataclasses.dataclass(frozen=True)
class Tap:
    digits: Any  # [*batch, places]
    path: str
    recorder: Recorder

    def record(
        self, x: jax.Array, batch_axes: Sequence[int] = (), *through: jax.Array
    ) -> Sequence[jax.Array]:
        """Records the inputs `x[..., in]` of a kernel. Along `batch_axes`, each slice meets a matrix of its own."""
        x, digits = jax.lax.stop_gradient((jnp.asarray(x), self.digits))
        if digits.ndim != len(batch_axes) + 1:
            raise ValueError(
                f"prune_model: {self.path!r} was run as a stack of shape {digits.shape[:-1]}. Check axes=, and that "
                "scan and vmap treat all parameters of its layer alike."
            )
        self.recorder.seen.add(self.path)
        if jax.typeof(x).sharding.mesh.explicit_axes:
            x = jax.reshard(x, jax.typeof(x).sharding.update(spec=jax.P()))
        x = jnp.moveaxis(x, batch_axes, range(len(batch_axes)))
        numbers = sum(digits[..., i].astype(jnp.int32) * place for i, place in enumerate(_PLACES))
        record: Any = functools.partial(_record_p.bind, recorder=self.recorder)
        for _ in batch_axes:
            record = jax.vmap(record, (0, 0, *[None] * len(through)), None)
        return record(x, numbers, *through)
