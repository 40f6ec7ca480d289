"""To torch's tensors and state dicts in memory."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxsparse._src.core.diagnostics import describe, is_traced
from jaxsparse._src.core.format import format_of, wrap
from jaxsparse._src.core.host_arrays import as_bytes
from jaxsparse._src.flax.runtime import RuntimeSparseLinear
from jaxsparse._src.flax.variables import holds_stored_values
from jaxsparse._src.io.safetensors_files import DTYPES
from jaxsparse._src.ops.panels import with_panels_joined
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.torch import flax_layouts
from jaxsparse._src.torch.flax_names import in_own_order, nnx_weights, torch_names, with_patterns
from jaxsparse._src.torch.torch_state import alone_and_quiet


def to_torch(obj: Any, *, dense: bool = False, copy: bool = True) -> Any:
    """Converts an array, a matrix or a tree of them to torch's tensors, and an NNX model to a state dict.

    CSR, CSC and blocks become torch's CSR, CSC and BSR. Where those cannot hold them they become COO: repeated
    entries, blocks that overhang, or a batch of unequal counts. 2:4 and bitmaps become dense, and a `Quantized` is
    multiplied out.

    Args:
        obj: What to convert. An NNX model's weights get torch's names and order of axes.
        dense: Whether every matrix becomes dense, as `load_state_dict` needs.
        copy: With False, tensors share the arrays' memory through DLPack where they can, and must then not be
            changed in place.
    """

    def convert(leaf: Any) -> Any:
        if not (is_matrix(leaf) or isinstance(leaf, jax.Array | np.ndarray | np.generic)):
            if leaf is obj:
                raise TypeError(
                    f"to_torch takes an array, a matrix, a tree of them or an NNX model, not {describe(obj)}"
                )
            return leaf
        if is_traced(*jax.tree.leaves(leaf)):
            raise TypeError(
                f"to_torch needs the values of {describe(leaf)}, so call it outside jit, vmap and grad"
            )
        if not is_matrix(leaf := in_own_order(leaf) if is_matrix(leaf) else leaf):
            tensor = _tensor(leaf)
        elif dense or not format_of(leaf.pattern).standard_layout(leaf.pattern):
            return _tensor(leaf.to_dense())
        else:
            tensor = _sparse(leaf._plain())
        return tensor.clone() if copy else tensor

    def opened(node: Any) -> Any:
        if holds_stored_values(node):
            raise TypeError(
                "to_torch takes an NNX model with sparse layers whole, not its state: use nnx.merge first"
            )
        return state_dict(node) if isinstance(node, nnx.Module) else node

    tree = with_patterns(obj) if isinstance(obj, Mapping) else obj
    tree = jax.tree.map(
        opened, tree, is_leaf=lambda node: isinstance(node, nnx.Module | nnx.Variable) or is_matrix(node)
    )
    return jax.tree.map(convert, with_panels_joined(tree), is_leaf=is_matrix)


def state_dict(model: nnx.Module) -> dict[str, Any]:
    weights, state = nnx_weights(model), {}
    names = torch_names(weights)
    for path, (weight, layer) in weights.items():
        if path[-1] == "kernel" and weight.ndim >= 2:
            pruned = isinstance(layer, RuntimeSparseLinear) and not layer.sparse_inputs
            weight = flax_layouts.torch_weight(layer.matrix if pruned else weight, layer)
        elif path[-1] == "bias" and isinstance(heads := getattr(layer, "out_features", None), tuple):
            weight = weight.reshape(*weight.shape[: -len(heads)], -1)
        if names[path] in state:
            raise ValueError(f"to_torch: two of the model's weights would both be called {names[path]!r}")
        state[names[path]] = weight
    return state


def _tensor(array: Any) -> Any:
    import torch

    if array.dtype.name not in (*DTYPES.values(), "complex128"):
        raise TypeError(f"to_torch: torch has no dtype for {describe(array)}")
    if isinstance(array, jax.Array) and len(array.devices()) == 1:
        (device,) = array.devices()
        if device.platform == "cpu" or (device.platform == "gpu" and torch.cuda.is_available()):
            return torch.from_dlpack(array)
    host, dtype = np.array(array, order="C"), getattr(torch, array.dtype.name)
    if not host.size:
        return torch.empty(host.shape, dtype=dtype)
    return torch.from_numpy(as_bytes(host)).view(dtype).view(host.shape)


def _sparse(matrix: Any) -> Any:
    import torch

    matrix.validate()
    layout, batch = format_of(matrix.pattern).standard_layout(matrix.pattern), matrix.shape[:-2]
    blocks = layout == "bsr"
    if blocks:
        matrix = wrap(*matrix.pattern.for_layers(matrix.values))
    pattern = matrix.pattern.broadcast_to(batch)
    counts = np.asarray(pattern.indptr)[..., -1]
    count = int(counts.max(initial=0))
    lines, indices = (np.asarray(at)[..., :count] for at in pattern.places())
    repeats = ((np.diff(lines) == 0) & (np.diff(indices) == 0)).any()
    with alone_and_quiet():
        if repeats or (counts != count).any() or (blocks and any(pattern.pad)):
            live = _tensor(matrix._ones().to_coo()[2])
            rows, columns, values = (_tensor(array)[live] for array in matrix.to_coo())
            places = torch.stack([*live.nonzero(as_tuple=True)[:-1], rows, columns])
            return torch.sparse_coo_tensor(places, values, matrix.shape, check_invariants=False).coalesce()
        return torch.sparse_compressed_tensor(
            _tensor(pattern.indptr),
            _tensor(pattern.indices).narrow(-1, 0, count).contiguous(),
            _tensor(matrix.values).narrow(len(batch), 0, count).contiguous(),
            matrix.shape,
            layout=getattr(torch, f"sparse_{layout}"),
            check_invariants=False,
        )
