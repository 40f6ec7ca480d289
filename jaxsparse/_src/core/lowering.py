"""Lowers an operation to the pieces that its sharding plan gives each device."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding

from jaxsparse._src.core.sharding import NO_MESH, Axes, Rule, explicit_plan, is_cut, mesh_of, plan, units_of

Local = Callable[..., Sequence[jax.Array]]  # (summed, *operands) -> results, on one device's pieces


def lower(ctx: Any, operands: Sequence[Any], local: Local, rule: Rule, opaque: bool) -> Any:
    """`opaque` says that `local` may hold custom calls, which XLA cannot split by itself."""
    mesh = mesh_of(ctx.avals_in)
    if is_cut(ctx.avals_in) and (mesh.manual_axes or not mesh.auto_axes):
        ins, outs, summed = explicit_plan(rule, ctx.avals_in, ctx.avals_out)
        mapped = jax.shard_map(
            lambda *pieces: tuple(local(summed, *pieces)),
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
        specs = (_spec_on(mesh, array) for array in (*operands, *results))
        ins, outs, summed = plan(rule, avals, specs, mesh)

        def on_pieces(*pieces: jax.Array) -> tuple[jax.Array, ...]:
            with jax.sharding.use_abstract_mesh(NO_MESH), jax.enable_x64(x64):
                return tuple(local(summed, *pieces))

        return mesh, on_pieces, *(tuple(NamedSharding(mesh, spec) for spec in side) for side in (outs, ins))

    undivided = jax.jit(lambda *operands: tuple(local((), *operands)))
    fn = custom_partitioning(lambda *operands: undivided(*operands))
    fn.def_partition(partition, decode_shardings=False, **_for_shardy(rule, avals))
    return fn


def _spec_on(mesh: Mesh, array: Any) -> list[Axes]:
    """The axes that cut each dimension. JAX's own reading fails where XLA has cut one by only part of an axis."""
    spec: list[dict[str, int]] = [{} for _ in array.shape]
    if array.sharding is not None:
        pieces = array.sharding.devices_indices_map((mesh.size,) * len(spec))
        for dim, steps in enumerate(spec):
            starts = np.reshape(
                [pieces[device][dim].start or 0 for device in mesh.devices.flat], mesh.axis_sizes
            )
            for i, axis in enumerate(mesh.axis_names):
                if len(step := np.unique(np.diff(starts, axis=i))) == 1 and step[0] > 0:
                    steps[axis] = step[0]
    return [tuple(sorted(steps, key=steps.__getitem__, reverse=True)) for steps in spec]


def _for_shardy(rule: Rule, avals: Sequence[Any]) -> dict[str, Any]:
    """A dimension is its name's units times a factor of its own."""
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


class _Marker(tuple[Any, ...]):
    def __repr__(self) -> str:
        return "..."


def _marker() -> _Marker:
    fn = custom_partitioning(lambda x: x)
    fn.def_partition(None, sharding_rule="i -> i")
    return _Marker([jax.make_jaxpr(fn)(jax.ShapeDtypeStruct((1,), np.float32))])


# JAX tells a lowering its devices only if it finds `custom_partitioning` in the program, so each equation shows it one.
MARKER = _marker()
