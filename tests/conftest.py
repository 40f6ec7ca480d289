import gc
import os
import zlib
from importlib.metadata import version
from pathlib import Path

# Most of the suite's time goes to compiling small programs, so XLA is told to compile them quickly.
XLA_FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_gpu_autotune_level=0",
]
if version("jaxlib").startswith("0.10."):  # later ones abort on this flag
    XLA_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*XLA_FLAGS, os.environ.get("XLA_FLAGS", "")])
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers fill the cores, and BLAS's idle threads spin
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several workers share one GPU

import jax  # noqa: E402
import pytest  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")
# JAX does not write cache entries atomically, so each worker keeps its own.
CACHE = Path(__file__).parents[1] / "build/jax-cache" / os.environ.get("PYTEST_XDIST_WORKER", "gw0")
jax.config.update("jax_compilation_cache_dir", str(CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
gc.set_threshold(100_000)  # tracing makes many objects that live long

# A hub name or a folder.
REAL_MODEL = os.environ.get("JAXSPARSE_TEST_LLAMA", "HuggingFaceTB/SmolLM2-135M-Instruct")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every combination of each test's parameters")
    parser.addoption(
        "--every", type=int, default=1, help="run each test's first case, and about one other in N"
    )


def shuffled(item):
    return zlib.crc32(item.nodeid.encode())


def rows(case):
    """The row that a case takes from each `parametrize` of its test."""
    for number, mark in enumerate(case.iter_markers("parametrize")):
        names = mark.args[0].replace(",", " ").split() if isinstance(mark.args[0], str) else mark.args[0]
        yield number, *(id(case.callspec.params[name]) for name in names)


def covering(cases):
    """A few of one test's cases, in which each row of each `parametrize` still appears."""
    values = {case: set(rows(case)) for case in cases}
    unseen, chosen = set().union(*values.values()), []
    while unseen:
        chosen.append(max(cases, key=lambda case: (len(values[case] & unseen), shuffled(case))))
        unseen -= values[chosen[-1]]
    return chosen


def pytest_collection_modifyitems(config, items):
    tests, kept = {}, set()
    for item in items:
        tests.setdefault(item.nodeid.partition("[")[0], []).append(item)
    for cases in tests.values():
        if len(list(cases[0].iter_markers("parametrize"))) > 1 and not config.getoption("all"):
            cases = covering(cases)
        kept |= {cases[0], *(case for case in cases if shuffled(case) % config.getoption("every") == 0)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture(autouse=True, scope="module")
def drop_programs():
    """Each compiled program maps memory, and XLA crashes at Linux's limit of 65,530 mappings."""
    yield
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs the [torch] extra")


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.fixture
def real_model():
    import llama_loading

    pytest.importorskip("huggingface_hub")
    try:
        return llama_loading.find(REAL_MODEL)
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{REAL_MODEL} cannot be fetched: {error}")
