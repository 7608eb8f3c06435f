# Every target makes the virtual environment and builds the kernels if they are missing or stale.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
# The tests start Python many times.
unexport PYTHONDONTWRITEBYTECODE

# The workers fill the cores, so the idle threads of NumPy and PyTorch must not spin.
PYTEST = OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive python -m pytest -n 2
# Small shares, so that the workers end together.
FAST_TESTS = $(PYTEST) --maxschedchunk 40 -m "not slow"

BUILD_TOOLS = "setuptools>=77" cmake ninja pybind11
NATIVE_SOURCES = $(shell find csrc tests bench -name '*.cpp' -o -name '*.h' -o -name '*.cu*')

.PHONY: build demo test test-slow test-oldest test-versions test-suites bench lint format

build: $(VENV)/.base
	python setup.py --quiet build_ext --inplace

demo: build $(VENV)/.demo
	python examples/digits.py

test: build $(VENV)/.test
	$(FAST_TESTS)

# Needs Clang, an aarch64 cross-compiler and qemu-user. .ci/run shows how to get them.
test-slow: build $(VENV)/.test $(VENV)/.models
	$(PYTEST) --dist loadgroup -m slow

# The oldest MindSpore that is supported, on the fallback and the best CPU backend.
test-oldest:
	$(MAKE) test-suites VENV=.venv-oldest MINDSPORE="mindspore==2.7.*"

# The same at both ends of the supported Pythons, which must be on PATH.
test-versions:
	$(MAKE) test-suites VENV=.venv-3.9 PYTHON=python3.9 MINDSPORE="mindspore==2.7.*"
	$(MAKE) test-suites VENV=.venv-3.12 PYTHON=python3.12 MINDSPORE="mindspore==2.10.*"

# test_huge.py calls the kernels without MindSpore.
test-suites: build $(VENV)/.test
	python -c "import mindspore; print('MindSpore', mindspore.__version__)"
	$(FAST_TESTS) --one-cpu-backend tests/ops tests/nn tests/fusion tests/train \
		tests/benchmark/test_compare.py tests/benchmark/test_profile.py \
		--ignore tests/ops/test_huge.py $(PYTEST_OPTIONS)

bench: build $(VENV)/.test
	mindspore-fused bench --against stock pytorch --json build/bench.json $(BENCH_OPTIONS)

lint: $(VENV)/.lint
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(VENV)/.lint
	ruff format .
	clang-format -i $(NATIVE_SOURCES)

$(VENV)/.base: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet $(BUILD_TOOLS) $(MINDSPORE:%="%")
	$(VENV)/bin/pip install --quiet --no-build-isolation --editable .
	touch $@

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: $(VENV)/.base
	$(VENV)/bin/pip install --quiet --no-build-isolation --editable ".[$*]"
	touch $@
