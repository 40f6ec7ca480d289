"""examples/distilbert.py, against transformers."""

import re

import distilbert
import numpy as np
import pytest
from helpers import assert_trees_close

import jaxsparse


@pytest.fixture
def folder(tmp_path, transformers, torch):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    torch.manual_seed(0)
    sizes = {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2, "initializer_range": 0.2}
    model = transformers.DistilBertForSequenceClassification(
        transformers.DistilBertConfig(vocab_size=len(words), **sizes)
    )
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "model/vocab.txt").write_text("\n".join(words))
    (tmp_path / "text").write_text(" ".join(np.random.default_rng(0).choice(words[5:], 700)))
    return tmp_path / "model"


def test_the_model_gives_the_logits_of_transformers(folder):
    config, batch = (
        distilbert.json.loads((folder / "config.json").read_text()),
        distilbert.padded([[2, 5, 6, 3], [2, 7, 3]]),
    )
    params = jaxsparse.to_flax(
        jaxsparse.load_torch(folder), distilbert.shapes(config), rename=distilbert.rename
    )
    assert_trees_close(distilbert.logits(params, batch), distilbert.in_transformers(folder, batch))


def test_transformers_agrees_on_the_exported_folder(folder, tmp_path, capsys):
    distilbert.main(
        [str(folder), "a b c", "--text", str(tmp_path / "text"), "h [SEP] g", "--out", str(tmp_path / "out")]
    )
    output = capsys.readouterr().out
    assert "6 sparse" in output and float(re.search(r"differ by (\S+)", output)[1]) < 1e-5
    weights = jaxsparse.load_torch(tmp_path / "out")
    assert sum(isinstance(weight, jaxsparse.SemiSparse) for weight in weights.values()) == 12
