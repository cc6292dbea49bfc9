PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint pytest

demo: .venv/installed
	$(BIN)/lstmdoctor gates samples/unscaled-input.pt samples/vowels-raw.npz --out report --fail-on never

test: .venv/installed
	$(MAKE) --no-print-directory -j2 lint pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4

# Compiling every module of torch would double the time. The few that are used compile on import, once.
unexport PYTHONDONTWRITEBYTECODE
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@
