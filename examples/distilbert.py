"""Prunes a sentiment classifier that is written with einsums, runs it sparse, and exports it for transformers.

    python examples/distilbert.py
    python examples/distilbert.py my/distilbert --text reviews.txt --out pruned "A sentence to classify."

The model is a plain function of a dictionary, with no layer of Flax's or of ours. Needs transformers, and to
check the export, torch. The default text to calibrate on is Python's language reference.
"""

import argparse
import functools
import importlib.util
import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from texts import read_text

import jaxsparse

WINDOW, BATCH = 64, 8  # tokens, and windows
SENTENCES = [
    "A warm and funny film that I would gladly see again.",
    "The plot makes no sense, and the acting is worse.",
    "It starts slowly, but the last hour is wonderful.",
    "I kept looking at my watch.",
]
Params = dict[str, Any]
Batch = dict[str, Any]  # `ids[texts, tokens]`, and `mask`, which is False at the padding


def shapes(config: dict[str, Any]) -> Params:
    """The layers are stacked for a scan, and attention's weights have an axis for the heads."""
    width, heads, hidden, depth = (config[name] for name in ("dim", "n_heads", "hidden_dim", "n_layers"))
    by_head = heads, width // heads

    def linear(inputs: Sequence[int], outputs: Sequence[int], *stack: int) -> Params:
        return {"kernel": (*stack, *inputs, *outputs), "bias": (*stack, *outputs)}

    def norm(*stack: int) -> Params:
        return {"scale": (*stack, width), "bias": (*stack, width)}

    tree = {
        "word_embeddings": {"embedding": (config["vocab_size"], width)},
        "position_embeddings": {"embedding": (config["max_position_embeddings"], width)},
        "LayerNorm": norm(),
        "layers": {
            **{name: linear([width], by_head, depth) for name in ("q_lin", "k_lin", "v_lin")},
            "out_lin": linear(by_head, [width], depth),
            "lin1": linear([width], [hidden], depth),
            "lin2": linear([hidden], [width], depth),
            "sa_layer_norm": norm(depth),
            "output_layer_norm": norm(depth),
        },
        "pre_classifier": linear([width], [width]),
        "classifier": linear([width], [len(labels(config))]),
    }
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32), tree, is_leaf=lambda node: type(node) is tuple
    )


def labels(config: dict[str, Any]) -> dict[int, str]:
    return {int(i): name for i, name in config.get("id2label", {0: "LABEL_0", 1: "LABEL_1"}).items()}


def rename(name: str) -> str | tuple[str, int] | None:
    """From torch's name to ours. It serves for loading, and for the way back."""
    path = "/".join(name.split(".")[-2:])
    if layer := re.search(r"\.layer\.(\d+)\.", name):
        return f"layers/{path}", int(layer[1])
    return None if name.endswith("position_ids") else path


def linear(subscripts: str, x: jax.Array, layer: Params) -> jax.Array:
    return jnp.einsum(subscripts, x, layer["kernel"]) + layer["bias"]


def normalised(x: jax.Array, layer: Params) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-12, algorithm="stable") * layer["scale"] + layer["bias"]


def logits(params: Params, batch: Batch) -> jax.Array:
    def block(x: jax.Array, layer: Params) -> tuple[jax.Array, None]:
        q, k, v = (linear("btd,dnh->btnh", x, layer[name]) for name in ("q_lin", "k_lin", "v_lin"))
        mixed = jax.nn.dot_product_attention(q, k, v, mask=batch["mask"][:, None, None])
        x = normalised(x + linear("btnh,nhd->btd", mixed, layer["out_lin"]), layer["sa_layer_norm"])
        hidden = jax.nn.gelu(linear("btd,df->btf", x, layer["lin1"]), approximate=False)
        return normalised(x + linear("btf,fd->btd", hidden, layer["lin2"]), layer["output_layer_norm"]), None

    ids = batch["ids"]
    x = (
        params["word_embeddings"]["embedding"][ids]
        + params["position_embeddings"]["embedding"][: ids.shape[1]]
    )
    x, _ = jax.lax.scan(block, normalised(x, params["LayerNorm"]), params["layers"])
    pooled = jax.nn.relu(linear("bd,de->be", x[:, 0], params["pre_classifier"]))
    return linear("be,ec->bc", pooled, params["classifier"])


def padded(texts: Sequence[Sequence[int]]) -> Batch:
    mask = np.arange(max(map(len, texts))) < np.array([[len(text)] for text in texts])
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = np.concatenate(texts)
    return {"ids": ids, "mask": mask}


def find(name: str) -> Path:
    """A folder as it is, or a hub model's files."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(
            name, allow_patterns=["*.json", "vocab.txt", "model*.safetensors"], ignore_patterns="*/*"
        )
    )


def in_transformers(folder: Path, batch: Batch) -> np.ndarray:
    import torch
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    return model(*(torch.tensor(batch[name]).long() for name in ("ids", "mask"))).logits.detach().numpy()


def run(args: argparse.Namespace, out: Path) -> None:
    import transformers

    text, folder = read_text(args.text), find(args.model)
    config = json.loads((folder / "config.json").read_bytes())
    if (config.get("model_type"), config.get("activation")) != ("distilbert", "gelu"):
        raise ValueError(f"{args.model} is no DistilBERT with GELU")
    dense = jaxsparse.to_flax(jaxsparse.load_torch(folder, compress=False), shapes(config), rename=rename)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    encode = functools.partial(tokenizer, truncation=True, split_special_tokens=True)
    words = text.split()
    passages = [" ".join(words[i : i + WINDOW]) for i in range(0, len(words), WINDOW)][: args.samples]
    if not passages:
        raise ValueError(f"{args.text} holds no words")
    windows = encode(passages, max_length=WINDOW)["input_ids"]
    data = [padded(windows[i : i + BATCH]) for i in range(0, len(windows), BATCH)]
    batch = padded(encode(args.sentences, max_length=config["max_position_embeddings"])["input_ids"])

    def in_a_block(path: str) -> bool:
        return path.startswith("layers/")

    options = {"apply": logits, "data": data, "where": in_a_block}
    pruned = jaxsparse.prune_model(dense, "2:4", **options)
    sparse = jaxsparse.reformat_model(pruned, **options)
    table = str(jaxsparse.report(sparse, apply=logits, data=data)).splitlines()
    print(*(line for line in table if "/scale" not in line), "", sep="\n")

    before, after = logits(dense, batch), jaxsparse.rewrite(logits)(sparse, batch)
    for sentence, *both in zip(args.sentences, jax.nn.softmax(before), jax.nn.softmax(after), strict=True):
        verdicts = (f"{labels(config)[int(odds.argmax())]} {odds.max():.1%}" for odds in both)
        print("dense {}, 2:4 {}:".format(*verdicts), sentence)

    jaxsparse.save_torch(out, sparse, like=folder, rename=rename)
    if importlib.util.find_spec("torch"):
        difference = np.abs(in_transformers(out, batch) - after).max()
        print(f"\nWith the exported folder, the logits of transformers differ by {difference:.1e} at most.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    default = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    parser.add_argument("model", nargs="?", default=default, help="a folder, or a name on the hub")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--text", type=Path, metavar="FILE", help="to calibrate on")
    parser.add_argument(
        "--samples", type=int, default=128, help=f"windows of {WINDOW} tokens to calibrate on"
    )
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="where to keep the export")
    args = parser.parse_intermixed_args(arguments)
    if args.samples < 1:
        parser.error("--samples must be at least 1")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            run(args, args.out or Path(scratch, "pruned"))
    except (OSError, ValueError) as error:
        raise SystemExit(f"distilbert: {error}") from None


if __name__ == "__main__":
    main()
