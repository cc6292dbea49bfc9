PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install

.PHONY: demo lint test

demo: .venv/installed
	$(BIN)/lstmdoctor gates samples/unscaled-input.pt samples/vowels-raw.npz --out report --fail-on never

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --quiet --editable ".[dev]"
	touch $@
