# Each target sets up what it needs in .venv.
PYTHON ?= python3
MODEL ?= distilbert/distilgpt2
ARGS ?=

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
REQUIREMENTS := pyproject.toml constraints.txt

.PHONY: run test lint bench gpu

run: .venv/installed-run
	$(BIN)/nonlin accelerate "$(MODEL)" $(ARGS)

# One thread for each worker, or they spin against each other. Tests of threading set their own.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

bench: .venv/installed-run
	$(BIN)/nonlin bench $(ARGS)

# With the machine's own Python and packages, since its torch has to match its GPU.
gpu:
	$(PYTHON) tools/gpu.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-run: $(REQUIREMENTS) | $(BIN)/python
	$(INSTALL) --editable ".[transformers]"
	touch $@

# timm brings PyPI's torchvision. Beside a CPU-only torch it cannot be imported, and its mere
# presence then breaks transformers. The tests do without it.
.venv/installed-dev: $(REQUIREMENTS) | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	$(BIN)/python -c "import torchvision" 2>/dev/null || $(BIN)/python -m pip uninstall --yes torchvision
	touch $@ .venv/installed-run
