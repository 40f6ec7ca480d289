"""Times decoding at Llama-3-8B's shapes with each pattern, in 16 and 8 bits, beside dense weights in both.

The model is that of llama_8b.py. Needs a GPU with 40 GB.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from llama_8b import PARTS, PROMPT, STEPS, Llama, Step, llama_model, random_model
from timing import check, command_line, measure, record

import jaxsparse

PATTERNS = {
    **{f"{zeros:.0%}": ("unstructured", zeros) for zeros in (0.3, 0.4, 0.5, 0.6)},
    "8:16": ("8:16", None),
    "2:4": ("2:4", None),
}


class Product(nnx.Module):
    """A dense or sparse kernel. A dense one may be stored as `[out, in]`, and in int8 with a `scale`."""

    def __init__(self, w: Any, scale: jax.Array | None = None, outputs_first: bool = False) -> None:
        self.w, self.scale, self.outputs_first = nnx.data(w), nnx.data(scale), outputs_first

    def __call__(self, x: jax.Array) -> jax.Array:
        w = self.w.T if self.outputs_first else self.w
        return x @ w if self.scale is None else (x @ w.astype(x.dtype) * self.scale).astype(x.dtype)

    def expanded(self) -> "Product":
        w = self.w.to_dense() if isinstance(self.w, jaxsparse.SparseMatrix) else self.w
        w = w.T if self.outputs_first else w
        return Product((w if self.scale is None else w * self.scale).astype(jnp.bfloat16))


@jax.jit(static_argnums=(1, 2))
def dense_product(w: jax.Array, bits: int, outputs_first: bool) -> Product:
    scale = jnp.abs(w).max(0).astype(jnp.float32) / 127 if bits == 8 else None
    w = w if scale is None else jnp.round(w / scale).astype(jnp.int8)
    return Product(w.T if outputs_first else w, scale, outputs_first)


@jax.jit(static_argnums=(1, 2))
def sparse_product(w: jax.Array, bits: int, name: str) -> Product:
    matrix = jaxsparse.prune(w, *PATTERNS[name], format=None if name == "2:4" else "bitmap")
    return Product(jaxsparse.quantize(matrix, jnp.int8) if bits == 8 else matrix)


def with_products(one: Llama, products: dict[str, Product], layers: int, copied: bool) -> Llama:
    """Repeats the only block of `one`. Unless they are `copied`, the layers share their memory."""
    model, block = nnx.clone(one), nnx.clone(one.layers[0])
    for name, product in products.items():
        setattr(block, name, product)
    model.layers = nnx.List(jax.tree.map(jnp.copy if copied else lambda x: x, block) for _ in range(layers))
    return model


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()
    one, token = random_model(1, nnx.Linear), jnp.ones(1, jnp.int32)
    decode = functools.partial(llama_model.decode, start=PROMPT, steps=STEPS)

    def made(name: str, bits: int, outputs_first: bool, _: bool) -> dict[str, Product]:
        make, choice = (dense_product, outputs_first) if name == "dense" else (sparse_product, name)
        return {part: make(getattr(one.layers[0], part).kernel[...], bits, choice) for part in PARTS}

    def compiled(products: dict[str, Product], triton: bool) -> Step:
        return Step(decode, with_products(one, products, args.layers, False), token, STEPS, triton)

    cases = [("dense", bits, first, True) for bits in (16, 8) for first in (False, True)]
    cases += [
        ("dense", 16, False, False),
        *((name, bits, False, True) for bits in (16, 8) for name in PATTERNS),
    ]
    with ThreadPoolExecutor() as pool:  # compiling takes longer than timing
        weights = jax.block_until_ready(list(pool.map(made, *zip(*cases, strict=True))))
        steps = list(pool.map(compiled, weights, (triton for *_, triton in cases)))

    reference = steps[0]
    for (name, bits, outputs_first, triton), products, step in zip(cases, weights, steps, strict=True):
        step.leaves = jax.tree.leaves(with_products(one, products, args.layers, True))
        times, result = measure({"ours": step}, repeats=5, rest=0.05), step.result()
        step.leaves = []
        twins = {part: product.expanded() for part, product in products.items()}
        reference.leaves = jax.tree.leaves(with_products(one, twins, args.layers, False))
        reference.launch()
        check(f"{name} in {bits} bits", result, reference.result(), 0.05)  # bfloat16 rounds at every layer
        size = args.layers * sum(leaf.nbytes for leaf in jax.tree.leaves(products))
        form = {"outputs_first": outputs_first, "triton": triton}
        record(args.out, section="patterns", pattern=name, bits=bits, bytes=size, **form, **times)


if __name__ == "__main__":
    main()
