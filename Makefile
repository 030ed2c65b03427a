PYTHON ?= python3
BIN := .venv/bin
# Packages are compiled on first use, which saves time only if that is kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test

demo: .venv/demo-ready
	$(BIN)/feint demo

test: .venv/test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

.venv/demo-ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile -e .
	touch $@

.venv/test-ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile -e ".[test]"
	touch $@
