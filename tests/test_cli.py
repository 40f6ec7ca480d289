"""The jaxsparse command."""

import json
import os
import pty
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from helpers import assert_same_bits, blocky, normal, pruned
from safetensors.numpy import save_file
from stored_trees import every_kind

import jaxsparse
from jaxsparse._src.cli.main import main
from jaxsparse._src.cli.timing import JitLoop
from jaxsparse._src.core import native
from jaxsparse._src.pruning.picture import occupancy

ODD_NAME = "[red]$\\alpha_$\x1b[2J\nß"
WEIGHTS = {
    "semi": pruned((32, 8), "bfloat16").T.copy(),
    "blocks": blocky((64, 96), (8, 16)),
    "scattered": np.eye(50, dtype=np.float32)[::-1][np.arange(50) * 7 % 50],
    ODD_NAME: normal((3, 2, 2)),
    "steps": np.array(2**40),
}


@pytest.fixture
def source(tmp_path):
    save_file(WEIGHTS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture
def run(capsys):
    def run(*arguments, fails=False):
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert bool(status) == fails and err.count("\n") == fails
        return err if fails else out

    return run


def test_inspect(source, run):
    rows = {row.pop("name"): row for row in json.loads(run("inspect", source.parent, "--json"))}
    assert rows["semi"] == {
        "shape": [8, 32],
        "dtype": "bfloat16",
        "quantized": False,
        "group_size": None,
        "pattern": "2:4",
        "block_shape": None,
        "density": 0.5,
        "bytes": 288,
        "dense_bytes": 512,
    }
    assert [rows[name]["pattern"] for name in WEIGHTS] == ["2:4", "block", "csr", "dense", "dense"]
    table = run("inspect", source)
    assert "8 x 32 bfloat16 2:4 50% 288" in " ".join(table.split()) and "block 8x16" in table
    assert "[red]$\\alpha_$\\x1b[2J\\nß" in table and "\x1b" not in table


def test_convert_and_inspect_our_own_file(source, run, tmp_path):
    assert "5 weights, 3 of them sparse" in run("convert", source, tmp_path / "ours")
    ours = jaxsparse.load(tmp_path / "ours")
    with pytest.warns(UserWarning, match="cut from 64"):
        assert_same_bits(ours | {"steps": 0}, jaxsparse.load_torch(source) | {"steps": 0})
    assert ours["steps"] == 2**40
    assert run("inspect", tmp_path / "ours") == run("inspect", source)
    assert "0 of them sparse" in run("convert", source, tmp_path / "ours", "--no-compress")


def test_plots(source, run, tmp_path):
    pytest.importorskip("matplotlib")
    jaxsparse.save(tmp_path / "tree", every_kind())
    for path in source, tmp_path / "tree":
        run("inspect", path, "--plot", tmp_path / "plot.png")
        assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "picture format" in run("inspect", source, "--plot", source, fails=True)


@pytest.mark.parametrize("name", ["semi", "semi.T", "block", "block.T", "csc", "csr"])
def test_pictures_show_each_cells_share_of_nonzeros(name):
    matrix = jax.device_get(every_kind()["matrices"][name])
    dense = np.asarray(matrix.to_dense())
    expected = (dense != 0).reshape(3, dense.shape[0] // 3, 3, -1).mean((1, 3))
    np.testing.assert_allclose([occupancy(matrix, 3), occupancy(dense, 3)], [expected] * 2)


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--pattern", "8x16", "--amount", "0.5", "--quantize", "int8"],
        ["--pattern", "unstructured"],
        ["--pattern", "3:8"],
        ["--format", "bitmap"],
    ],
)
def test_bench_reports_what_it_timed(options, run, monkeypatch):
    monkeypatch.setattr("jaxsparse._src.cli.timing._ROTATED_BYTES", 0)
    monkeypatch.setattr(
        "jaxsparse._src.cli.timing._seconds", lambda program, launches, _: program.launch() or launches
    )
    report = json.loads(run("bench", "--shape", "64x48", "--tokens", "3", "--json", *options))
    (result,) = report["results"]
    assert report["shape"] == [64, 48] and report["sparse_bytes"] < report["dense_bytes"]
    assert result["tokens"] == 3 and result["speedup"] == result["dense_us"] / result["sparse_us"]


@pytest.mark.parametrize(("count", "rounds"), [(1, 1), (1, 4), (3, 2)])
def test_the_timer_makes_every_call_that_it_counts(count, rounds):
    seen = []

    def product(x, w):
        return jax.pure_callback(lambda x, w: seen.append(float(w)) or x * w, x, x, w)

    program = JitLoop(product, jnp.float32(5), [jnp.float32(i + 1) for i in range(count)], rounds)
    program.launch()
    program.wait()
    assert program.calls == len(seen) and sorted(seen) == sorted([*range(1, count + 1)] * rounds)
    assert program.result() == 5


def test_bad_input_gives_one_line(source, run, tmp_path):
    (tmp_path / "cut").write_bytes(source.read_bytes()[:-9])
    (tmp_path / "old").write_text("old")
    for arguments, cause in [
        (["inspect", tmp_path / "absent"], "No such file"),
        (["convert", tmp_path / "cut", tmp_path / "old"], "cut is a damaged or truncated"),
        (["convert", tmp_path, source], "belongs to the checkpoint itself"),
        (["convert", source, tmp_path], "is a folder"),
        (["convert", source, tmp_path / "absent/ours"], "does not exist"),
        (["bench", "--shape", "100000x100000"], "2^31 entries"),
        (["bench", "--shape", "8x8", "--pattern", "2x2", "--amount", "1.5"], "amount"),
        (["bench", "--shape", "8x8", "--pattern", "2x2", "--amount", "1"], "nothing of the weight"),
        (["bench", "--tokens", "0"], "at least 1"),
    ]:
        assert cause in run(*arguments, fails=True)
    assert (tmp_path / "old").read_text() == "old"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_convert_leaves_the_old_file(number, source, run, tmp_path, monkeypatch):
    write = safetensors.serialize_file
    monkeypatch.setattr(
        safetensors, "serialize_file", lambda *args: (write(*args), signal.raise_signal(number))
    )
    (tmp_path / "old").write_text("old")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    assert "interrupted" in run("convert", source, tmp_path / "old", fails=True)
    signal.signal(signal.SIGINT, before)
    assert (tmp_path / "old").read_text() == "old" and len(list(tmp_path.iterdir())) == 2


def test_a_terminal_gets_a_progress_bar(source, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "jaxsparse", "convert", source, tmp_path / "ours"]
    environment = {name: value for name, value in os.environ.items() if "COLOR" not in name} | {
        "TERM": "xterm"
    }
    subprocess.run(command, stderr=theirs, env=environment, check=True, timeout=300)
    assert b"Reading" in os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)


def test_info_names_the_versions_and_what_each_device_runs(capsys, monkeypatch):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert f"jax: {jax.__version__}\n" in output and "which runs our" in output

    gpu = jax.local_devices()[0]
    monkeypatch.setattr(type(gpu), "compute_capability", "8.0", raising=False)
    monkeypatch.setattr(native, "local_gpus", lambda: [gpu])
    monkeypatch.setattr(native, "cuda_problem", lambda: "the driver is too old")
    assert main(["info"]) == 0
    assert "which runs plain XLA, since the driver is too old" in capsys.readouterr().out
