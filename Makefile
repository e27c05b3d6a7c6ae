PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test test-slow demo bench gpu-check lint

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal -q

test-slow: $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python -m pytest -m slow

demo: $(VENV)/.has-demo
	$(BIN)/python examples/demo.py build/demo

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks

gpu-check: $(VENV)/.has-cuda $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.gpu_check --output build/gpu-results

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p suture
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A strict editable install is a tree of links, which editors and mypy can follow. A new file needs a new link.
SOURCES := $(shell find api graph passes lowering runtime -type f -not -name '*.pyc' | sort | cksum | tr ' ' -)

$(VENV)/.sources-$(SOURCES): | $(BIN)/python
	rm -f $(VENV)/.sources-*
	touch $@

$(VENV)/.has-%: pyproject.toml $(VENV)/.sources-$(SOURCES)
	$(BIN)/python -m pip install -q -e ".[$*]" --config-settings editable_mode=strict
	touch $@
