PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint docs

demo: .venv/installed
	$(BIN)/python -m jaxllama.train --config=configs/tiny.py

test: lint
	$(BIN)/pytest -m "not slow" --numprocesses=2 --dist=loadfile

test-all: .venv/installed-dev
	$(BIN)/pytest -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	.ci/shellcheck .ci/run .ci/shellcheck launch/*.sbatch

docs: .venv/installed-dev
	$(BIN)/python -m jaxllama.config.reference > docs/config.md
	$(BIN)/python benchmarks/chart.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "jaxllama needs Python 3.11 or newer: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed
