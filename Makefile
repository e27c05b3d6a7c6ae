PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test test-slow demo bench gpu-check lint

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -q

test-slow: $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python -m pytest -m slow

demo: $(VENV)/.has-demo
	$(BIN)/python examples/demo.py build/demo

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks

gpu-check: $(VENV)/.has-cuda $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.gpu_check --output build/gpu-results

# mypy and import-linter cannot follow an editable install's mapping of folders, so they get a real one.
lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lib build/installed
	$(BIN)/python -m pip install -q --no-deps --target build/installed .
	cd build/installed && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml -p suture
	cd build/installed && PYTHONPATH=. $(abspath $(BIN))/lint-imports --no-cache ../../pyproject.toml

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
