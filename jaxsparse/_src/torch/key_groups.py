"""Joins the keys that together make one weight, and drops those that make none."""

import collections
import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.io.errors import blaming
from jaxsparse._src.torch import compressed_tensors, pack_quantized
from jaxsparse._src.torch.sources import Config, Decoded, Source, Sources


class _Group(NamedTuple):
    """A weight that `decode` makes of the sources at `keys`, of which the first has its dtype."""

    name: str
    keys: list[str]
    decode: Callable[..., Decoded]
    optional: tuple[str, ...] = ()  # keys whose sources follow, or None in their place
    dropped: tuple[str, ...] = ()
    packed: bool = False  # so that the shape of its first part says nothing of its own


def unwrapped(names: Iterable[str]) -> list[str]:
    """Strips what `torch.compile` and FSDP put into names, and what `DataParallel` puts in front of all of them."""
    names = [
        re.sub(r"(^|(?<=\.))(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.", "", name) for name in names
    ]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return names


def joined(sources: Sources, config: Config, origin: Any) -> Sources:
    """Returns the weights that the model computed with, by the names that it knew them by."""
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
    _check_no_scale_is_left(sources, origin)
    return sources


def _check_no_scale_is_left(sources: Sources, origin: Any) -> None:
    """Raises if an 8-bit weight has something beside it that looks like its scale, and that no rule has applied."""
    codes = collections.defaultdict(list)
    for name, source in sources.items():
        layer, _, leaf = name.rpartition(".")
        if (
            re.fullmatch(_CODES, source.dtype)
            and (len(source.shape) >= 2 or leaf == "weight")
            and not re.search(_SCALE, leaf)
        ):
            codes[layer].append(name)
            codes[name].append(name)
    for key in sources:
        layer, _, leaf = key.rpartition(".")
        for name in codes.get(layer, ()) if re.search(_SCALE, leaf) else ():
            stem = re.sub(r"[._]+(blocks|data|q|int8|fp8)$", "", name)
            of_the_layer = "weight" in name and re.match(r"_?(w_|q_?|pre_quant_)?scal|smooth", leaf)
            if of_the_layer or key.startswith((f"{stem}_", f"{stem}.")):
                raise ValueError(
                    f"{origin}: {name!r} is {sources[name].dtype} and {key!r} seems to scale it, in a way that "
                    "jaxsparse cannot decode. Dequantise the model in torch first."
                )


def _source(group: _Group, sources: Sources) -> Source:
    if missing := [key for key in group.keys if key not in sources]:
        raise ValueError(f"its part {missing[0]!r} is missing")
    parts = [sources.get(key) for key in (*group.keys, *group.optional)]
    nbytes = sum(part.nbytes for part in parts if part)
    first = sources[group.keys[0]]
    return first.replace(
        shape=() if group.packed else first.shape, nbytes=nbytes, read=functools.partial(group.decode, *parts)
    )


def _masked(original: Source, *masks: Source, binary: bool = False) -> Decoded:
    weight = original.array()
    for source in masks:
        sizes = zip(source.shape, weight.shape, strict=False)
        if len(source.shape) != weight.ndim or any(mine not in (1, theirs) for mine, theirs in sizes):
            raise ValueError(f"it has shape {weight.shape}, but its mask is {describe(source)}")
        mask = source.array()
        if binary and mask.dtype != bool and ((mask != 0) & (mask != 1)).any():
            raise ValueError("its mask holds more than 0 and 1, so what the model does with it is unknown")
        if binary and mask.any() and weight.any() and not np.logical_and(mask, weight).any():
            raise ValueError(
                "it is zero wherever its mask is set, so the mask may mark what was pruned, or be stale"
            )
        with np.errstate(all="ignore"):
            np.multiply(weight, mask.astype(weight.dtype, copy=False), out=weight)
    return Decoded(weight)


def _pruned(name: str, sources: Sources, _: Config) -> _Group | None:
    """Matches the keys that `torch.nn.utils.prune` leaves."""
    return _Group(name, [f"{name}_orig", f"{name}_mask"], _masked) if f"{name}_mask" in sources else None


def _beside_its_mask(key: str, sources: Sources, _: Config) -> _Group | None:
    """Matches a weight that its layer multiplies by a buffer, such as `weight_mask`, `mask` or `mask_weight`."""
    layer = key[: key.rfind(".") + 1]
    stem = re.sub(r"(^|[._])masks?$|(^|(?<=\.))masks?[._]", "", key)
    for name in stem, f"{stem}.weight", f"{layer}weight":
        if name != key and name in sources:
            shape, named = sources[name].shape, name == stem and re.search(r"(^|[._])(weight|bias)$", name)
            is_weight = len(shape) >= 2 and ("float" in sources[name].dtype or name.endswith("weight"))
            if named or (is_weight and shape == sources[key].shape):
                if name != stem and not _is_named_for_pruning(
                    key.removeprefix(layer), name == f"{stem}.weight"
                ):
                    raise ValueError(
                        f"it has the shape of {name!r}, but its name does not say whether it masks that weight. If "
                        f"it does, rename it to {name + '_mask'!r}. If not, remove it from the state dict."
                    )
                return _Group(name, [name, key], functools.partial(_masked, binary=True))
    return None


def _is_named_for_pruning(leaf: str, names_a_layer: bool) -> bool:
    """Tells a weight's mask, such as `pruning_mask` or `fc1_mask`, from another, such as `causal_mask`."""
    words = re.findall(r"[a-z]+", leaf.lower())
    if names_a_layer:
        return "mask" not in leaf or not any(re.fullmatch(_ACTIVATION_MASK, word) for word in words)
    return all(re.fullmatch(_WEIGHT_MASK, word) for word in words)


def _packed_weight(layer: str, sources: Sources, _: Config) -> _Group | None:
    """Matches a linear layer of `torch.ao.quantization`. Its own `scale` and `zero_point` are for activations."""
    key = f"{layer}_packed_params._packed_params.0"
    if len(sources[key].shape) != 2:
        return None
    return _Group(f"{layer}weight", [key], _as_it_is, dropped=(f"{layer}scale", f"{layer}zero_point"))


def _packed_bias(layer: str, sources: Sources, _: Config) -> _Group:
    return _Group(f"{layer}bias", [f"{layer}_packed_params._packed_params.1"], _as_it_is)


def _as_it_is(source: Source) -> Decoded:
    return source.read()


def _parametrized(prefix: str, sources: Sources, _: Config) -> _Group:
    """Matches a parametrized weight. `torch.ao`'s masks arrive under the name that a user's own would have."""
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
    """Matches a bitmask's parts. Early releases put them under the tensor's name, and later ones under its layer's."""
    keys = [f"{stem}{part}" for part in ("compressed", "bitmask", "shape")]
    if keys[0] not in sources and keys[2] not in sources:
        return None
    early = any(key.endswith(".weight.bitmask") or key == "weight.bitmask" for key in sources)
    name = stem.removesuffix(".") if early else f"{stem}weight"
    return _Group(name, keys, compressed_tensors.bitmask, (f"{stem}row_offsets",), packed=True)


def _marlin(layer: str, sources: Sources, _: Config) -> _Group:
    keys = [f"{layer}{part}" for part in ("weight_packed", "meta", "scale_packed")]
    return _Group(
        f"{layer}weight", keys, compressed_tensors.marlin, dropped=(f"{layer}weight_shape",), packed=True
    )


def _pack_quantized(layer: str, sources: Sources, config: Config) -> _Group | None:
    """Matches integers that are packed into int32. Other formats use the same key for packed floats."""
    name = f"{layer}weight"
    if sources[f"{name}_packed"].dtype != "int32" or f"{layer}meta" in sources:
        return None
    keys, decode = (
        [f"{name}_{part}" for part in ("packed", "scale", "shape")],
        functools.partial(pack_quantized.decode, config),
    )
    return _Group(
        name, keys, decode, (f"{name}_zero_point", f"{name}_g_idx"), _of_activations(layer), packed=True
    )


def _of_activations(layer: str) -> tuple[str, ...]:
    return tuple(f"{layer}{side}_{part}" for side in ("input", "output") for part in ("scale", "zero_point"))


def _scaled(name: str, sources: Sources, config: Config) -> _Group | None:
    """Matches a weight and its scales.

    A float weight is not yet divided by them, and activations' scales are dropped.
    """
    if name not in sources or not re.fullmatch(_CODES, sources[name].dtype):
        return None
    keys, layer = [name, f"{name}_scale"], name[: name.rfind(".") + 1]
    shape, scales = (sources[key].shape for key in keys)
    if name != f"{layer}weight" and len(scales) != len(shape) and math.prod(scales) > 1:
        raise ValueError(
            f"nothing says along which axes of {name!r}, of shape {shape}, its scales {scales} run"
        )
    optional = (f"{name}_zero_point", f"{name}_g_idx")
    return _Group(
        name, keys, functools.partial(compressed_tensors.scaled, config), optional, _of_activations(layer)
    )


# In the order in which they apply. A rule gets the first group of the key that matched.
_RULES: dict[str, Callable[[str, Sources, Config], _Group | None]] = {
    r"(.+)_orig": _pruned,
    r"((?:.*\.)?parametrizations\.\w+)\.original0?": _parametrized,
    r"(.*\.|)_packed_params\._packed_params\.0": _packed_weight,
    r"(.*\.|)_packed_params\._packed_params\.1": _packed_bias,
    r"(.*\.|)bitmask": _bitmask,
    r"(.*\.|)scale_packed": _marlin,
    r"(.*\.|)weight_packed": _pack_quantized,
    r"(masks?\..*|.*mask[^.]*)": _beside_its_mask,
    r"(.+)_scale": _scaled,
}

_CODES = r"u?int8|float8\w+"  # the dtypes that need a scale
_WEIGHT_MASK = r"(weight|w|kernel|param|prun\w*?|spars\w*?|binary|fixed|score|buffer)?(mask)?s?"
_ACTIVATION_MASK = r"causal|attn?|attention|pad(ding)?|drop(out)?|window"
_SCALE = r"scal|zero|absmax|smooth"
_ASP = r"__\w+_mma_(mask|pruned_p)$"  # its weights hold their zeros already
_UNREAD = r"(^|\.)(compressed|weight_packed|qweight|weight_scale_inv|SCB|absmax|_packed_params\..*)$"
