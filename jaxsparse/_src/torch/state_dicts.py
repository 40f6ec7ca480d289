"""Finds the weights among what a training checkpoint holds."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from jaxsparse._src.io.errors import blaming
from jaxsparse._src.torch import torch_tensors
from jaxsparse._src.torch.key_groups import unwrapped
from jaxsparse._src.torch.sources import Source, Sources

# Where checkpoints keep the weights. The second group counts only if they have none of the first.
_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model"), ("model_state", "module", "net", "network")
_DEEPEST = 8

# Words in the keys of what a checkpoint holds beside its weights: the state of training, masks, and other versions
# of the model. The second list is not for dictionaries, since a part of a model may be called `score`.
_TRAINING_STATE = (
    r"opt|optim\w*|sched\w*|scaler|rng|random|callbacks?|loops|hyper|hparams|args|cfg|config|metrics?|meters?|history"
    r"|loss(es)?|masks|sparsifier|ema|swa|avg|averaged?|best"
)
_FIGURES = r"acc|accuracy|score|error|ppl|perplexity|val|valid\w*|epochs?|steps?|iter\w*|lr|time"


def weights_in(saved: Any, origin: Any) -> dict[str, Any]:
    """Returns the model's tensors, without its optimizer's state and counters, and with the masks of its sparsifier."""
    weights, masks = _state_dict(saved, origin, _DEEPEST), _sparsifier_masks(saved, 2)
    for name in list(weights):
        layer, found, rest = name.rpartition("parametrizations.")
        if found and rest.endswith(".original"):
            tensor = rest.removesuffix(".original")
            if (mask := masks.get(unwrapped([layer + tensor])[0])) is not None:
                weights.setdefault(f"{layer}parametrizations.{tensor}.0.mask", mask)
    known = dict(zip(unwrapped(weights), weights, strict=True))
    for layer, mask in _listed_masks(saved).items():
        for name in known.keys() & {layer, f"{layer}.weight"}:
            weights.setdefault(f"{known[name]}_mask", mask)
    return weights


def sources_of(tensors: Mapping[str, Any], origin: Any) -> Sources:
    sources: Sources = {}
    tied: dict[Any, Source] = {}
    for name, tensor in tensors.items():
        with blaming(origin, name):
            dtype, nbytes = torch_tensors.dtype_name(tensor), torch_tensors.stored_bytes(tensor)
            source = Source(
                tuple(tensor.shape), dtype, nbytes, functools.partial(torch_tensors.decode, tensor)
            )
            sources[name] = tied.setdefault(torch_tensors.identity(tensor), source)
    return sources


def _state_dict(saved: Any, origin: Any, depth: int) -> dict[str, Any]:
    from torch import is_tensor

    if not isinstance(saved, Mapping):
        raise ValueError(f"{origin} holds a {type(saved).__name__}, not a state dict")
    present = ([key for key in keys if isinstance(saved.get(key), Mapping)] for keys in _WEIGHT_KEYS)
    named = next(filter(None, present), [])
    nested = [
        key for key, value in saved.items() if isinstance(value, Mapping) and _has_weights(value, depth)
    ]
    tensors = {str(key): value for key, value in saved.items() if is_tensor(value)}
    only_counters = all(tensor.ndim == 0 for tensor in tensors.values())
    if depth and (
        inner := named if len(named) == 1 else nested if len(nested) == 1 and only_counters else None
    ):
        weights = _state_dict(saved[inner[0]], origin, depth - 1)
        beside = _weights_beside({key: value for key, value in saved.items() if key != inner[0]}, depth)
        if not beside:
            return weights
        both = dict(zip(unwrapped(weights), weights.values(), strict=True)) | beside
        if len(both) < len(weights) + len(beside):
            raise ValueError(
                f"{origin} holds several sets of tensors whose names clash, under {list(saved)[:8]}. "
                "Save the model's state dict alone."
            )
        return both
    if nested:
        raise ValueError(
            f"{origin} holds several sets of tensors, among them {nested[:8]}. Save the model's state dict alone."
        )
    for key, value in saved.items():
        if type(value).__name__ == "ScriptObject":
            raise ValueError(
                f"{origin}: {key!r} is packed in a way that only torch can read. Dequantise it there first."
            )
        if isinstance(value, list | tuple):
            tensors |= {f"{key}.{i}": item for i, item in enumerate(value) if is_tensor(item)}
    if not tensors:
        raise ValueError(f"{origin} holds no tensors under {list(saved)[:8]}")
    return tensors


def _weights_beside(saved: Mapping[Any, Any], depth: int) -> dict[str, Any]:
    """Returns the parts of a model that lie beside its state dict, such as a head, by their keys joined with dots."""
    from torch import is_tensor

    def says(key: Any, words: str) -> bool:
        return any(re.fullmatch(words, word) for word in re.findall(r"[a-z]+", str(key).lower()))

    def flat(prefix: str, node: Any, depth: int) -> dict[str, Any]:
        if is_tensor(node):
            return {prefix: node}
        node = dict(enumerate(node)) if isinstance(node, list | tuple) else node
        if depth == 0 or not isinstance(node, Mapping) or _is_optimizer(node):
            return {}
        names = zip(unwrapped(map(str, node)), node.values(), strict=True)
        return {
            at: leaf
            for name, child in names
            for at, leaf in flat(f"{prefix}.{name}", child, depth - 1).items()
        }

    weights: dict[str, Any] = {}
    for key, value in saved.items():
        is_figure = not isinstance(value, Mapping) and says(key, _FIGURES)
        is_counter = is_tensor(value) and not value.is_floating_point()
        is_mask = re.search(r"(^|_)mask(_dict|_state(_dict)?)?$", str(key)) and isinstance(value, Mapping)
        if not (is_figure or is_counter or is_mask or says(key, _TRAINING_STATE)):
            weights |= flat(str(key), value, depth)
    return weights


def _has_weights(node: Any, depth: int) -> bool:
    """Whether a node holds a model's weights. The state of an optimizer or a sparsifier does not count."""
    from torch import is_tensor

    if not isinstance(node, Mapping):
        return is_tensor(node)
    return (
        depth > 0
        and not _is_optimizer(node)
        and any(_has_weights(child, depth - 1) for child in node.values())
    )


def _is_optimizer(node: Mapping[Any, Any]) -> bool:
    return "state" in node and ("param_groups" in node or "groups" in node)


def _listed_masks(saved: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns the masks that a training checkpoint keeps in a dictionary of their own, by weight or layer name."""
    from torch import is_tensor

    masks = {
        str(name): mask
        for key, value in saved.items()
        if re.search(r"(^|_)masks?(_|$)", str(key)) and isinstance(value, Mapping)
        for name, mask in value.items()
        if is_tensor(mask)
    }
    names = (re.sub(r"[._]mask$", "", name) for name in unwrapped(masks))
    return dict(zip(names, masks.values(), strict=True))


def _sparsifier_masks(saved: Any, depth: int) -> dict[str, Any]:
    """Finds a `torch.ao` sparsifier's masks, which it keeps at `["state"][name]["mask"]`, by their weights' names."""
    from torch import is_tensor

    if not isinstance(saved, Mapping):
        return {}
    masks: dict[str, Any] = {}
    for value in saved.values() if depth else ():
        masks |= _sparsifier_masks(value, depth - 1)
    for name, state in saved["state"].items() if isinstance(saved.get("state"), Mapping) else ():
        if isinstance(state, Mapping) and is_tensor(state.get("mask")):
            masks[unwrapped([str(name)])[0]] = state["mask"]
    return masks
