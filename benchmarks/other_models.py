"""Compares ADMM with SparseGPT at 2:4, on models that ADMM's settings were not chosen on.

    python benchmarks/other_models.py gpt2 distilbert --text wikitext-2-test.txt

Each is calibrated on the start of the text, and judged on its end and on Python's language reference.
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from timing import record

import jaxsparse

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import distilbert
from texts import read_text

CALIBRATED, JUDGED, BATCH = 16384, 8192, 1024  # tokens
Apply = Callable[[Any, jax.Array], jax.Array]
Score = Callable[[Any, np.ndarray], float]  # of a model on batches of windows


@jax.jit
def gpt2_logits(weights: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{i}" for i in range(12)):
        heads = linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)).reshape(*tokens.shape, -1, 64)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=True)
        x += linear(f"{block}.attn.c_proj", attended.reshape(x.shape))
        x += linear(f"{block}.mlp.c_proj", jax.nn.gelu(linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))))
    return norm("ln_f", x) @ weights["wte.weight"].T


def gpt2(folder: Path) -> tuple[Any, Apply, Score]:
    """Is judged by its perplexity."""

    def perplexity(model: Any, batches: np.ndarray) -> float:
        losses = [
            optax.softmax_cross_entropy_with_integer_labels(gpt2_logits(model, each)[:, :-1], each[:, 1:])
            for each in batches
        ]
        return float(np.exp(np.mean(losses)))

    return jaxsparse.load_torch(folder, compress=False), gpt2_logits, perplexity


def classifier(folder: Path) -> tuple[Any, Apply, Score]:
    """Is judged by the root mean square of the change in its logits."""
    shapes = distilbert.shapes(json.loads((folder / "config.json").read_bytes()))
    dense = jaxsparse.to_flax(jaxsparse.load_torch(folder, compress=False), shapes, rename=distilbert.rename)

    @jax.jit
    def logits(model: Any, ids: jax.Array) -> jax.Array:
        return distilbert.logits(model, {"ids": ids, "mask": jnp.ones(ids.shape, bool)})

    def change(model: Any, batches: np.ndarray) -> float:
        return float(
            np.sqrt(np.square([logits(model, each) - logits(dense, each) for each in batches]).mean())
        )

    return dense, logits, change


MODELS = {  # with the tokens of a window
    "gpt2": ("openai-community/gpt2", gpt2, 512),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", classifier, 64),
}


def written() -> str:
    """Text that GPT-2 samples from random first tokens, a little longer than half of the calibration."""
    import torch

    torch.manual_seed(0)
    writer = transformers.pipeline("text-generation", distilbert.find(MODELS["gpt2"][0]).as_posix())
    first = torch.randint(writer.tokenizer.vocab_size, (48, 1))
    ids = writer.model.generate(
        first, do_sample=True, top_k=0, temperature=1.0, min_new_tokens=255, max_new_tokens=255
    )
    return "\n".join(writer.tokenizer.batch_decode(ids))


def compare(name: str, text: str, sampled: str | None) -> None:
    source, load, window = MODELS[name]
    folder = distilbert.find(source)
    tokenizer, (dense, apply, score) = transformers.AutoTokenizer.from_pretrained(folder), load(folder)

    def batches(text: str) -> np.ndarray:
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        size = window - tokenizer.num_special_tokens_to_add()
        ends = ([], []) if size == window else ([tokenizer.cls_token_id], [tokenizer.sep_token_id])
        windows = [[*ends[0], *ids[i : i + size], *ends[1]] for i in range(0, len(ids) - size + 1, size)]
        return np.reshape(
            windows[: len(windows) * window // BATCH * BATCH // window], (-1, BATCH // window, window)
        )

    own, other = batches(text), batches("\n".join(topics.values()))
    if own.size < CALIBRATED + JUDGED:
        raise SystemExit(f"the text has {own.size} tokens, and needs {CALIBRATED + JUDGED}")
    data = own[: CALIBRATED // BATCH]
    if sampled:
        data = [*data[: len(data) // 2], *batches(sampled)[: len(data) // 2]]
    options = {
        "apply": apply,
        "data": data,
        "where": lambda path: path.startswith(("h.", "layers/")),
    }
    for method in "none", "sparsegpt", "admm":
        model = dense if method == "none" else jaxsparse.prune_model(dense, method=method, **options)
        scores = [round(score(model, each[-JUDGED // BATCH :]), 3) for each in (own, other)]
        record(None, model=name, method=method, scores=scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--text", type=Path, required=True, metavar="FILE")
    parser.add_argument("--mixed", action="store_true", help="calibrate half on text that GPT-2 writes")
    args = parser.parse_args()
    sampled = written() if args.mixed else None
    for name in args.models:
        compare(name, read_text(args.text), sampled)


if __name__ == "__main__":
    main()
