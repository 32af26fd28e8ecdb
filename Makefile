PYTHON ?= python3
VENV ?= .venv
# For the private environment only. Any torch from 2.11 on will do: make test TORCH=torch==2.11.0
TORCH ?= torch==2.13.0

# One more than the two cores of a small CI machine, because many tests wait for child processes.
JOBS ?= 3

# Packages are installed without bytecode, since few of their modules are used. So Python must be free to cache it, or
# every child process of the tests would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n $(JOBS) --dist worksteal
READY := $(VENV)/.ready
DEMO := build/demo

.PHONY: run test lint test-kernels test-install wheel

run: $(READY)
	$(BIN)/autotune sweep --db $(DEMO)/tuning.db
	$(BIN)/python examples/first_matmul.py $(DEMO)/tuning.db
	$(BIN)/autotune report --db $(DEMO)/tuning.db -o reports/local

test: $(READY)
	$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The kernel tests on another Triton, laid over the environment's own: make test-kernels TRITON=triton==3.6.0
# If that is the same version, `make test` has run them.
TRITON ?= triton
test-kernels: $(READY)
	rm -rf build/triton
	$(BIN)/pip install --quiet --no-deps --no-compile --target build/triton '$(TRITON)'
	test -d $(VENV)/lib/*/site-packages/$$(basename build/triton/triton-*.dist-info) || \
		PYTHONPATH=build/triton $(PYTEST) tests/kernels -m 'not one_triton'

test-install:
	PYTHON=$(PYTHON) TORCH='$(TORCH)' .ci/install

wheel: $(READY)
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

# The tests start hundreds of processes, which would spend a quarter of their imports in the garbage collector.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' --editable '.[dev]'
	cd $(VENV)/lib/*/site-packages && echo 'import gc; gc.set_threshold(2_000_000)' > fewer_collections.pth
	touch $@
