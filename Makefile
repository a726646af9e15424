PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-gpu lint bench bench-gpu

demo: .venv/demo.installed
	$(BIN)/python examples/digits.py

test: .venv/dev.installed
	$(BIN)/python -m pytest

test-gpu: .venv/dev.installed
	$(BIN)/python -m pytest tests/gpu

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.loading
	$(BIN)/python -m benchmarks.aupr
	$(BIN)/python -m benchmarks.kills
	$(BIN)/python -m benchmarks.quality
	$(BIN)/python -m benchmarks.solvers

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
