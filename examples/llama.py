"""Runs a Llama, Mistral, Qwen or Gemma checkpoint in Flax NNX with a KV cache, and pruned weights on our kernels.

    python examples/llama.py HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"

Needs the [llama] extra. The model is written with stock layers: `to_flax` swaps in a sparse one for each sparse weight.
With --devices, each device holds a share of the heads and of the hidden features (tensor parallelism).
"""

import argparse
import datetime
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from llama_loading import find, load
from llama_model import Llama, generate
from tokenizing import Tokenizer


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def as_chat(folder: Path, text: str) -> str | None:
    """`text` as a user's turn, if the model has a chat template."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    settings, file = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    template = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
    if not isinstance(template, str):
        return None
    special = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token")
    }
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        messages=[{"role": "user", "content": text}],
        add_generation_prompt=True,
        strftime_now=datetime.date.today().strftime,
        **special,
    )


def answer(model: Llama, folder: Path, tokenizer: Tokenizer, question: str, limit: int) -> None:
    """Prints up to `limit` tokens as they come."""
    chat = as_chat(folder, question)
    prompt = tokenizer.encode(chat or question, add_special_tokens=chat is None)
    if not prompt:
        raise ValueError("the prompt is empty")
    ends = (read_json(folder / "config.json") | read_json(folder / "generation_config.json")).get(
        "eos_token_id"
    )
    text_of = tokenizer.decoder()
    for token in generate(model, prompt, limit):
        if token in np.atleast_1d(ends):
            break
        print(text_of(token), end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="default: float32 on a CPU, else bfloat16"
    )
    parser.add_argument(
        "--prune", action="store_true", help="prune dense weights by magnitude, which costs much accuracy"
    )
    parser.add_argument("--devices", type=int, default=1, help="how many share each layer")
    args = parser.parse_args()
    try:
        folder = find(args.model)
        model = load(
            folder,
            jnp.dtype(args.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")),
            args.prune,
            devices=args.devices,
        )
        tokenizer = Tokenizer(folder)
    except (OSError, ValueError) as error:
        parser.exit(1, f"cannot load {args.model}: {error}\n")
    sparse = sum(hasattr(node, "matrix") for _, node in nnx.iter_modules(model))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    print(f"{sparse} layers are sparse; the weights take {size / 1e6:.0f} MB\n")

    try:
        answer(model, folder, tokenizer, args.prompt, args.tokens)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
