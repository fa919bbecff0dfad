PYTHON ?= python3
BIN := .venv/bin
# The tests run two at a time, which is faster with one thread each.
TEST_ENV := OMP_NUM_THREADS=1

.PHONY: demo playground test test-quick test-slow test-lowest lint docs

demo: .venv/.runtime
	$(BIN)/python examples/quickstart.py

playground: .venv/.serve
	$(BIN)/hf-icv serve $(addprefix model_cards/,pirate exclamations brevity truth medical answers) $(ARGS)

test: .venv/.dev
	$(TEST_ENV) $(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-quick: .venv/.dev
	$(TEST_ENV) $(BIN)/python -m pytest -n 2 -m "not slow and not heavy and not pretrained and not browser and not runtimes" $(ARGS)

test-slow: .venv/.dev
	$(TEST_ENV) $(BIN)/python -m pytest -n 2 --maxschedchunk 1 -m slow $(ARGS)

test-lowest: .venv-lowest/.dev
	$(TEST_ENV) .venv-lowest/bin/python -m pytest -n 2 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[serve]"
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[data,gguf,plot,serve,dev]"
	touch $@

.venv-lowest/.dev: pyproject.toml constraints-lowest.txt
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet --constraint constraints-lowest.txt --editable ".[data,gguf,plot,serve,dev]"
	touch $@

# The libraries that the benchmarks compare with. Their pins are stale, so they go in a folder of their own,
# without dependencies.
.venv-peers: | .venv/.dev
	$(BIN)/python -m pip install --quiet --no-deps --target $@ repeng==0.4.0 steering-vectors==0.12.2
