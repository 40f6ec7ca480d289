"""Converts torch's tensors, state dicts and modules in memory."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.io.safetensors_files import DTYPES
from jaxsparse._src.ops import choose
from jaxsparse._src.torch import flax_layouts, torch_tensors
from jaxsparse._src.torch.key_groups import unwrapped
from jaxsparse._src.torch.load_torch import Reader
from jaxsparse._src.torch.sources import Decoded, Source, Sources
from jaxsparse._src.torch.state_dicts import sources_of, weights_in


def from_torch(obj: Any, *, compress: bool | None = None, device: Any = None, copy: bool = True) -> Any:
    """Converts a torch tensor to an array or a matrix, and a state dict or a module to what `load_torch` gives.

    Args:
        obj: A tensor of any layout or class that `load_torch` reads, a state dict or an `nn.Module`.
        compress: Whether dense matrices with zeros become sparse. By default weights do, and a lone tensor does not.
        device: Where to put the result, as for `jax.device_put`.
        copy: With False, a dense tensor that stays dense and on its device shares its memory through DLPack, and
            must then not be changed in place.
    """
    import torch

    computed: Sources = {}
    lone, conv1d = torch.is_tensor(obj), None
    if lone:
        tensors = {"tensor": obj}
    elif isinstance(obj, torch.nn.Module):
        tensors, computed, conv1d = _parts_of(obj)
    elif isinstance(obj, Mapping):
        tensors = weights_in(obj, "from_torch: the mapping") if obj else {}
    else:
        raise TypeError(f"from_torch takes a tensor, a state dict or a module, not {describe(obj)}")
    sources = sources_of(tensors, "from_torch")
    reader = Reader(
        sources | computed, dict, "from_torch", not lone if compress is None else compress, conv1d
    )
    targets = jax.device_put(0, device).devices() if not isinstance(device, jax.sharding.Sharding) else set()
    shared = {sources[name]: tensor for name, tensor in tensors.items() if _can_share(tensor, targets)}

    def convert(source: Source) -> Any:
        if source not in shared or source in reader.conv1d:
            return reader.place(source, reader.read(source), device)
        if reader.compress and choose.is_candidate(source.shape, jnp.dtype(source.dtype)):
            weight = reader.read(source)
            if isinstance(weight, SparseMatrix):
                return reader.place(source, weight, device)
        tensor = shared[source].detach()
        return jnp.from_dlpack(tensor.clone() if copy else tensor)

    weights = reader.each(convert, progress=not lone)
    for name, transposed in _convolutions(obj, weights) if isinstance(obj, torch.nn.Module) else ():
        flax_layouts.note_convolution(weights[name], transposed)
    return weights["tensor"] if lone else weights


def _can_share(tensor: Any, targets: set[Any]) -> bool:
    dtype = torch_tensors.dtype_name(tensor)
    if (
        not torch_tensors.is_plain(tensor)
        or not tensor.is_contiguous()
        or tensor.is_conj()
        or tensor.is_neg()
    ):
        return False
    places = [
        ("cuda", to.local_hardware_id) if to.platform == "gpu" else (to.platform, to.id or None)
        for to in targets
    ]
    whole = dtype in DTYPES.values() and jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)).name == dtype
    return whole and (tensor.device.type, tensor.device.index) in places


def _convolutions(module: Any, weights: Mapping[str, Any]) -> list[tuple[str, bool]]:
    """Returns the names of a module's convolution weights, and whether each convolution is transposed."""
    from torch import nn

    kinds = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    layers = {
        f"{path}.weight".removeprefix("."): layer
        for path, layer in module.named_modules()
        if isinstance(layer, kinds)
    }
    pairs = zip(unwrapped([*layers, *module.state_dict()]), layers.values(), strict=False)
    return [(name, layer.transposed) for name, layer in pairs if isinstance(weights.get(name), jax.Array)]


def _parts_of(module: Any) -> tuple[dict[str, Any], Sources, list[str]]:
    """Returns a module's stored tensors, those that parametrizations compute, and the names of its `Conv1D` weights."""
    import torch
    from torch.nn.utils import parametrize

    def compute(layer: Any, name: str) -> Decoded:
        with torch.no_grad():
            return torch_tensors.decode(getattr(layer, name))

    state = module.state_dict()
    tensors = weights_in(state, "from_torch") if state else {}
    computed, conv1d = {}, []
    for path, layer in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        if type(layer).__name__ == "Conv1D":
            conv1d.append(f"{prefix}weight")
        for name in layer.parametrizations if parametrize.is_parametrized(layer) else ():
            keys = [key for key in tensors if key.startswith(f"{prefix}parametrizations.{name}.")]
            first = sources_of({key: tensors.pop(key) for key in keys}, "from_torch")[keys[0]]
            computed[prefix + name] = first.replace(read=functools.partial(compute, layer, name))
    return tensors, computed, unwrapped([*conv1d, *tensors, *computed])[: len(conv1d)]
