"""Lowers an operation to the shards that its sharding plan gives each device."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding

from jaxsparse._src.core import compat
from jaxsparse._src.core.sharding import NO_MESH, Rule, explicit_plan, is_sharded, mesh_of, plan, units_of

Local = Callable[..., Sequence[jax.Array]]  # (summed, *operands) -> results, on one device's shards


def is_partitioned(ctx: Any) -> bool:
    """Whether the program runs on several devices, and the operands are not yet one device's shards."""
    mesh = mesh_of(ctx.avals_in)
    if mesh.manual_axes:
        return not mesh.are_all_axes_manual
    return mesh.size > 1 or getattr(ctx.module_context.axis_context, "num_devices", 1) > 1


def lower(ctx: Any, operands: Sequence[Any], local: Local, rule: Rule, opaque: bool) -> Any:
    """Lowers `local` on each device's shards. `opaque` says that it may hold custom calls, which XLA cannot shard."""
    mesh = mesh_of(ctx.avals_in)
    if is_sharded(ctx.avals_in) and (mesh.manual_axes or not mesh.auto_axes):
        ins, outs, summed = explicit_plan(rule, ctx.avals_in, ctx.avals_out)
        mapped = jax.shard_map(
            lambda *shards: tuple(local(summed, *shards)),
            mesh=mesh,
            in_specs=tuple(ins),
            out_specs=tuple(outs),
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )
        return mlir.lower_fun(mapped)(ctx, *operands)
    fn = functools.partial(local, ())
    if mesh.manual_axes or (mesh.explicit_axes and not mesh.auto_axes):
        return mlir.lower_fun(fn)(ctx, *operands)
    with jax.sharding.use_abstract_mesh(NO_MESH):  # among Auto axes, Explicit ones are as good as Auto
        if opaque and getattr(ctx.module_context.axis_context, "num_devices", 1) > 1:
            fn = _partitioned(local, rule, [*ctx.avals_in, *ctx.avals_out])
        untyped = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
        return mlir.lower_fun(fn)(ctx.replace(avals_in=untyped), *operands)


def _partitioned(local: Local, rule: Rule, avals: Sequence[Any]) -> Any:
    x64 = jax.enable_x64.value

    def partition(mesh: Mesh, operands: Sequence[Any], results: Sequence[Any]) -> Any:
        if mesh.empty:
            mesh = Mesh(sorted(operands[0].sharding.device_set, key=lambda device: device.id), ("all",))
        specs = (compat.spec_on(mesh, array) for array in (*operands, *results))
        ins, outs, summed = plan(rule, avals, specs, mesh)

        def on_shards(*shards: jax.Array) -> tuple[jax.Array, ...]:
            with jax.sharding.use_abstract_mesh(NO_MESH), jax.enable_x64(x64):
                return tuple(local(summed, *shards))

        return mesh, on_shards, *(tuple(NamedSharding(mesh, spec) for spec in side) for side in (outs, ins))

    undivided = jax.jit(lambda *operands: tuple(local((), *operands)))
    fn = custom_partitioning(lambda *operands: undivided(*operands))
    fn.def_partition(partition, decode_shardings=False, **_for_shardy(rule, avals))
    return fn


def _for_shardy(rule: Rule, avals: Sequence[Any]) -> dict[str, Any]:
    """Writes the rule in Shardy's notation, where a dimension is its name's units times a factor of its own."""
    units, sizes, own = units_of(rule, avals), {}, (f"own{i}" for i in itertools.count())
    unsized = set(units)

    def word(name: str | None, size: int) -> str:
        if name not in units:
            return next(own)
        if size == units[name]:
            unsized.discard(name)
            return name
        sizes[factor := next(own)] = size // units[name]
        return f"({name} {factor})"

    names = (*rule.operands, *rule.results)
    words = [" ".join(map(word, dims, aval.shape)) for dims, aval in zip(names, avals, strict=True)]
    count, kept = len(rule.operands), set(itertools.chain(*rule.results))
    return {
        "sharding_rule": f"{', '.join(words[:count])} -> {', '.join(words[count:])}",
        "reduction_factors": tuple(name for name in units if name not in kept),
        **sizes,
        **{name: units[name] for name in unsized},
    }
