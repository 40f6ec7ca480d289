"""Which nvcc a source build takes."""

import pytest
from jaxsparse_toolchain import Choice, choose_nvcc


def path_with(folder, release):
    if release:
        (folder / "nvcc").write_text(
            f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n"
        )
        (folder / "nvcc").chmod(0o755)
    return {"PATH": str(folder)}


@pytest.mark.parametrize(
    ("driver", "release", "forced", "expected"),
    [
        (None, None, "", "none"),
        (None, None, "1", "fetched"),
        (None, "11.8", "", "fetched"),
        (580, "12.9", "", "fetched"),
        (525, "12.9", "", "found"),
        (470, None, "0", "none"),
    ],
)
def test_the_driver_decides(tmp_path, driver, release, forced, expected):
    choices = {"none": Choice(), "fetched": Choice(fetch=True), "found": Choice(path=str(tmp_path / "nvcc"))}
    assert (
        choose_nvcc(path_with(tmp_path, release) | {"JAXSPARSE_CUDA": forced}, driver, "linux")
        == choices[expected]
    )


def test_a_named_nvcc_is_taken_on_a_newer_driver(tmp_path):
    nvcc = str(tmp_path / "nvcc")
    assert choose_nvcc(path_with(tmp_path, "12.9") | {"CUDACXX": nvcc}, 590, "linux") == Choice(path=nvcc)
    assert choose_nvcc(path_with(tmp_path, "12.9"), None, "darwin") == Choice()


@pytest.mark.parametrize(
    ("driver", "release", "more", "message"),
    [
        (470, "12.9", {}, "driver 525 or later, and this machine has 470"),
        (550, None, {}, "cuda-nvcc=12.9"),
        (550, "12.4", {}, "too old"),
        (575, "13.0", {}, "driver 575 cannot run"),
        (590, None, {"CUDACXX": "missing"}, "not a working nvcc"),
        (590, None, {"JAXSPARSE_CUDA": "yes"}, "must be 0 or 1"),
    ],
)
def test_a_build_that_could_not_run_says_what_to_do(tmp_path, driver, release, more, message):
    with pytest.raises(SystemExit, match=message):
        choose_nvcc(path_with(tmp_path, release) | more, driver, "linux")
