"""Sparse matrices for JAX that are faster than dense."""

from importlib.metadata import version as _version

from jaxsparse import nnx
from jaxsparse._src.attention.attend import attention
from jaxsparse._src.attention.mask import AttentionMask
from jaxsparse._src.core.diagnostics import SparseEfficiencyWarning
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.flax.attention import attention_fn
from jaxsparse._src.flax.linen import BlockSparseDense, SemiSparseDense, SparseDense, TrainState, intercept
from jaxsparse._src.flax.rewrite import rewrite
from jaxsparse._src.flax.runtime import RuntimeSparseDense
from jaxsparse._src.flax.serialization import register_serialization as _register_serialization
from jaxsparse._src.flax.shardings import shardings
from jaxsparse._src.formats import registry as _registry  # noqa: F401
from jaxsparse._src.formats.bitmap.matrix import Bitmap
from jaxsparse._src.formats.block.matrix import BlockSparse
from jaxsparse._src.formats.csr.matrix import CSC, CSR
from jaxsparse._src.formats.semi.matrix import SemiSparse
from jaxsparse._src.formats.semi.sparsify import sparsify
from jaxsparse._src.io.store import load, save
from jaxsparse._src.ops.aggregate import aggregate
from jaxsparse._src.ops.algebra import add, block_diag, concatenate, take, tril, triu
from jaxsparse._src.ops.convert import asarray
from jaxsparse._src.ops.diagonals import diags, eye
from jaxsparse._src.ops.matmul import matmul, sampled_matmul
from jaxsparse._src.ops.panels import Panels
from jaxsparse._src.ops.ragged_dot import ragged_dot
from jaxsparse._src.ops.restrict import sparsify_like
from jaxsparse._src.ops.softmax import softmax
from jaxsparse._src.ops.trees import merge, split, stack
from jaxsparse._src.pruning.gradual import pruning_schedule
from jaxsparse._src.pruning.keep_zeros import keep_zeros
from jaxsparse._src.pruning.prune import prune
from jaxsparse._src.pruning.prune_model import prune_model
from jaxsparse._src.pruning.recover import recover
from jaxsparse._src.pruning.reformat import reformat_model
from jaxsparse._src.pruning.report import report
from jaxsparse._src.pruning.spy import spy
from jaxsparse._src.pruning.to_dense_model import to_dense_model
from jaxsparse._src.quant.quantize import quantize
from jaxsparse._src.quant.quantized import Quantized
from jaxsparse._src.torch.from_flax import from_flax
from jaxsparse._src.torch.from_torch import from_torch
from jaxsparse._src.torch.load_torch import load_torch
from jaxsparse._src.torch.save_torch import save_torch
from jaxsparse._src.torch.to_flax import to_flax
from jaxsparse._src.torch.to_torch import to_torch
from jaxsparse._src.transform.general_products import dot_general, einsum

__version__ = _version("jaxsparse")

_register_serialization()

__all__ = [
    "CSC",
    "CSR",
    "AttentionMask",
    "Bitmap",
    "BlockSparse",
    "BlockSparseDense",
    "Panels",
    "Quantized",
    "RuntimeSparseDense",
    "SemiSparse",
    "SemiSparseDense",
    "SparseDense",
    "SparseEfficiencyWarning",
    "SparseMatrix",
    "TrainState",
    "add",
    "aggregate",
    "asarray",
    "attention",
    "attention_fn",
    "block_diag",
    "concatenate",
    "diags",
    "dot_general",
    "einsum",
    "eye",
    "from_flax",
    "from_torch",
    "intercept",
    "keep_zeros",
    "load",
    "load_torch",
    "matmul",
    "merge",
    "nnx",
    "prune",
    "prune_model",
    "pruning_schedule",
    "quantize",
    "ragged_dot",
    "recover",
    "reformat_model",
    "report",
    "rewrite",
    "sampled_matmul",
    "save",
    "save_torch",
    "shardings",
    "softmax",
    "sparsify",
    "sparsify_like",
    "split",
    "spy",
    "stack",
    "take",
    "to_dense_model",
    "to_flax",
    "to_torch",
    "tril",
    "triu",
]
