PYTHON ?= python3
BIN := .venv/bin
FLOORS ?= .venv/floors
EXTRAS := boosting hub onnx ray skops
LOWEST := --resolution lowest-direct -r pyproject.toml $(EXTRAS:%=--extra %)
UV_INSTALL = $(FLOORS)/bin/uv pip install -q --python $(FLOORS)
# Packages are compiled on first use, which saves time only if that is kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test floors

demo: .venv/demo-ready
	$(BIN)/feint demo

test: .venv/test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

# The tests, with each dependency at the lowest version that pyproject.toml allows.
# transformers brings typer-slim, which writes a newer typer over the one to be tested.
floors:
	$(PYTHON) -m venv --clear $(FLOORS)
	$(FLOORS)/bin/python -m pip install -q uv
	$(UV_INSTALL) $(LOWEST)
	$(UV_INSTALL) $(LOWEST) --reinstall-package typer
	$(UV_INSTALL) -e ".[test]"
	$(FLOORS)/bin/pytest -q -n 2

.venv/demo-ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile -e .
	touch $@

.venv/test-ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile -e ".[test]"
	touch $@
