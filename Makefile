# Every target first creates $(VENV), with torch and the tools in it, unless PYTHON names an environment that exists.
#
#   make test PYTHON=python3     use this environment, and install nothing
#   make test TORCH=torch==2.16  the torch for a new $(VENV)
#   make test PRESET=cpu         a preset of CMakePresets.json
#   make demo ARGS="--steps 50"  arguments for the demo, the benchmarks, pytest or tools/build_wheel.py

VENV ?= .venv
# The newest torch cannot script or save the demo's model.
TORCH ?= torch==2.11.0
PRESET ?= release

ifndef PYTHON
PYTHON := $(VENV)/bin/python
ENVIRONMENT := $(VENV)/installed
endif
override PYTHON := $(if $(findstring /,$(PYTHON)),$(abspath $(PYTHON)),$(or $(shell command -v $(PYTHON)),$(PYTHON)))

export PYTHON
export PATH := $(dir $(PYTHON)):$(PATH)
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)

# Ninja is chosen in the recipe, since it may have only just been installed.
CONFIGURE = CMAKE_GENERATOR="$$(command -v ninja >/dev/null && echo Ninja || echo Unix Makefiles)" \
	cmake -DPython_EXECUTABLE="$(PYTHON)"
# $(call configure,PRESET,OPTIONS)
configure = $(CONFIGURE) --preset $(1) $(2) $(CMAKE_ARGS)
# $(call need,COMMAND THAT MUST SUCCEED,WHAT TO SAY IF NOT)
need = @$(1) >/dev/null 2>&1 || { echo "$(strip $(2))" >&2; exit 1; }
CPP_TESTS := tests/cpp/leanops_tests

# Only the goals that build the C++ tests need GoogleTest. Tests that are built stay configured, or they would be
# compiled again.
WITH_TESTS := $(if $(filter-out library wheel demo bench bench-cpp format clean,$(or $(MAKECMDGOALS),build)),ON,OFF)
KEEP_TESTS := $(if $(wildcard build/$(PRESET)/$(CPP_TESTS)),ON,$(WITH_TESTS))

.PHONY: build library wheel configure tools emulator arm-tools test test-emulated test-arm test-pip test-consumer
.PHONY: test-fast sanitize demo bench bench-cpp lint format clean
.NOTPARALLEL:

build library: configure
	cmake --build build/$(PRESET) $(if $(filter library,$@),--target leanops)
	cmake --install build/$(PRESET) >/dev/null

wheel: tools
	"$(PYTHON)" tools/build_wheel.py $(if $(filter cpu,$(PRESET)),--cpu) $(ARGS)

configure: tools
	$(call configure,$(PRESET),-DLEANOPS_BUILD_TESTS=$(KEEP_TESTS))
	@ln -sf build/$(PRESET)/compile_commands.json .

tools: $(ENVIRONMENT)
	$(call need,cmake --version,leanops needs CMake. Run: $(PYTHON) -m pip install -r requirements-dev.txt)

# torch takes minutes to download, so whatever else is missing is found first.
$(VENV)/installed: requirements-dev.txt
	$(call need,python3 -c 'import sys; sys.exit(sys.hexversion < 0x030A0000)', \
		leanops needs Python 3.10 or later as python3. Install it or pass PYTHON=/path/to/python.)
	$(call need,python3 -c 'import ensurepip',python3 cannot create $(VENV). Install python3-venv.)
	python3 -m venv "$(VENV)"
	"$(PYTHON)" -m pip install --quiet cmake ninja
	$(CONFIGURE) --fresh -S cmake/prerequisites -B build/prerequisites \
		-DLEANOPS_BUILD_TESTS=$(WITH_TESTS) $(CMAKE_ARGS)
	"$(PYTHON)" -m pip install "$(TORCH)" -r requirements-dev.txt
	touch "$@"

test: build
	tools/test.sh build/$(PRESET)/$(CPP_TESTS) $(ARGS)

# One CPU level, without the tests that are marked slow.
test-fast: build
	FAST=1 tools/test.sh build/$(PRESET)/$(CPP_TESTS) $(ARGS)

emulator:
	$(call need,command -v qemu-x86_64,The emulated tests need qemu-x86_64. Install qemu-user.)

# The tests left out under an emulator only give the same code more data.
EMULATED_TESTS := --gtest_brief=1 \
	--gtest_filter='-*_cuda:*Curand*:*TenThousandSteps*:*LongRows*:*OfALargerTensor*:*WholeTiles*:*MoreKeys*:*Tiled*:*ManyHeads*'

# Nehalem has no AVX, so a vector instruction that leaked into common code stops the run.
test-emulated: emulator build
	OMP_NUM_THREADS=1 qemu-x86_64 -cpu Nehalem build/$(PRESET)/$(CPP_TESTS) $(EMULATED_TESTS)

arm-tools:
	$(call need,command -v aarch64-linux-gnu-g++,The Arm tests need a cross compiler. Install g++-aarch64-linux-gnu.)
	$(call need,command -v qemu-aarch64,The Arm tests need qemu-aarch64. Install qemu-user.)

# torch's Arm wheel, with the libraries that it loads.
ARM_PACKAGES := $(abspath $(VENV))-aarch64/$(subst =,,$(TORCH))
$(ARM_PACKAGES):
	rm -rf "$@.part"
	"$(PYTHON)" -m pip install --no-compile --only-binary=:all: --target "$@.part" "$(TORCH)" \
		$(foreach glibc,2014 $(addprefix _2_,$(shell seq 17 28)),--platform manylinux$(glibc)_aarch64)
	mv "$@.part" "$@"

test-arm: arm-tools tools $(ARM_PACKAGES)
	$(call configure,arm) -DLEANOPS_WITH_CUDA=OFF -DTorch_ROOT="$(ARM_PACKAGES)/torch"
	cmake --build build/arm
	qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu build/arm/$(CPP_TESTS) $(EMULATED_TESTS) $(ARGS)

test-pip: build
	"$(PYTHON)" -m pytest tests/consumer/test_pip.py $(ARGS)

test-consumer: build
	"$(PYTHON)" -m pytest tests/consumer --ignore=tests/consumer/test_pip.py $(ARGS)

sanitize: tools
	$(call configure,sanitize)
	cmake --build build/sanitize
	UBSAN_OPTIONS=print_stacktrace=1 build/sanitize/$(CPP_TESTS) --gtest_brief=1 --gtest_filter='-*_cuda'
	@if nvidia-smi -L >/dev/null 2>&1; \
	then $(MAKE) build && tools/compute_sanitize.sh build/$(PRESET)/$(CPP_TESTS) --gtest_brief=1; \
	else echo "There is no GPU, so compute-sanitizer did not run."; test "$(LEANOPS_REQUIRE_GPU)" != 1; fi

demo: library
	"$(PYTHON)" examples/demo.py $(ARGS)

bench: library
	"$(PYTHON)" -m benchmarks $(ARGS)

bench-cpp: configure
	cmake --build build/$(PRESET) --target leanops_benchmark
	build/$(PRESET)/benchmarks/cpp/leanops_benchmark $(ARGS)

# Nearly all of clang-tidy's time goes into torch's headers, which joined sources read far fewer times.
lint: tools
	$(call configure,$(PRESET)) -B build/lint -DCMAKE_UNITY_BUILD=ON
	tools/lint.sh build/lint

format: $(ENVIRONMENT)
	tools/sources.sh h cpp cuh cu | xargs clang-format -i
	ruff check --select I --fix .
	ruff format .

clean:
	rm -rf build dist compile_commands.json python/*.egg-info $(addprefix python/leanops/,include lib share)
