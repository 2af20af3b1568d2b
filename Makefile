# Each target sets up what it needs in .venv.
PYTHON ?= python3
MODEL ?= distilbert/distilgpt2
ARGS ?=

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
PYTEST := --numprocesses=auto --maxprocesses=4 --dist=loadfile
# One thread for each worker, or they spin against each other. Tests of threading set their own.
# Many tests start a process, so bytecode is cached at first use, instead of all at installation.
TEST_ENV := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=
REQUIREMENTS := pyproject.toml constraints.txt

.PHONY: run test test-oldest test-newest lint bench gpu

run: .venv/installed-run
	$(BIN)/nonlin accelerate "$(MODEL)" $(ARGS)

test: lint
	$(TEST_ENV) $(BIN)/pytest $(PYTEST) $(ARGS)

# Each has an environment of its own, made anew, so that pip picks the libraries that suit its torch.
test-oldest: TORCH := torch==2.11.*
test-newest: TORCH := torch
test-oldest test-newest: | $(BIN)/python
	$(BIN)/python -m venv --clear .venv/$@
	.venv/$@/bin/python -m pip install "$(TORCH)" --editable ".[dev]"
	$(TEST_ENV) .venv/$@/bin/pytest $(PYTEST) $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

bench: .venv/installed-run
	$(BIN)/nonlin bench $(ARGS)

# With the machine's own Python and packages, since its torch has to match its GPU.
gpu:
	$(PYTHON) tools/gpu.py $(ARGS)

# The version that all the tests' libraries have builds for, if it is installed.
$(BIN)/python: PYTHON := $(or $(shell command -v python$$(cat .python-version)),$(PYTHON))
$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-run: $(REQUIREMENTS) | $(BIN)/python
	$(INSTALL) --editable ".[transformers]"
	touch $@

.venv/installed-dev: $(REQUIREMENTS) | $(BIN)/python
	$(INSTALL) --no-compile --editable ".[dev]"
	touch $@ .venv/installed-run
