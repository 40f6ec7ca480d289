"""Writes the formats of libraries that the tests do not install."""

import contextlib
import sys
import types
from unittest import mock

import numpy as np


def wrapper(path, shape, dtype, **fields):
    """A tensor that pickles as the subclass of that name would."""
    import torch

    module, _, name = path.rpartition(".")
    cls = type(
        name, (torch.Tensor,), {"__module__": module, "__torch_dispatch__": classmethod(lambda *_: 1 / 0)}
    )
    tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)
    tensor.__dict__.update(fields)
    return tensor


def save(state, path, **options):
    """torch.save, with the class of each `wrapper` in its module for the while."""
    import torch

    def wrappers(node):
        children = node.values() if isinstance(node, dict) else getattr(node, "__dict__", {}).values()
        nested = [found for child in children if torch.is_tensor(child) for found in wrappers(child)]
        return [node, *nested] if torch.is_tensor(node) and type(node) is not torch.Tensor else nested

    classes = {}
    for tensor in wrappers(state):
        tensor.__class__ = classes.setdefault((type(tensor).__module__, type(tensor).__name__), type(tensor))
    with contextlib.ExitStack() as stack:
        for (module, name), cls in classes.items():
            parents = [module.rsplit(".", i)[0] for i in range(module.count(".") + 1)]
            stack.enter_context(
                mock.patch.dict(
                    sys.modules, {p: types.ModuleType(p) for p in parents if p not in sys.modules}
                )
            )
            stack.enter_context(mock.patch.object(sys.modules[module], name, cls, create=True))
        torch.save(state, path, **options)
    return path


def cutlass(dense, **changes):
    """Packed by torch's own routine."""
    from torch.sparse._semi_structured_conversions import sparse_semi_structured_from_dense_cutlass

    packed, meta = sparse_semi_structured_from_dense_cutlass(dense)
    fields = {"packed": packed, "meta": meta, "packed_t": None, "meta_t": None} | changes
    shape = fields.pop("shape", dense.shape)
    return wrapper(
        "torch.sparse.semi_structured.SparseSemiStructuredTensorCUTLASS", shape, dense.dtype, **fields
    )


def bitmask(layer, dense, mask=None, two_of_four=False):
    """The keys that compressed-tensors gives one weight."""
    mask = dense != 0 if mask is None else mask
    parts = {
        "compressed": dense[mask],
        "bitmask": np.packbits(mask, -1, "little"),
        "shape": np.array(dense.shape),
    }
    if two_of_four:
        parts |= {"compressed": dense[mask].reshape(len(dense), -1), "shape": parts["shape"][:, None]}
    else:
        parts["row_offsets"] = mask.sum(-1).cumsum() - mask.sum(-1)
    return {f"{layer}.{name}": np.ascontiguousarray(part) for name, part in parts.items()}
