# Every target first creates $(VENV), with torch and the tools in it, unless PYTHON names an environment that exists.
#
#   make test PYTHON=python3     use this environment, and download nothing
#   make test TORCH=torch==2.16  the torch for a new $(VENV)
#   make test PRESET=cpu         a preset of CMakePresets.json
#   make demo ARGS="--steps 50"  arguments for the demo, the benchmarks or pytest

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

# $(call configure,PRESET). Ninja is chosen in the recipe, since it may have only just been installed.
configure = CMAKE_GENERATOR="$$(command -v ninja >/dev/null && echo Ninja || echo Unix Makefiles)" \
	cmake --preset $(1) -DPython_EXECUTABLE="$(PYTHON)" $(CMAKE_ARGS)
CPP_TESTS := tests/cpp/leanops_tests

.PHONY: build configure test test-emulated test-pip test-consumer sanitize demo bench lint format clean

build: configure
	cmake --build build/$(PRESET)
	cmake --install build/$(PRESET) >/dev/null

configure: $(ENVIRONMENT)
	$(call configure,$(PRESET))
	@ln -sf build/$(PRESET)/compile_commands.json .

$(VENV)/installed: requirements-dev.txt
	python3 -m venv "$(VENV)"
	"$(PYTHON)" -m pip install "$(TORCH)" -r requirements-dev.txt
	touch "$@"

test: build
	tools/test.sh build/$(PRESET)/$(CPP_TESTS) $(ARGS)

# Nehalem has no AVX, so a vector instruction that leaked into common code stops the run. The tests left out only
# give the same code more data.
test-emulated: build
	OMP_NUM_THREADS=1 qemu-x86_64 -cpu Nehalem build/$(PRESET)/$(CPP_TESTS) --gtest_brief=1 \
		--gtest_filter='-*_cuda:*TenThousandSteps*:*LongRows*:*OfALargerTensor*:*WholeTiles*:*MoreKeys*'

test-pip: build
	"$(PYTHON)" -m pytest tests/consumer/test_pip.py $(ARGS)

test-consumer: build
	"$(PYTHON)" -m pytest tests/consumer/test_cmake.py $(ARGS)

sanitize: $(ENVIRONMENT)
	$(call configure,sanitize)
	cmake --build build/sanitize
	UBSAN_OPTIONS=print_stacktrace=1 build/sanitize/$(CPP_TESTS) --gtest_brief=1
	@if nvidia-smi -L >/dev/null 2>&1; \
	then $(MAKE) build && tools/compute_sanitize.sh build/$(PRESET)/$(CPP_TESTS) --gtest_brief=1; \
	else echo "There is no GPU, so compute-sanitizer did not run."; fi

demo: build
	"$(PYTHON)" examples/demo.py $(ARGS)

bench: build
	"$(PYTHON)" -m benchmarks $(ARGS)

# Nearly all of clang-tidy's time goes into torch's headers, which joined sources read far fewer times.
lint: $(ENVIRONMENT)
	$(call configure,$(PRESET)) -B build/lint -DCMAKE_UNITY_BUILD=ON
	tools/lint.sh build/lint

format: $(ENVIRONMENT)
	tools/sources.sh h cpp cuh cu | xargs clang-format -i
	ruff check --select I --fix .
	ruff format .

clean:
	rm -rf build dist compile_commands.json python/*.egg-info $(addprefix python/leanops/,include lib share)
