"""Finds GPT-2's `Conv1D` weights, which are `[in, out]`. Other models give the same names to linear layers."""

import collections
import re
from typing import Any

from jaxsparse._src.torch.sources import Config, Sources

_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_NAME = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)\.weight$")
_WIDENINGS = {"c_attn.weight": (2, 3), "c_fc.weight": (4,)}  # their outputs over their inputs, unless pruned


def conv1d_names(sources: Sources, config: Config, origin: Any) -> list[str]:
    """Decides for each stack of blocks, since one checkpoint may hold a model of each kind."""
    stacks = collections.defaultdict(list)
    for name in filter(_NAME.search, sources):
        stacks[match[0] if (match := re.match(r".*?(?=\.\d+\.)", name)) else ""].append(name)
    return [name for names in stacks.values() if _is_conv1d(names, sources, config, origin) for name in names]


def _is_conv1d(names: list[str], sources: Sources, config: Config, origin: Any) -> bool:
    """Whether a weight is a `Conv1D`'s. Its bias decides, or failing that the config, or last the usual shapes."""
    shapes = {name: sources[name].shape for name in names if len(sources[name].shape) == 2}
    votes = set()
    for name, shape in shapes.items():
        bias = sources.get(name.removesuffix("weight") + "bias")
        if bias is not None and shape[0] != shape[1] and bias.shape in (shape[:1], shape[1:]):
            votes.add(bias.shape == shape[1:])
    if not votes and (model_type := config().get("model_type")):
        return model_type in _MODELS
    if not votes:
        for name, (rows, columns) in shapes.items():
            for ratio in _WIDENINGS.get(".".join(name.split(".")[-2:]), ()):
                if max(rows, columns) == ratio * min(rows, columns):
                    votes.add(columns > rows)
    if len(votes) > 1 or (not votes and any(name.endswith("c_attn.weight") for name in names)):
        raise ValueError(
            f"{origin}: {names[0]!r} is [in, out] if it is from GPT-2's Conv1D and [out, in] if it is from a linear "
            "layer, and its shape does not say which. Put the model's config.json beside the file, or pass the "
            "module to from_torch."
        )
    return any(votes)
