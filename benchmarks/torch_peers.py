"""cuBLAS, cuSPARSELt and torch's Triton BSR kernel, reached through torch and replayed as CUDA graphs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from cases import Form
from timing import measure
from torch.sparse._triton_ops import bsr_dense_addmm
from triton.runtime.errors import OutOfResources

torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False  # we sum in float32 too


class Graph:
    """Calls `fn(x, w)` on each of `weights` in turn, `rounds` times over."""

    def __init__(
        self, fn: Callable[[Any, Any], torch.Tensor], x: Any, weights: Sequence[Any], rounds: int
    ) -> None:
        self.operands, self.rounds, self.calls = (x, weights), rounds, rounds * len(weights)
        self.wait()
        torch.cuda.empty_cache()  # earlier graphs keep their memory until now, and a capture cannot free it
        with torch.cuda.stream(_stream()):
            fn(x, weights[0])
            self.graph = torch.cuda.CUDAGraph()
            self.graph.capture_begin(capture_error_mode="thread_local")
            self.results = [fn(x, w) for w in weights]
            self.graph.capture_end()
        self.wait()

    def launch(self) -> None:
        for _ in range(self.rounds):
            self.graph.replay()

    def wait(self) -> None:
        torch.cuda.synchronize()

    def result(self) -> jax.Array:
        return jnp.from_dlpack(self.results[0].contiguous())


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def tensor(array: jax.Array) -> torch.Tensor:
    return torch.from_dlpack(array.block_until_ready())


def _padded(x: jax.Array, multiple: int, dtype: torch.dtype) -> torch.Tensor:
    """The transpose of x, with zeros for the tokens up to a multiple."""
    return torch.nn.functional.pad(tensor(x), (0, 0, 0, -len(x) % multiple)).to(dtype).T


class Cublas:
    """Dense `[k, n]` weights, stored either way."""

    def __init__(self, weights: Sequence[jax.Array]) -> None:
        self.in_by_out = list(map(tensor, weights))
        self.out_by_in = [w.T.contiguous() for w in self.in_by_out]

    def forms(self, x: jax.Array) -> dict[str, Form]:
        return {
            "cublas": Form(torch.matmul, tensor(x), self.in_by_out, Graph),
            "cublas_t": Form(torch.nn.functional.linear, tensor(x), self.out_by_in, Graph),
        }


class Cusparselt:
    """Dense `[k, n]` weights that are 2:4, on the algorithm that cuSPARSELt's search picks. Results are bfloat16."""

    def __init__(self, weights: Sequence[jax.Array], dtype: str = "bfloat16") -> None:
        self.dtype = getattr(torch, dtype)
        self.weights = [torch._cslt_compress(tensor(w).T.contiguous().to(self.dtype)) for w in weights]

    def forms(self, x: jax.Array) -> dict[str, Form]:
        narrow = self.dtype.itemsize == 1
        columns, out = _padded(x, 16 if narrow else 8, self.dtype), torch.bfloat16 if narrow else None
        algorithm, split, mode, *_ = torch._C._cusparselt.mm_search(
            self.weights[0], columns, None, None, out, False
        )

        def product(columns: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
            y = torch._cslt_sparse_mm(
                w, columns, out_dtype=out, alg_id=algorithm, split_k=split, split_k_mode=mode
            )
            return y.T[: len(x)]

        return {"cusparselt": Form(product, columns, self.weights, Graph)}


class Int4Pack:
    """Our 4-bit matrices as dense codes, on torch's `_weight_int4pack_mm`."""

    def __init__(self, weights: Sequence[Any]) -> None:
        def packed(q: Any) -> tuple[torch.Tensor, torch.Tensor]:
            codes = (tensor(q.matrix.to_dense()).T + 8).to(torch.uint8)
            pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous()
            scales = tensor(q.scale).bfloat16()
            return torch._convert_weight_to_int4pack(pairs, 8), torch.stack(
                [scales, torch.zeros_like(scales)], -1
            )

        self.weights, self.group_size = list(map(packed, weights)), weights[0].group_size

    def forms(self, x: jax.Array) -> dict[str, Form]:
        def product(x: torch.Tensor, w: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
            return torch._weight_int4pack_mm(x, w[0], self.group_size, w[1])

        return {"torch_int4": Form(product, tensor(x), self.weights, Graph)}


class GroupedMm:
    """A dense stack `[experts, k, n]` on torch's `_grouped_mm`, stored either way. A cotangent adds both gradients."""

    def __init__(self, w: jax.Array) -> None:
        self.stacks = {"torch": tensor(w), "torch_t": tensor(w).mT.contiguous().mT}

    def forms(self, x: jax.Array, sizes: jax.Array, *cotangent: jax.Array) -> dict[str, Form]:
        operands = list(map(tensor, (x, jnp.cumsum(sizes), *cotangent)))
        return {name: Form(self._products, operands, [w], Graph) for name, w in self.stacks.items()}

    @classmethod
    def answers(cls, w: jax.Array, x: jax.Array, sizes: jax.Array, *cotangent: jax.Array) -> list[jax.Array]:
        results = cls._products(list(map(tensor, (x, jnp.cumsum(sizes), *cotangent))), tensor(w))
        return [jnp.from_dlpack(result.contiguous()) for result in results]

    @staticmethod
    def _products(operands: Sequence[torch.Tensor], w: torch.Tensor) -> Any:
        x, ends, *cotangents = operands
        pairs = [(x, w), *(pair for ct in cotangents for pair in ((ct, w.mT), (x.T, ct)))]
        return [torch._grouped_mm(a, b, offs=ends) for a, b in pairs]


class TritonBsr:
    """Our block matrices as torch's, with the kernel's settings, the layout of x and the result's dtype searched."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self.weights = [
            torch.sparse_bsr_tensor(
                *map(tensor, (w.indptr_t, w.indices_t, w.values[w.order_t].mT)),
                w.shape[::-1],
                check_invariants=True,
            )
            for w in weights
        ]

    def forms(self, x: jax.Array) -> dict[str, Form]:
        columns = _padded(x, 16, self.weights[0].dtype)
        layouts, tokens = [columns, columns.contiguous()], columns.shape[1]

        def form(layout: int, out: torch.dtype, **meta: int) -> Form:
            def product(columns: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
                y = columns.new_empty((w.shape[0], tokens), dtype=out)
                return bsr_dense_addmm(y, w, columns, beta=0, out=y, meta=meta).T[: len(x)]

            return Form(product, layouts[layout], self.weights, Graph)

        def cost(settings: dict[str, Any]) -> float:
            fn, columns, weights, _ = form(**settings)
            try:
                graph = Graph(fn, columns, weights[:8], 1 if tokens > 512 else 20)
            except OutOfResources:
                return math.inf
            return measure({"": graph}, 3)["us"][""]

        choices: dict[str, list[Any]] = {
            "SPLIT_N": [tokens // width for width in (128, 256, 64, 32, 16) if tokens % width == 0][:3],
            "num_stages": [3, 1, 2, 4, 5],
            "num_warps": [4, 8, 2],
            "GROUP_SIZE_ROW": [4, 1, 16],
            "layout": [0, 1],
            "out": [torch.bfloat16, torch.int32][: 2 if columns.dtype == torch.int8 else 1],
        }
        return {"triton": form(**_descend(cost, choices))}


def _descend(cost: Callable[[dict[str, Any]], float], choices: dict[str, list[Any]]) -> dict[str, Any]:
    """From the first choices, changes one setting at a time until no change lowers the cost."""
    known = functools.cache(lambda values: cost(dict(zip(choices, values, strict=True))))
    best, before = {name: values[0] for name, values in choices.items()}, None
    while best != before:
        before = best
        for name, values in choices.items():
            best = min((best | {name: value} for value in values), key=lambda s: known(tuple(s.values())))
    return best
