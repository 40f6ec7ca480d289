"""Times examples/llama.py at Llama-3-8B's shapes with random weights: a sparse model beside each dense form of it.

The embedding and the output head stay dense, as they do in pruned checkpoints. Needs a GPU with 50 GB.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from timing import check, command_line, measure, record

import jaxsparse

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import llama_model
from llama_config import Config, rotary_frequencies
from llama_model import Block, Llama

PROMPT, STEPS = 2048, 8
PARTS = {
    "qkv_proj": (4096, 5120),
    "gate_up_proj": (14336,),
    "o_proj": (),
    "down_proj": (),
}  # where they split
LAYERS: dict[str, llama_model.Linear] = {
    "2:4": jaxsparse.nnx.SemiSparseLinear,
    "int4": functools.partial(jaxsparse.nnx.SemiSparseLinear, quantize=jnp.int4, group_size=128),
    "bitmap": functools.partial(jaxsparse.nnx.SparseLinear, sparsity=0.5, format="bitmap"),
}


class Dense(nnx.Module):
    """A sparse layer's dense twin, as one product or as one for each projection that was fused."""

    def __init__(self, layer: Any, cuts: tuple[int, ...]) -> None:
        self.kernels = nnx.List(map(nnx.Param, jnp.split(layer.matrix.to_dense(), cuts, 1)))

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate([x @ kernel[...] for kernel in self.kernels], -1)


def random_model(layers: int, linear: llama_model.Linear) -> Llama:
    frequencies = rotary_frequencies(128, {"rope_theta": 5e5})
    config = Config(128256, 4096, 14336, layers=0, heads=32, kv_heads=8, frequencies=frequencies)
    model = jax.jit(lambda: Llama(config, jnp.bfloat16, rngs=nnx.Rngs(0)))()
    block = jax.jit(lambda seed: Block(config, jnp.bfloat16, linear, nnx.Rngs(seed)))
    model.layers = nnx.List(block(jax.random.key(i)) for i in range(layers))
    return model


def dense_twin(sparse: Llama, fused: bool) -> Llama:
    model = nnx.clone(sparse)
    for block, (name, cuts) in itertools.product(model.layers, PARTS.items()):
        setattr(block, name, Dense(getattr(block, name), () if fused else cuts))
    return model


class Step:
    """`fn(model, tokens, cache)`, compiled, with a cache of its own."""

    def __init__(
        self, fn: Callable[..., Any], model: Llama, tokens: jax.Array, calls: int, triton: bool
    ) -> None:
        leaves, structure = jax.tree.flatten(model)  # NNX is slow to flatten at every call
        jitted = jax.jit(
            lambda leaves, tokens, cache: fn(structure.unflatten(leaves), tokens, cache),
            donate_argnums=2,
            compiler_options={"xla_gpu_enable_triton_gemm": triton},
        )
        self.calls, self.cache = calls, model.empty_cache(1, PROMPT + 128)
        self.leaves, self.inputs = leaves, tokens
        self.program = jitted.lower(leaves, tokens, self.cache).compile()

    def launch(self) -> None:
        self.tokens, self.cache = self.program(self.leaves, self.inputs, self.cache)

    def wait(self) -> None:
        self.tokens.block_until_ready()

    def result(self) -> jax.Array:
        """The last layer's values for the first token that this step saw, which depend on all before."""
        return self.cache[-1][1][:, :, 0 if self.calls == 1 else PROMPT]


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--format", choices=LAYERS, default="2:4", help="with half of the entries zero")
    args = parser.parse_args()

    sparse = random_model(args.layers, LAYERS[args.format])
    fused, separate = dense_twin(sparse, fused=True), dense_twin(sparse, fused=False)
    forms = {
        "ours": (sparse, True),
        "fused": (fused, True),
        "separate": (separate, True),
        "fused_cublas": (fused, False),
        "separate_cublas": (separate, False),
    }
    prompt = jax.random.randint(jax.random.key(0), (1, PROMPT), 0, 128256)
    works = {
        "prefill": (llama_model.prefill, prompt, 1),
        "decode": (functools.partial(llama_model.decode, start=PROMPT, steps=STEPS), prompt[:, 0], STEPS),
    }
    with ThreadPoolExecutor() as pool:  # compiling takes longer than timing
        compiling = {
            work: {
                name: pool.submit(Step, fn, model, tokens, calls, triton)
                for name, (model, triton) in forms.items()
            }
            for work, (fn, tokens, calls) in works.items()
        }
    programs = {
        work: {name: future.result() for name, future in futures.items()}
        for work, futures in compiling.items()
    }

    def projection_bytes(model: Llama) -> int:
        return sum(
            leaf.nbytes
            for leaf in jax.tree.leaves([getattr(block, name) for block in model.layers for name in PARTS])
        )

    for work, steps in programs.items():
        for name, step in steps.items():  # decoding goes on from the prompt
            step.cache = programs["prefill"][name].cache
        times = measure(steps, repeats=5, rest=0.05)
        check(work, steps["ours"].result(), steps["fused"].result(), 0.05)  # bfloat16 rounds at every layer
        sizes = {"ours": projection_bytes(sparse), "dense": projection_bytes(fused)}
        record(args.out, section=f"llama {args.format}", work=work, layers=args.layers, bytes=sizes, **times)


if __name__ == "__main__":
    main()
