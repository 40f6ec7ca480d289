"""FlexAttention and cuDNN's attention, on operands in their own layout, replayed as CUDA graphs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch_peers import Graph, tensor

from jaxsparse import AttentionMask
from jaxsparse._src.attention.tiles import FULL

torch._dynamo.config.recompile_limit = 64  # past which it would run uncompiled
_flex = torch.compile(flex_attention, dynamic=False)


class Attention(Graph):
    def __init__(
        self, fn: Callable[..., torch.Tensor], x: list[jax.Array], backward: bool, rounds: int
    ) -> None:
        def run(x: list[torch.Tensor], _: None) -> Any:
            qkv = [array.detach().requires_grad_() for array in x[:3]]
            result = fn(*qkv)
            return [result.detach(), *(torch.autograd.grad(result, qkv, x[3]) if backward else ())]

        self.fn = fn  # whose mask the graph reads
        super().__init__(run, [tensor(array).transpose(1, 2).contiguous() for array in x], [None], rounds)

    def result(self) -> Any:
        return [jnp.from_dlpack(array.transpose(1, 2).contiguous()) for array in self.results[0]]


@torch.compile(dynamic=False)
def _flex_with_sinks(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, blocks: BlockMask, sinks: torch.Tensor
) -> torch.Tensor:
    result, lse = flex_attention(q, k, v, block_mask=blocks, return_lse=True)
    return (result * torch.sigmoid(lse - sinks[:, None])[..., None]).to(result.dtype)


def flex(
    x: list[jax.Array], mask: AttentionMask, rule: Any, backward: bool, rounds: int, **options: Any
) -> Attention:
    """With the same empty, full and partial tiles as ours, and at most one of our options for the scores."""
    table = mask.tabulated().tiles
    codes, lists = tensor(table).reshape(-1, 1, *table.shape[-2:]), []
    for chosen in codes >= 0, codes == FULL:
        lists += [chosen.sum(-1).int(), chosen.int().argsort(dim=-1, descending=True, stable=True).int()]
    blocks = BlockMask.from_kv_blocks(*lists, mask_mod=rule)
    name, number = next(iter(options.items()), (None, None))
    number = tensor(number) if isinstance(number, jax.Array) else number
    if name == "sinks":
        return Attention(lambda *qkv: _flex_with_sinks(*qkv, blocks, number), x, backward, rounds)
    modify = {
        "logits_soft_cap": lambda score, item, head, query, key: number * torch.tanh(score / number),
        "alibi_slopes": lambda score, item, head, query, key: score - number[head] * (query - key).abs(),
    }.get(name)
    return Attention(lambda *qkv: _flex(*qkv, score_mod=modify, block_mask=blocks), x, backward, rounds)


def cudnn_decoding(q: jax.Array, caches: list[list[jax.Array]], rounds: int) -> Graph:
    """On all keys, with no mask."""

    def fn(q: torch.Tensor, cache: list[torch.Tensor]) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, *cache, enable_gqa=True)

    return Graph(
        fn, *jax.tree.map(lambda array: tensor(array).transpose(1, 2).contiguous(), (q, caches)), rounds
    )


def cudnn(x: list[jax.Array], mask: AttentionMask | None, backward: bool, rounds: int) -> Attention:
    """With a dense bias, or its causal kernel if there is no mask."""
    bias = None if mask is None else tensor(jnp.where(mask.to_dense(), 0, -jnp.inf).astype(x[0].dtype))

    def fn(*qkv: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(*qkv, bias, is_causal=mask is None)

    return Attention(fn, x, backward, rounds)
