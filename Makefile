# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
NATIVE := $(shell find csrc -name '*.h' -o -name '*.cpp')
FORMATTED := $(NATIVE) $(wildcard tests/support/*.cpp tests/support/emulation/*/*.h src/nybble/backends/gpu/*/sources/*.cu* src/nybble/backends/gpu/*/sources/*/*)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*/CMakeLists.txt) $(NATIVE) \
	$(shell find src -name __init__.py)

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France, and what is it known for?

# Without oneAPI or the CUDA toolkit, the SYCL targets install them here. They take 4 GB.
TOOLS ?= $(CURDIR)/build/tools
SYCL_COMPILER ?= $(or $(shell command -v icpx),$(TOOLS)/oneapi/bin/icpx)
CUDA_HOME ?= $(or $(wildcard /usr/local/cuda),$(TOOLS)/nvidia/cu13)
CONDA ?= $(firstword $(shell command -v micromamba || command -v mamba || command -v conda))
SYCL_TARGET ?= CPU,INTEL,NVIDIA
SYCL_TOOLS := $(SYCL_COMPILER) $(if $(findstring NVIDIA,$(SYCL_TARGET)),$(CUDA_HOME)/bin/ptxas)
# PyPI's runtimes of PyTorch 2.11 and 2.13, each with its CPU device. They take 3 GB.
SYCL_RUNTIMES := $(addprefix $(CURDIR)/build/sycl-runtimes/,2025.3.2 2026.0.0)
SYCL_OPTIONS := -Ccmake.define.NYBBLE_SYCL=ON -Ccmake.define.SYCL_COMPILER=$(SYCL_COMPILER)
COMMA := ,
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
# backends/ has a whole job of each kind. More models add nothing on the SYCL CPU device.
SYCL_TESTS := $(addprefix tests/,backends formats functional nn ops optim)
# On that device, all tests of the NVIDIA build would take over a minute more.
SYCL_FILTER ?= not sycl-nvidia or test_sycl_units

# The CPU kernels can be built apart from .venv, and then take the tests that call them directly.
# Ninja cannot use the job slots of make before 4.4, and would complain.
CMAKE := MAKEFLAGS= PATH="$(abspath $(BIN)):$$PATH" cmake
CONFIGURE_APART = $(CMAKE) -S . -B build/$@ -G Ninja --log-level=WARNING
KERNEL_TESTS := $(addprefix ops/test_,blockwise four_bit four_bit_matmul int8 optimizer known_faults properties extremes) \
	ops/test_four_bit_state ops/test_decoder ops/test_experts ops/test_groups \
	backends/test_cpu_blocks generation/test_native_decoder \
	functional/test_int8_legacy
TEST_APART = PYTHONPATH=tests $(PYTEST) -p support.other_builds --cpu-libraries=build/$@/csrc/cpu \
	$(KERNEL_TESTS:%=tests/%.py)
ARM_CXX ?= aarch64-linux-gnu-g++
ARM_EMULATOR ?= qemu-aarch64 -cpu cortex-a53 -L /usr/aarch64-linux-gnu
# Compiling takes longer than testing, and at -O1 nearly twice as long.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -Og -g1
EMULATE_AMX := -iquote $(CURDIR)/tests/support/emulation
# The builds that this CPU can run. With BF16 that is all of them, since AMX is emulated, and the
# code of `avx512` is then in the others.
RUNNABLE = $(addprefix nybble_cpu_,$(if $(shell grep -sw avx512_bf16 /proc/cpuinfo), \
	portable avx2 avx512bw avx512bf16 amx, \
	$(shell $(BIN)/python -c 'from nybble.backends.cpu import builds; print(*builds.supported_isas())')))

# The oldest and the newest Triton share the GPUs between them. `make test` takes Hopper too.
OLDEST_TRITON := 3.6.0
NEWEST_TRITON := 3.9.0
GPU_BUILDS := $(addprefix compile/$(OLDEST_TRITON)/,sm_75 sm_80 sm_89 gfx942) \
	$(addprefix compile/$(NEWEST_TRITON)/,sm_90 sm_86 sm_100 sm_120 gfx1100)

# pip compiles no bytecode above, so Python must keep what it compiles on import.
unexport PYTHONDONTWRITEBYTECODE

# Idle OpenMP threads would spin on the cores that the other test workers need.
test suite test-sycl test-sycl-install test-neon test-sanitizers test-clang: export OMP_WAIT_POLICY ?= passive

.PHONY: demo test suite test-tools test-install sycl-tools sycl test-sycl test-neon test-sanitizers
.PHONY: sycl-wheel sycl-suite test-sycl-install test-sycl-gpu-builds
.PHONY: test-gpu-builds test-clang windows wheel lint style types format bench clean

demo: $(VENV)/.installed
	$(BIN)/nybble generate "$(MODEL)" "$(PROMPT)" --device cpu --max-new-tokens 64

# mypy uses one core, so it runs beside the tests.
test: style
	$(MAKE) --no-print-directory --jobs=2 types suite

suite: $(VENV)/.tools
	$(PYTEST)
	$(BIN)/nybble run $(PYTEST) tests/dropin

# The tools go into a folder of their own, so that the other tests do not find them.
test-tools: $(VENV)/.tools
	$(PIP) --no-deps --upgrade --target build/$@ --requirement tests/tools/requirements.txt
	PYTHONPATH=$(CURDIR)/build/$@ $(BIN)/nybble run $(PYTEST) tests/tools

test-install: $(VENV)/.tools
	PYTHON=$(BIN)/python tests/install.sh wheel

sycl-tools: | $(SYCL_TOOLS) $(SYCL_RUNTIMES)

sycl: $(VENV)/.tools | $(SYCL_TOOLS)
	$(PIP) --no-deps --editable . $(SYCL_OPTIONS) -Ccmake.define.SYCL_TARGET=$(SYCL_TARGET) \
		-Ccmake.define.CUDAToolkit_ROOT=$(CUDA_HOME)

# A wheel in dist/sycl for Intel GPUs, on either runtime. It reuses what `make sycl` has compiled.
sycl-wheel: | $(BIN)/python $(SYCL_COMPILER) $(SYCL_RUNTIMES)
	$(PIP) build auditwheel patchelf
	rm -rf build/$@ dist/sycl
	MAKEFLAGS= $(BIN)/python -m build --wheel --outdir build/$@ $(SYCL_OPTIONS) \
		-Ccmake.define.SYCL_TARGET=INTEL -Ccmake.define.SYCL_RUNTIMES=$(subst $() ,$(COMMA),$(SYCL_RUNTIMES))
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist/sycl build/$@/*.whl \
		--exclude libgomp.so.1 --exclude 'libsycl.so.*' --exclude libnybble_sycl_launcher.so

test-sycl: sycl
	$(MAKE) --no-print-directory --jobs=2 --output-sync sycl-suite test-sycl-install

# Most of the time goes to compiling kernels. With the cache, the workers share the NVIDIA build's.
# The Intel build's are not cached, so one worker takes all its tests.
sycl-suite:
	NYBBLE_BACKEND=sycl SYCL_CACHE_PERSISTENT=1 SYCL_CACHE_DIR=$(CURDIR)/build/sycl-cache \
		$(PYTEST) --dist loadgroup $(SYCL_TESTS) -k "$(SYCL_FILTER)"

test-sycl-install: $(VENV)/.tools sycl-wheel
	PYTHON=$(BIN)/python tests/install_sycl.sh dist/sycl/*.whl $(SYCL_RUNTIMES)

# No GPU is needed, but a recent ocloc is: on the path, or named by OCLOC.
test-sycl-gpu-builds: sycl
	PYTHONPATH=tests $(BIN)/python -m support.intel_gpus build/py3-*/csrc/sycl/modules

test-neon: $(VENV)/.tools
	$(CONFIGURE_APART) -DCMAKE_CXX_COMPILER=$(ARM_CXX) -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64
	$(CMAKE) --build build/$@ --target nybble_cpu_neon
	$(ARM_CXX) -std=c++17 -Wall -Icsrc tests/support/runner.cpp -o build/$@/runner -ldl
	$(TEST_APART) -k cpu-neon --arm-runner="$(ARM_EMULATOR) build/$@/runner"

# This needs GCC. Python leaks by design, and a report must get past pytest before the process ends.
test-sanitizers: $(VENV)/.tools
	$(CONFIGURE_APART) -DCMAKE_CXX_COMPILER=g++ -DCMAKE_CXX_FLAGS_RELEASE="$(SANITIZE) $(EMULATE_AMX)"
	$(CMAKE) --build build/$@ --target $(RUNNABLE)
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(TEST_APART) --capture=sys \
		-k "cpu- and (not (cpu-amx or cpu-portable) or four_bit_matmul or properties)"

# The tests take the most common instruction set. The build for AMX has the code of all wider ones.
test-clang: $(VENV)/.tools
	$(CONFIGURE_APART) -DCMAKE_CXX_COMPILER=clang++
	$(CMAKE) --build build/$@ --target $(addprefix nybble_cpu_,avx2 amx)
	$(TEST_APART) tests/backends/test_cpu_builds.py -k "cpu-avx2 or openmp"

# No GPU is needed. It fails if a kernel spills registers, or needs too much shared memory.
test-gpu-builds: $(GPU_BUILDS)

compile/%: $(VENV)/.tools | build/triton-$(OLDEST_TRITON) build/triton-$(NEWEST_TRITON)
	PYTHONPATH=tests:build/triton-$(*D) $(BIN)/python -m support.compile_all $(*F) --brief

.PRECIOUS: build/triton-%
build/triton-%: | $(BIN)/python
	$(PIP) --no-deps --target $@ triton==$*

# The kernels for Windows, by MinGW-w64.
windows: $(VENV)/.tools
	$(CONFIGURE_APART) -DCMAKE_CXX_COMPILER=x86_64-w64-mingw32-g++-posix \
		-DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64
	$(CMAKE) --build build/$@

# A manylinux wheel in dist/, for a machine that cannot run cibuildwheel's containers.
wheel: $(VENV)/.tools $(TOOLS)/manylinux
	$(PIP) auditwheel patchelf
	rm -rf build/$@
	CXX=$(TOOLS)/manylinux/bin/x86_64-conda-linux-gnu-g++ \
		LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL" \
		$(BIN)/python -m build --wheel --outdir build/$@ -Cbuild-dir=build/manylinux
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --plat manylinux_2_28_x86_64 \
		--exclude libgomp.so.1 --wheel-dir dist build/$@/*.whl

lint: style types

style: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

types: $(VENV)/.tools
	$(BIN)/mypy

format: $(VENV)/.tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(FORMATTED)

bench: $(VENV)/.tools
	$(BIN)/python benchmarks/run.py

clean:
	rm -rf $(VENV) build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) constraints.txt | $(BIN)/python
	$(PIP) --editable ".[hf]"
	touch $@

$(VENV)/.tools: requirements-dev.txt constraints.txt | $(VENV)/.installed
	$(PIP) --requirement requirements-dev.txt
	touch $@

$(TOOLS)/manylinux:
	$(CONDA) create --yes --quiet --prefix $@ --override-channels --channel conda-forge \
		gxx_linux-64=13 sysroot_linux-64=2.28

# conda-forge's TBB needs a newer libstdc++ than Debian 12 has; Intel's own build does not.
$(TOOLS)/oneapi/bin/icpx: | $(BIN)/python
	$(if $(CONDA),,$(error There is no icpx: source oneAPI's setvars.sh, or install micromamba))
	$(CONDA) create --yes --quiet --prefix $(TOOLS)/oneapi --override-channels --channel conda-forge \
		dpcpp_linux-64=2025.3.2 intel-opencl-rt=2025.3.2
	$(PIP) --no-deps --ignore-installed --prefix $(TOOLS)/oneapi tbb==2022.3.1 || { rm $@; false; }

$(SYCL_RUNTIMES): | $(BIN)/python
	$(PIP) --ignore-installed --prefix $@.part intel-sycl-rt==$(@F) intel-opencl-rt==$(@F)
	mv $@.part $@

$(TOOLS)/nvidia/cu13/bin/ptxas: | $(BIN)/python
	$(PIP) --no-deps --upgrade --target $(TOOLS) nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 \
		nvidia-cuda-runtime==13.0.96
