PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: quickstart test test-slow test-all lint benchmark gpu-check

quickstart: $(VENV)/installed
	rm -rf runs/quickstart
	$(BIN)/asyncrl train --env CartPole-v1 --dir runs/quickstart
	$(BIN)/asyncrl evaluate runs/quickstart

test: $(VENV)/installed-dev
	$(BIN)/pytest -n 3 -m 'not slow and not gpu'

test-slow: $(VENV)/installed-dev
	$(BIN)/pytest -n 3 -m 'slow and not gpu'

test-all: test test-slow

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/installed-bench
	$(BIN)/python benchmarks/versus.py
	$(BIN)/python benchmarks/overheads.py

# This installs nothing: it checks the CUDA build of torch that $(PYTHON) has. See docs/gpus.md.
gpu-check:
	$(PYTHON) -c 'import torch; print(torch.__version__, "on", torch.cuda.get_device_name())'
	$(PYTHON) -m pytest -n 8 -m gpu tests/gpu tests/algorithms/test_features.py
	$(PYTHON) benchmarks/gpu.py

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/installed-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@
