"""To torch's tensors and state dicts in memory."""

import warnings
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxsparse._src.core.diagnostics import describe, is_traced
from jaxsparse._src.host.arrays import as_bytes
from jaxsparse._src.interop import flax_layouts
from jaxsparse._src.interop.flax_names import LEAVES, nnx_weights
from jaxsparse._src.interop.safetensors_files import DTYPES
from jaxsparse._src.ops.trees import is_matrix


def to_torch(obj: Any, *, dense: bool = False, copy: bool = False) -> Any:
    """An array or a matrix as a torch tensor, a tree of them likewise, and an NNX model as a state dict.

    CSR, CSC and blocks become torch's CSR, CSC and BSR. Where those cannot hold them they become COO: repeated
    entries, blocks that overhang, or a batch of unequal counts. 2:4 becomes dense, and a `Quantized` is multiplied
    out. Tensors share the arrays' memory through DLPack where they can, and must then not be changed in place.

    Args:
        obj: What to convert. An NNX model's weights get torch's names and order of axes.
        dense: Whether every matrix becomes dense, as `load_state_dict` needs.
        copy: Whether to share no memory.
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
        if not is_matrix(leaf):
            tensor = _tensor(leaf)
        elif dense or leaf.pattern.format == "semi":
            return _tensor(leaf.to_dense())
        else:
            tensor = _sparse(leaf._plain())
        return tensor.clone() if copy else tensor

    return jax.tree.map(convert, _state_dict(obj) if isinstance(obj, nnx.Module) else obj, is_leaf=is_matrix)


def _state_dict(model: nnx.Module) -> dict[str, Any]:
    names, state = {flax: torch for torch, leaves in LEAVES.items() for flax in leaves}, {}
    for (*parents, leaf), (weight, layer) in nnx_weights(model).items():
        if leaf == "kernel":
            weight = flax_layouts.torch_weight(weight, layer)
        elif leaf == "bias" and isinstance(heads := getattr(layer, "out_features", None), tuple):
            weight = weight.reshape(*weight.shape[: -len(heads)], -1)
        state[".".join(map(str, [*parents, names.get(leaf, leaf)]))] = weight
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
    blocks, batch = matrix.pattern.format == "block", matrix.shape[:-2]
    if blocks:
        matrix = matrix.pattern.for_layers(matrix.values)
    pattern = matrix.pattern.broadcast_to(batch)
    counts = np.asarray(pattern.indptr)[..., -1]
    count = int(counts.max(initial=0))
    lines, indices = (np.asarray(at)[..., :count] for at in pattern.places())
    repeats = ((np.diff(lines) == 0) & (np.diff(indices) == 0)).any()
    with warnings.catch_warnings(action="ignore"):  # that its sparse layouts are in beta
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
            layout=torch.sparse_bsr
            if blocks
            else torch.sparse_csc
            if pattern.transposed
            else torch.sparse_csr,
            check_invariants=False,
        )
