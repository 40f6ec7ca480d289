"""Joins the keys that together make one weight, and drops those that make none."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.interop import compressed_tensors
from jaxsparse._src.interop.sources import Config, Decoded, Source, Sources, blaming


class _Group(NamedTuple):
    """A weight that `decode` makes of the sources at `keys`, of which the first has its dtype."""

    name: str
    keys: list[str]
    decode: Callable[..., Decoded]
    optional: tuple[str, ...] = ()  # keys whose sources follow, or None in their place
    dropped: tuple[str, ...] = ()


def unwrapped(names: Iterable[str]) -> list[str]:
    """Without what `torch.compile` and FSDP put into names, and `DataParallel` in front of all of them."""
    names = [
        re.sub(r"(^|(?<=\.))(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.", "", name) for name in names
    ]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return names


def joined(sources: Sources, config: Config, origin: Any) -> Sources:
    """The weights that the model computed with, by the names that it knew them by."""
    if len(set(names := unwrapped(sources))) == len(sources):
        sources = dict(zip(names, sources.values(), strict=True))
    sources = {name: source for name, source in sources.items() if not re.search(_ASP, name)}
    for pattern, rule in _RULES.items():
        groups = {}
        for name in sources:
            with blaming(origin, name):
                if (match := re.fullmatch(pattern, name, re.DOTALL)) and (
                    group := rule(match[1], sources, config)
                ):
                    groups[name] = group
        used = {key for group in groups.values() for key in (*group.keys, *group.optional, *group.dropped)}
        result: Sources = {}
        for name, source in sources.items():
            if name in groups:
                with blaming(origin, groups[name].name):
                    name, source = groups[name].name, _source(groups[name], sources)
            elif name in used:
                continue
            if result.setdefault(name, source) is not source:
                raise ValueError(f"{origin}: {name!r} is stored twice, as it is and in parts")
        sources = result
    for name in sources:
        if re.search(_UNREAD, name):
            raise ValueError(
                f"{origin}: {name!r} belongs to a packed weight that has lost a part, or is in a format that "
                "jaxsparse cannot decode"
            )
    return sources


def _source(group: _Group, sources: Sources) -> Source:
    if missing := [key for key in group.keys if key not in sources]:
        raise ValueError(f"its part {missing[0]!r} is missing")
    parts = [sources.get(key) for key in (*group.keys, *group.optional)]
    nbytes = sum(part.nbytes for part in parts if part)
    return sources[group.keys[0]].replace(nbytes=nbytes, read=functools.partial(group.decode, *parts))


def _masked(original: Source, *masks: Source, binary: bool = False) -> Decoded:
    weight = original.array()
    for source in masks:
        if source.shape != weight.shape:
            raise ValueError(f"it has shape {weight.shape}, but its mask is {describe(source)}")
        mask = source.array()
        if binary and mask.dtype != bool and ((mask != 0) & (mask != 1)).any():
            raise ValueError("its mask holds more than 0 and 1, so what its parametrization does is unknown")
        with np.errstate(all="ignore"):
            np.multiply(weight, mask.astype(weight.dtype, copy=False), out=weight)
    return Decoded(weight)


def _pruned(name: str, sources: Sources, _: Config) -> _Group | None:
    """`torch.nn.utils.prune`"""
    return _Group(name, [f"{name}_orig", f"{name}_mask"], _masked) if f"{name}_mask" in sources else None


def _parametrized(prefix: str, sources: Sources, _: Config) -> _Group:
    """`torch.ao`'s masks arrive here under the name that a user's own would have."""
    parts = [key for key in sources if key.startswith(f"{prefix}.")]
    masks = [key for key in parts if re.fullmatch(r"\.\d+\.mask", key.removeprefix(prefix))]
    if parts == [f"{prefix}.original"]:
        raise ValueError(
            "it is a weight before pruning, and its mask is not in the checkpoint. Call the sparsifier's "
            "squash_mask() before saving, or save its state_dict() beside the model's."
        )
    if set(parts) != {f"{prefix}.original", *masks}:
        raise ValueError(
            "it is the input of a parametrization other than a mask. Call "
            "torch.nn.utils.parametrize.remove_parametrizations before saving."
        )
    name = "".join(prefix.rsplit("parametrizations.", 1))
    return _Group(name, [f"{prefix}.original", *masks], functools.partial(_masked, binary=True))


def _bitmask(stem: str, sources: Sources, _: Config) -> _Group | None:
    """Early releases put the parts under each tensor's own name, and later ones under its layer's."""
    keys = [f"{stem}{part}" for part in ("compressed", "bitmask", "shape")]
    if keys[0] not in sources and keys[2] not in sources:
        return None
    early = any(key.endswith(".weight.bitmask") or key == "weight.bitmask" for key in sources)
    name = stem.removesuffix(".") if early else f"{stem}weight"
    return _Group(name, keys, compressed_tensors.bitmask, (f"{stem}row_offsets",))


def _marlin(layer: str, sources: Sources, _: Config) -> _Group:
    keys = [f"{layer}{part}" for part in ("weight_packed", "meta", "scale_packed")]
    return _Group(f"{layer}weight", keys, compressed_tensors.marlin, dropped=(f"{layer}weight_shape",))


def _scaled(layer: str, sources: Sources, config: Config) -> _Group | None:
    """A float weight is not yet divided by its scale. Activations stay unrounded, so theirs go."""
    keys = [f"{layer}weight", f"{layer}weight_scale"]
    if keys[0] not in sources or not re.fullmatch(r"u?int8|float8\w+", sources[keys[0]].dtype):
        return None
    optional = (f"{layer}weight_zero_point", f"{layer}weight_g_idx")
    dropped = tuple(
        f"{layer}{side}_{part}" for side in ("input", "output") for part in ("scale", "zero_point")
    )
    return _Group(keys[0], keys, functools.partial(compressed_tensors.scaled, config), optional, dropped)


# In the order in which they apply. A rule gets the first group of the key that matched.
_RULES: dict[str, Callable[[str, Sources, Config], _Group | None]] = {
    r"(.+)_orig": _pruned,
    r"((?:.*\.)?parametrizations\.\w+)\.original0?": _parametrized,
    r"(.*\.|)bitmask": _bitmask,
    r"(.*\.|)scale_packed": _marlin,
    r"(.*\.|)weight_scale": _scaled,
}

_ASP = r"__\w+_mma_(mask|pruned_p)$"  # its weights hold their zeros already
_UNREAD = r"(^|\.)(compressed|weight_packed|qweight|weight_scale_inv|SCB|absmax|_packed_params\..*)$"
