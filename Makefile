PYTHON ?= python3
# A folder of public data sets, for the benchmarks that use them: docs/benchmarks.md says what it holds.
DATA ?=
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
WITH_DATA := $(if $(DATA),--data $(DATA))

.PHONY: demo lint test test-install test-gpu bench bench-faults bench-gpu

demo: .venv/demo.installed
	$(BIN)/python examples/digits.py

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests' processes outnumber the cores, so an idle OpenMP thread must sleep, not spin. They share bytecode.
test: .venv/dev.installed .venv/apart.installed
	OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-install: .venv/dev.installed
	$(BIN)/python -m pytest -m install tests/test_install.py

test-gpu: .venv/dev.installed
	$(BIN)/python -m pytest tests/gpu

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.loading
	$(BIN)/python -m benchmarks.feeding
	$(BIN)/python -m benchmarks.reading
	$(BIN)/python -m benchmarks.aupr
	$(BIN)/python -m benchmarks.server
	$(BIN)/python -m benchmarks.solvers $(WITH_DATA)
	$(BIN)/python -m benchmarks.quality
ifneq ($(DATA),)
	$(BIN)/python -m benchmarks.quality $(WITH_DATA)
	$(BIN)/python -m benchmarks.accuracy $(WITH_DATA)
	$(BIN)/python -m benchmarks.step $(WITH_DATA)
	$(BIN)/python -m benchmarks.scoring $(WITH_DATA)
endif

# It makes network namespaces, which needs root.
bench-faults: .venv/dev.installed
	$(BIN)/python -m benchmarks.faults

bench-gpu: .venv/dev.installed
	$(BIN)/python -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable . scikit-learn
	touch $@

.venv/dev.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@

# Where torchmetrics can find transformers, every process imports it. Only the test that needs it looks here.
.venv/apart.installed: | $(BIN)/python
	$(INSTALL) --upgrade --no-compile --target .venv/apart transformers
	touch $@
