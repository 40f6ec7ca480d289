import os
import zlib

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several workers share one GPU
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 " + os.environ.get("XLA_FLAGS", "")

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")

# A hub name or a folder.
REAL_MODEL = os.environ.get("JAXSPARSE_TEST_LLAMA", "HuggingFaceTB/SmolLM2-135M-Instruct")


def pytest_addoption(parser):
    parser.addoption(
        "--every", type=int, default=1, help="run each test's first case, and about one other in N"
    )


def pytest_collection_modifyitems(config, items):
    firsts = {item.nodeid.partition("[")[0]: item for item in reversed(items)}.values()
    every, firsts = config.getoption("every"), set(firsts)
    skipped = {item for item in items if item not in firsts and zlib.crc32(item.nodeid.encode()) % every}
    config.hook.pytest_deselected(items=list(skipped))
    items[:] = [item for item in items if item not in skipped]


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
    import llama

    pytest.importorskip("huggingface_hub")
    try:
        return llama.find(REAL_MODEL)
    except OSError as error:
        pytest.skip(f"{REAL_MODEL} cannot be fetched: {error}")
