PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: quickstart test test-slow test-all lint benchmark

quickstart: $(VENV)/installed
	rm -rf runs/quickstart
	$(BIN)/asyncrl train --env CartPole-v1 --dir runs/quickstart
	$(BIN)/asyncrl evaluate runs/quickstart

test: $(VENV)/installed-dev
	$(BIN)/pytest -n 3 -m 'not slow'

test-slow: $(VENV)/installed-dev
	$(BIN)/pytest -n 3 -m slow

test-all: test test-slow

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/installed-bench
	$(BIN)/python benchmarks/versus.py
	$(BIN)/python benchmarks/overheads.py

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/installed-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@
