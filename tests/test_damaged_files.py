"""Seeded damage to files of every kind gives an error that names the file, or else matrices that are sound."""

import random
import struct
import zipfile
from pathlib import Path

import jax
import pytest
from helpers import assert_same_bits

import jaxsparse

pytestmark = pytest.mark.filterwarnings("ignore")

DATA = Path(__file__).parent / "data"
TRIALS = 150


def damaged(data, rng, reach=None):
    """Most of the damage lands in the first `reach` bytes, which describe the rest."""
    data = bytearray(data)
    at = rng.randrange(reach if reach and rng.random() < 0.8 else len(data))
    match rng.choice(["cut", "flip", "flip", "digit", "digit", "large", "zeros", "drop"]):
        case "cut":
            del data[at:]
        case "flip":
            data[at] ^= 1 << rng.randrange(8)
        case "digit":
            at = next((i for i in range(at, len(data)) if data[i] in b"0123456789"), at)
            data[at] = rng.choice(b"0123456789")
        case "large":
            data[at : at + 4] = b"\xff\xff\xff\x7f"[: len(data) - at]
        case "zeros":
            data[at : at + 64] = bytes(len(data[at : at + 64]))
        case "drop":
            del data[at : at + rng.randrange(1, 9)]
    return bytes(data)


def header_bytes(data):
    return 8 + struct.unpack("<Q", data[:8])[0]


def survivors(load, path, write):
    """What loads of the files that `write(rng)` makes. Some must be refused."""
    refused = 0
    for seed in range(TRIALS):
        write(random.Random(seed))
        try:
            loaded = load(path)
        except ValueError as error:
            assert str(path) in str(error), seed
            refused += 1
            continue
        for leaf in jax.tree.leaves(loaded, is_leaf=lambda node: isinstance(node, jaxsparse.SparseMatrix)):
            getattr(leaf, "validate", lambda: None)()
        yield loaded
    assert refused > TRIALS / 5


def test_our_file_is_refused_or_unchanged(tmp_path):
    source, path = DATA / "version_1.safetensors", tmp_path / "file"
    data, expected = source.read_bytes(), jaxsparse.load(source)
    for loaded in survivors(jaxsparse.load, path, lambda rng: path.write_bytes(damaged(data, rng))):
        assert_same_bits(loaded, expected)


@pytest.mark.parametrize("source", sorted(DATA.glob("torch/*.safetensors")), ids=lambda path: path.stem)
def test_safetensors(source, tmp_path):
    data, path = source.read_bytes(), tmp_path / "file"
    loaded = survivors(
        jaxsparse.load_torch, path, lambda rng: path.write_bytes(damaged(data, rng, header_bytes(data)))
    )
    assert all(loaded)


@pytest.mark.parametrize("name", ["torchao_int8_block_ao16.pt", "cusparselt_int8_padded.pt"])
def test_a_zip_file_is_refused_or_unchanged(name, torch, tmp_path):
    data, path, expected = (
        (DATA / "torch" / name).read_bytes(),
        tmp_path / "file",
        jaxsparse.load_torch(DATA / "torch" / name),
    )
    for loaded in survivors(jaxsparse.load_torch, path, lambda rng: path.write_bytes(damaged(data, rng))):
        assert_same_bits(loaded, expected)


@pytest.mark.parametrize("source", sorted(DATA.glob("torch/*.pt")), ids=lambda path: path.stem)
def test_damage_under_good_checksums(source, torch, tmp_path):
    path = tmp_path / "file"

    def write(rng):
        with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
            names = old.namelist()
            victim = rng.choice([names[0], names[0], rng.choice(names)])  # the first is the pickle
            for name in names:
                new.writestr(name, damaged(old.read(name), rng) if name == victim else old.read(name))

    assert all(survivors(jaxsparse.load_torch, path, write))


def test_a_pickle_that_is_no_zip_file(torch, tmp_path):
    path, dense = tmp_path / "file", torch.eye(8)
    state = {
        "coo": dense.to_sparse(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((2, 2)),
        "w": dense,
    }
    torch.save(state, path, _use_new_zipfile_serialization=False)
    data = path.read_bytes()
    assert all(survivors(jaxsparse.load_torch, path, lambda rng: path.write_bytes(damaged(data, rng))))
