"""The record of matrices in panels. The parts' own format answers most of what it is asked."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxsparse._src.core.arguments import as_sizes
from jaxsparse._src.core.format import Format, Variant, format_name, format_of
from jaxsparse._src.core.grid import in_parts
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.formats.panels.dispatch import PanelKernels
from jaxsparse._src.formats.panels.matrix import Paneled
from jaxsparse._src.formats.panels.pattern import PanelPattern


def _compress_like(dense: jax.Array, pattern: PanelPattern) -> Paneled:
    stored = dense.mT if pattern.transposed else dense
    split = in_parts(stored, pattern.count, pattern.axis, pattern.width)
    parts = format_of(pattern.parts).compress_like(split, pattern.parts)
    matrix = Paneled.of(parts, pattern.axis, stored.shape[pattern.axis])
    return matrix.mT if pattern.transposed else matrix


def _random_pattern(
    key: jax.Array, shape: tuple[int, int], layer: str, panels: Any, of_part: Callable[..., Pattern]
) -> Pattern:
    """Draws each part by `of_part(key, shape, layer)`, or the whole matrix if `panels` is None."""
    if panels is None:
        return of_part(key, shape, layer)
    counts = as_sizes(panels, "panels", layer, least=1)
    axis = -2 if counts[0] > 1 else -1
    if min(counts) > 1 or shape[axis] % counts[axis]:
        raise ValueError(
            f"{layer}: panels must be (count, 1) or (1, count), and divide the kernel's shape {shape}, not {panels}"
        )
    part = shape[0] // counts[0], shape[1] // counts[1]
    parts = jax.vmap(lambda key: of_part(key, part, layer))(jax.random.split(key, counts[axis]))
    if part[axis] % (block := parts.arguments().get("block_shape", (1, 1)))[axis]:
        raise ValueError(f"{layer}: panels of shape {part} would divide blocks of {block}")
    return PanelPattern(parts=parts, axis=axis, pad=0)


def _host_places(pattern: PanelPattern, part: slice) -> tuple[np.ndarray, np.ndarray]:
    def of_part(i: int) -> np.ndarray:
        own = pattern.parts.map_index(lambda leaf: np.asarray(leaf)[i])
        stored = np.broadcast_arrays(*format_of(own).host_places(own, slice(0, own.values_shape[0])))
        places = np.stack(stored[:: -1 if own.transposed else 1])
        along = places[pattern.axis]
        places[pattern.axis] = np.where(along < pattern.width, along + i * pattern.width, 2**31 - 1)
        return places

    rows, columns = np.stack(list(map(of_part, range(part.start, part.stop))), 1)
    return rows, columns


def _decode(fields: dict[str, Any], shape: tuple[int, int], node: Mapping[str, Any]) -> PanelPattern:
    whole = PanelPattern(**fields, axis=node["axis"], pad=0)
    if problem := whole.problem():
        raise ValueError(problem)
    return dataclasses.replace(whole, pad=max(0, whole.stored_shape[whole.axis] - shape[whole.axis]))


PANELS = Format(
    name="panels",
    variants={"panels": Variant(Paneled, None)},
    variant_of=lambda pattern: "panels",
    describe=lambda pattern: f"{format_name(pattern.parts)} in {pattern.count} panels",
    kernels=PanelKernels,
    layout_options=lambda pattern: (
        format_of(pattern.parts).layout_options(pattern.parts)
        | {"format": pattern.parts.format, "panels": pattern.arguments()["panels"]}
    ),
    compress_like=_compress_like,
    random_pattern=_random_pattern,
    candidate=lambda *arguments: None,
    dense_from=lambda pattern: format_of(pattern.parts).dense_from(pattern.parts),
    host_places=_host_places,
    decode=_decode,
)
