"""cuBLAS and cuSPARSELt, reached through torch and replayed as CUDA graphs."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import torch

torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False  # we sum in float32 too


class Graph:
    """Calls `fn(w)` on each of `weights` in turn, `rounds` times over."""

    def __init__(
        self, fn: Callable[[torch.Tensor], torch.Tensor], weights: Sequence[torch.Tensor], rounds: int
    ) -> None:
        self.fn, self.weights, self.rounds, self.calls = fn, weights, rounds, rounds * len(weights)
        with torch.cuda.stream(_stream()):
            fn(weights[0])
            self.graph = torch.cuda.CUDAGraph()
            self.graph.capture_begin(capture_error_mode="thread_local")
            self.results = [fn(w) for w in weights]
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


class Peers:
    """The same dense `[k, n]` weights in each form that a peer may like best."""

    def __init__(self, weights: Sequence[jax.Array]) -> None:
        self.in_by_out = [torch.from_dlpack(w.block_until_ready()) for w in weights]
        self.out_by_in = [w.T.contiguous() for w in self.in_by_out]
        self.compressed = [torch._cslt_compress(w) for w in self.out_by_in]

    def programs(self, inputs: jax.Array, order: Sequence[int], rounds: int) -> dict[str, Graph]:
        x = torch.from_dlpack(inputs.block_until_ready())
        padded = torch.nn.functional.pad(x, (0, 0, 0, -len(x) % 8)).T  # cuSPARSELt takes multiples of 8
        algorithm, split, mode, *_ = torch._C._cusparselt.mm_search(
            self.compressed[0], padded, None, None, None, False
        )
        torch.cuda.synchronize()

        def cusparselt(w: torch.Tensor) -> torch.Tensor:
            return torch._cslt_sparse_mm(w, padded, alg_id=algorithm, split_k=split, split_k_mode=mode).T[
                : len(x)
            ]

        forms = {
            "cublas": (lambda w: x @ w, self.in_by_out),
            "cublas_t": (lambda w: x @ w.T, self.out_by_in),
            "cusparselt": (cusparselt, self.compressed),
        }
        return {name: Graph(fn, [weights[i] for i in order], rounds) for name, (fn, weights) in forms.items()}
