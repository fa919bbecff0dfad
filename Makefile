PYTHON ?= python3
BIN := .venv/bin
# The tests run two at a time, which is faster with one thread each.
TEST_ENV := OMP_NUM_THREADS=1

.PHONY: demo test lint

demo: .venv/.runtime
	$(BIN)/python examples/quickstart.py

test: .venv/.dev
	$(TEST_ENV) $(BIN)/python -m pytest -n 2 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
