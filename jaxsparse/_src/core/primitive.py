"""What all our primitives have in common."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxsparse._src.core import compat, lowering, sharding

Aval = Any
Dims = Sequence[int | None]


class Operation:
    """A primitive with its rules. Calling it binds it.

    Args:
        abstract: From the operands' types to the result's, or to a list of them if `multiple_results`.
        names: From the same to its `sharding.Rule`.
        lower: `lower(platform, *arrays, **params)`, a JAX function. `platform` is "cpu", "cuda", or None for any other.
            If the rule can shard a dimension that a result lacks, it may also get `summed=`, the axes that do.
        batch: The rule for `vmap`. `jvp` and `transpose` are JAX's too.
        for_shards: `for_shards(operands, **params)` gives the operands and parameters to lower with where XLA
            partitions the program. The operands may be anything, so it can only leave some out.
    """

    def __init__(
        self,
        name: str,
        *,
        abstract: Callable[..., Any],
        names: Callable[..., sharding.Rule],
        lower: Callable[..., Any],
        batch: Callable[..., Any],
        jvp: Callable[..., Any] | None = None,
        transpose: Callable[..., Any] | None = None,
        for_shards: Callable[..., Any] = lambda operands, **params: (operands, params),
        multiple_results: bool = False,
    ) -> None:
        self._for_shards = for_shards
        self._abstract, self._names, self._lower = abstract, names, lower
        self._primitive = primitive = Primitive(f"jaxsparse_{name}")
        primitive.multiple_results = multiple_results

        @functools.partial(jax.jit, static_argnums=0)
        def compiled(params: tuple[tuple[str, Any], ...], *arrays: jax.Array) -> Any:
            return primitive.bind(*arrays, **dict(params))

        def eager(*arrays: jax.Array, **params: Any) -> Any:
            with jax.disable_jit(False):
                return compiled(tuple(params.items()), *arrays)

        primitive.def_impl(eager)
        primitive.def_abstract_eval(_unmarked(self._types))
        for rules, rule in (
            (batching.primitive_batchers, batch),
            (ad.primitive_jvps, jvp),
            (ad.primitive_transposes, transpose),
        ):
            if rule is not None:
                rules[primitive] = _unmarked(rule)
        for platform in ("cpu", "cuda", None):
            mlir.register_lowering(
                primitive, _unmarked(functools.partial(self._lowering, platform)), platform=platform
            )

    def __call__(self, *arrays: jax.Array, **params: Any) -> Any:
        return self._primitive.bind(
            *self.prepared(*arrays, **params), marker=compat.PARTITIONING_MARKER, **params
        )

    def prepared(self, *arrays: jax.Array, **params: Any) -> list[jax.Array]:
        """Shards the operands as planned, and makes them vary over the same `shard_map` axes, as transposing needs."""
        avals = list(map(jax.typeof, arrays))
        if sharding.is_sharded(avals):
            specs, mesh = self._plan(avals, params).operands, sharding.mesh_of(avals)
            arrays = tuple(
                sharding.placed(array, spec, mesh) for array, spec in zip(arrays, specs, strict=True)
            )
        varying = frozenset().union(*(aval.mat.varying for aval in avals))
        return [
            jax.lax.pcast(array, missing, to="varying")
            if (missing := tuple(varying - aval.mat.varying))
            else array
            for array, aval in zip(arrays, avals, strict=True)
        ]

    def _listed(self, results: Any) -> list[Any]:
        return list(results) if self._primitive.multiple_results else [results]

    def _plan(self, avals: Sequence[Aval], params: dict[str, Any]) -> sharding.Plan:
        results = self._listed(self._abstract(*avals, **params))
        return sharding.explicit_plan(self._names(*avals, **params), avals, results)

    def _types(self, *avals: Aval, **params: Any) -> Any:
        results = self._abstract(*avals, **params)
        if not sharding.is_sharded(avals):
            return results
        typed = [
            result.update(sharding=NamedSharding(sharding.mesh_of(avals), spec))
            for result, spec in zip(self._listed(results), self._plan(avals, params).results, strict=True)
        ]
        return typed if self._primitive.multiple_results else typed[0]

    def _lowering(self, platform: str | None, ctx: Any, *operands: Any, **params: Any) -> Any:
        if lowering.is_partitioned(ctx):
            kept, params = self._for_shards(range(len(operands)), **params)
            ctx, operands = (
                ctx.replace(avals_in=[ctx.avals_in[i] for i in kept]),
                tuple(operands[i] for i in kept),
            )

        def local(summed: sharding.Axes, *arrays: jax.Array) -> list[jax.Array]:
            return self._listed(
                self._lower(platform, *arrays, **params, **({"summed": summed} if summed else {}))
            )

        return lowering.lower(
            ctx, operands, local, self._names(*ctx.avals_in, **params), platform is not None
        )


def _unmarked(rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, marker, **params: rule(*args, **params)


def linear_jvp(fn: Callable[..., jax.Array]) -> Callable[..., Any]:
    """Makes the JVP rule of a function that is linear in its first operand, and whose other operands are indices."""

    def rule(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, jax.Array]:
        return fn(*primals, **params), fn(ad.instantiate_zeros(tangents[0]), *primals[1:], **params)

    return rule


def linear_transpose(fn: Callable[..., jax.Array]) -> Callable[..., Any]:
    """Makes the transpose rule of a linear function from `fn(cotangent, type of the first operand, *indices)`."""

    def rule(cotangent: Any, first: Any, *indices: jax.Array, **params: Any) -> list[Any]:
        result = fn(ad.instantiate_zeros(cotangent), first.aval, *indices, **params)
        return [sharding.placed_like(result, first.aval), *[None] * len(indices)]

    return rule


def result_like(operand: Aval, shape: Sequence[int], dtype: Any) -> Aval:
    unsharded = operand.sharding.update(spec=PartitionSpec())
    return operand.update(shape=tuple(shape), dtype=jnp.dtype(dtype), weak_type=False, sharding=unsharded)


def to_front(arrays: Sequence[jax.Array], dims: Dims, indices: Container[int] = ()) -> list[jax.Array]:
    """Puts the vmapped axis of each first, making one where there is none.

    If none of `indices`, the positions of a pattern's leaves, is mapped, they get an axis of 1, which broadcasts.
    """
    like, at = next((array, dim) for array, dim in zip(arrays, dims, strict=True) if dim is not None)
    shared = all(dim is None for i, dim in enumerate(dims) if i in indices)

    def fronted(i: int, array: jax.Array, dim: int | None) -> jax.Array:
        if dim is not None:
            return jnp.moveaxis(array, dim, 0)
        if shared and i in indices:
            return jnp.expand_dims(array, 0)
        return sharding.broadcast(array, (like.shape[at], *array.shape), range(1, array.ndim + 1), like, [at])

    return list(map(fronted, range(len(arrays)), arrays, dims))
