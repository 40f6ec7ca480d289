# Each target sets up what it needs in $(VENV). PYTHON, VENV and PINS (extra pip requirements) may be overridden.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet
CXX_FILES := $(shell find ffi tests benchmarks -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
RESULTS := build/results.jsonl
DRAWN := --shapes 2880x5760 8192x3072 3584x18944
MIDDLE := --shapes 5120x13824 --tokens 136 400
CHECKS := semi transposable quantize block bitmap ragged csr attention
SANITIZER := compute-sanitizer --error-exitcode 1 --tool

# JAX's CUDA plugin, for the newest CUDA that the driver runs.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -Eom1 '^[0-9]+')
PLUGIN := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo '[cuda13]' || echo '[cuda12]'))

# The tests of .pt files skip without torch. TORCH= leaves it out.
TORCH ?= torch==2.13.0

# A folder of real matrices for the benchmarks, which go without if it is missing.
MATRICES ?= ../shared/matrices

# Tests of the files that past releases wrote, which `make test-all` runs if the folder is there.
RELEASED ?= ../shared/released

# What `make wheels` builds with.
CONDA ?= micromamba
WHEEL_PYTHONS ?= python3.11 python3.12 python3.13
TOOLCHAIN := $(CURDIR)/build/toolchain
WHEEL_CXX := $(TOOLCHAIN)/bin/x86_64-conda-linux-gnu-g++

# With ccache, a second environment reuses the objects of the first.
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR ?= $(CURDIR)
endif

.PHONY: quickstart test test-all test-released lint format docs cuda-tools test-cuda test-emulated sanitize sanitize-cuda bench wheels

quickstart: $(VENV)/.built
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses=8 --dist=worksteal $(ARGS)

test-all: test-released
	$(MAKE) test ARGS='--all $(ARGS)'

test-released: $(VENV)/.test
	$(if $(wildcard $(RELEASED)),$(BIN)/python -B -m pytest -q -p no:cacheprovider $(RELEASED),@echo "$(RELEASED) is missing.")

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

docs: $(VENV)/.docs
	$(BIN)/mkdocs build

# Compiles all CUDA code, with or without a GPU: a wheel, the timers and the checks, in build/cuda.
cuda-tools: $(BIN)/pip
	rm -rf build/cuda
	JAXSPARSE_CUDA=1 $(BIN)/pip wheel --quiet --no-deps --wheel-dir build/cuda \
	    -Cbuild-dir=build/cuda -Ccmake.define.JAXSPARSE_CUDA_TOOLS=ON .

test-cuda: cuda-tools
	build/cuda/check_schedule
	for check in $(addprefix build/cuda/check_,$(CHECKS)); do \
	    $$check && $(SANITIZER) memcheck $$check && $(SANITIZER) initcheck $$check 7 && \
	    $(SANITIZER) synccheck $$check 7 && $(SANITIZER) racecheck $$check 101 valid || exit; done

# The same checks on the CPU. Every launch is held against its limits, but only a sample runs, since that is slow.
test-emulated: cuda-tools
	build/cuda/emulated_check_schedule
	for check in $(CHECKS); do JAXSPARSE_LAUNCHES_ONLY=1 build/cuda/emulated_check_$$check || exit; done
	build/cuda/emulated_check_semi $(or $(EVERY),503)
	build/cuda/emulated_check_block $(or $(EVERY),503)
	build/cuda/emulated_check_bitmap $(or $(EVERY),307)
	build/cuda/emulated_check_ragged $(or $(EVERY),151)
	build/cuda/emulated_check_csr $(or $(EVERY),19)
	build/cuda/emulated_check_quantize
	build/cuda/emulated_check_transposable
	build/cuda/emulated_check_attention $(or $(EVERY),37)

# The suite's kernel tests on a CPU module built with ASan and UBSan, and on a GPU the target below.
sanitize: $(if $(DRIVER),sanitize-cuda)
	JAXSPARSE_CUDA=0 $(MAKE) .venv-sanitize/.test VENV=.venv-sanitize TORCH= PLUGIN= \
	    SETTINGS=-Ccmake.define.JAXSPARSE_SANITIZE=ON
	LD_PRELOAD="$(foreach name,asan stdc++,$(shell $(CXX) -print-file-name=lib$(name).so))" ASAN_OPTIONS=detect_leaks=0 \
	    .venv-sanitize/bin/python -m pytest -q -n auto --maxprocesses=8 --capture=sys \
	    $(patsubst %,tests/test_%.py,properties handlers softmax aggregate algebra bitmap groups ragged_dot) -k 'not xla' $(ARGS)

# Each buffer is an allocation, so that the sanitizer sees its ends. XLA's copies stay out of CUDA graphs and on one
# stream, or initcheck misses some of them.
sanitize-cuda: $(VENV)/.test $(VENV)/.sanitize
	for tool in memcheck initcheck racecheck; do \
	    XLA_PYTHON_CLIENT_ALLOCATOR=platform \
	    XLA_FLAGS='--xla_gpu_enable_command_buffer= --xla_disable_hlo_passes=dynamic-slice-copy-fusion-async-wrapper' \
	    $(VENV)/lib/python*/site-packages/nvidia/cu13/bin/$(SANITIZER) $$tool \
	    --target-processes application-only --report-api-errors no \
	    $(BIN)/python -m pytest -q tests/test_properties.py -k 'not xla' $(ARGS) || exit; done

bench: $(VENV)/.bench
	rm -f $(RESULTS)
	$(BIN)/python benchmarks/semi.py cpu --out $(RESULTS)
	$(BIN)/python benchmarks/block.py cpu --out $(RESULTS)
	$(BIN)/python benchmarks/bitmap.py cpu --out $(RESULTS)
	$(BIN)/python benchmarks/groups.py cpu --out $(RESULTS)
	$(BIN)/python benchmarks/csr.py cpu --out $(RESULTS)
	JAX_PLATFORMS=cpu $(BIN)/python benchmarks/algebra.py eager growth --out $(RESULTS) $(if $(wildcard $(MATRICES)),--matrices $(MATRICES))
	$(BIN)/python benchmarks/runtime.py cpu --out $(RESULTS)
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/any_model.py trace depth
ifneq ($(DRIVER),)
	$(PIP) torch
	$(BIN)/python benchmarks/semi.py product portable training float32 loop --out $(RESULTS)
	$(BIN)/python benchmarks/semi.py sustained --shapes 4096x14336 --out $(RESULTS)
	$(BIN)/python benchmarks/block.py product decode skewed training int8 --out $(RESULTS)
	$(BIN)/python benchmarks/block.py drawn $(DRAWN) --out $(RESULTS)
	$(BIN)/python benchmarks/block.py drawn $(MIDDLE) --out $(RESULTS)
	$(BIN)/python benchmarks/bitmap.py few zeros many uneven transposed int8 float32 portable csc --out $(RESULTS)
	$(BIN)/python benchmarks/quantized.py weights both --out $(RESULTS)
	$(BIN)/python benchmarks/quantized.py drawn $(MIDDLE) --out $(RESULTS)
	$(BIN)/python benchmarks/groups.py few many others --out $(RESULTS)
	$(BIN)/python benchmarks/groups.py drawn $(DRAWN) --out $(RESULTS)
	$(BIN)/python benchmarks/experts.py few many training --out $(RESULTS)
	$(BIN)/python benchmarks/csr.py --out $(RESULTS) graph balance pruned training \
	    $(if $(wildcard $(MATRICES)),real --matrices $(MATRICES))
	$(BIN)/python benchmarks/algebra.py aggregate sum growth --out $(RESULTS)
	$(BIN)/python benchmarks/runtime.py sparsify training activations --out $(RESULTS)
	$(BIN)/python benchmarks/attention.py peers scoring decoding drawn lengths --out $(RESULTS)
	$(BIN)/python benchmarks/sweep.py drawn --out $(RESULTS)
	$(BIN)/python benchmarks/llama_8b.py --out $(RESULTS)
	$(BIN)/python benchmarks/llama_8b.py --format bitmap --out $(RESULTS)
	$(BIN)/python benchmarks/llama_8b.py --format int4 --out $(RESULTS)
	$(BIN)/python benchmarks/patterns.py --out $(RESULTS)
	$(BIN)/python benchmarks/any_model.py run --out $(RESULTS)
	$(BIN)/python benchmarks/pruning.py
endif
	$(BIN)/python benchmarks/report.py $(RESULTS) --plot docs/speedup.svg

# Builds manylinux wheels for x86-64 into dist, and tries them. CUDA 12.9's kernels run on every later driver too.
# The toolchain's old C library is what makes them portable, and the wheel for 3.12 serves later Pythons.
wheels: $(TOOLCHAIN)/bin/auditwheel
	rm -rf dist build/wheels
	for python in $(wordlist 1,2,$(WHEEL_PYTHONS)); do \
	    PATH="$(TOOLCHAIN)/bin:$$PATH" JAXSPARSE_CUDA=1 CUDACXX=$(TOOLCHAIN)/bin/nvcc CUDAHOSTCXX=$(WHEEL_CXX) \
	    CXX=$(WHEEL_CXX) LDFLAGS='-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL' CCACHE_BASEDIR=$(CURDIR) \
	    CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache \
	    $$python -m pip wheel --quiet --no-deps --wheel-dir build/wheels/raw -Cbuild-dir=build/wheels/objects . || exit; done
	PATH="$(TOOLCHAIN)/bin:$$PATH" auditwheel repair --plat manylinux_2_28_x86_64 --wheel-dir dist build/wheels/raw/*.whl
	.ci/wheels dist $(WHEEL_PYTHONS)

$(TOOLCHAIN)/bin/auditwheel:
	$(CONDA) create --quiet --yes --prefix $(TOOLCHAIN) --channel conda-forge \
	    cuda-nvcc=12.9 gxx_linux-64=12 sysroot_linux-64=2.28 ccache patchelf
	$(PYTHON) -m venv $(TOOLCHAIN)/venv
	$(TOOLCHAIN)/venv/bin/pip install --quiet auditwheel
	ln -sf ../venv/bin/auditwheel $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'

$(VENV)/.built: pyproject.toml CMakeLists.txt $(wildcard ffi/*/CMakeLists.txt) build_backend/jaxsparse_build.py $(filter ffi/%,$(CXX_FILES)) | $(BIN)/pip
	@echo "Installing jaxsparse into $(VENV). With CUDA this takes a few minutes."
	$(PIP) --editable '.$(PLUGIN)' $(SETTINGS) $(PINS)
	touch $@

# Installs one group of requirements from pyproject.toml, without building the package again.
$(VENV)/.test $(VENV)/.lint $(VENV)/.docs $(VENV)/.bench $(VENV)/.sanitize: $(VENV)/.%: pyproject.toml | $(VENV)/.built
	$(PIP) --group $* $(PINS) $(if $(filter test,$*),$(TORCH))
	touch $@
