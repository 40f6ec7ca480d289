"""What all our primitives have in common."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

Aval = Any
Dims = Sequence[int | None]


def define(
    name: str,
    abstract: Callable[..., Any],
    lower: Callable[..., Any],
    batch: Callable[..., Any],
    multiple_results: bool = False,
) -> Primitive:
    """A primitive whose `lower(platform, *arrays, **params)` is a JAX function.

    `platform` is "cpu", "cuda", or None for any other.
    """
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(params: tuple[tuple[str, Any], ...], *arrays: jax.Array) -> Any:
        return primitive.bind(*arrays, **dict(params))

    def eager(*arrays: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(tuple(params.items()), *arrays)

    primitive.def_impl(eager)
    primitive.def_abstract_eval(abstract)
    batching.primitive_batchers[primitive] = batch
    for platform in ("cpu", "cuda", None):
        rule = mlir.lower_fun(functools.partial(lower, platform), multiple_results=multiple_results)
        mlir.register_lowering(primitive, rule, platform=platform)
    return primitive


def whole(array: jax.Array) -> jax.Array:
    """Gathered over any Explicit axes, as our primitives' operands and results are."""
    sharding = jax.typeof(array).sharding
    return jax.reshard(array, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else array


def bind(primitive: Primitive, *arrays: jax.Array, **params: Any) -> Any:
    """Binds on whole operands that vary over the same `shard_map` axes, as the transpose rules assume."""
    varying = frozenset().union(*(jax.typeof(array).mat.varying for array in arrays))

    def prepare(array: jax.Array) -> jax.Array:
        array, missing = whole(array), varying - jax.typeof(array).mat.varying
        return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array

    return primitive.bind(*map(prepare, arrays), **params)


def result_like(operand: Aval, shape: Sequence[int], dtype: Any) -> Aval:
    sharding = operand.sharding.update(spec=PartitionSpec())
    return operand.update(shape=tuple(shape), dtype=jnp.dtype(dtype), weak_type=False, sharding=sharding)


def mapped_size(arrays: Sequence[jax.Array], dims: Dims) -> int:
    return next(array.shape[dim] for array, dim in zip(arrays, dims, strict=True) if dim is not None)


def to_front(array: jax.Array, dim: int | None, size: int) -> jax.Array:
    """Puts a vmapped axis first, making one if the array has none."""
    return jax.lax.broadcast(array, (size,)) if dim is None else jnp.moveaxis(array, dim, 0)


def index_to_front(index: Sequence[jax.Array], dims: Dims, size: int) -> list[jax.Array]:
    """The same for a pattern's leaves. A pattern that is not mapped gets an axis of 1, which broadcasts."""
    size = size if any(dim is not None for dim in dims) else 1
    return [to_front(leaf, dim, size) for leaf, dim in zip(index, dims, strict=True)]
