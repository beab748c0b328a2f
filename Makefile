PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
EXTRAS ?= dev,ecosystem
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile

# Each process would otherwise compile the libraries that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bytecode demo test test-slow lint bench mutate dist

demo: $(VENV)/installed-demo
	$(BIN)/python examples/demo/run_demo.py

test: bytecode
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: bytecode
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow $(ARGS)

# Each rank imports these afresh, and its sandbox would not keep what it compiled.
bytecode: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q repro_loader tests examples benchmarks

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict repro_loader pytest_plugin
	$(BIN)/lint-imports

bench: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks

mutate: $(VENV)/installed-dev
	$(BIN)/python tools/mutate.py

dist: $(VENV)/installed-dev
	$(BIN)/python -m build

# The CPU build is a twentieth of the default one. pip may know of it already; macOS has only the default.
$(VENV)/installed-torch:
	$(PYTHON) -m venv $(VENV)
	@echo "Installing torch $(TORCH)"
	@$(PIP) "torch==$(TORCH)+cpu" 2>/dev/null \
		|| $(PIP) --retries 1 --index-url https://download.pytorch.org/whl/cpu "torch==$(TORCH)" \
		|| $(PIP) "torch==$(TORCH)"
	@touch $@

$(VENV)/installed-demo: $(VENV)/installed-torch pyproject.toml
	$(PIP) --editable ".[demo]"
	@touch $@

$(VENV)/installed-dev: $(VENV)/installed-torch pyproject.toml
	$(PIP) --editable ".[$(EXTRAS)]"
	@touch $@
