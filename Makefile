PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
LOWEST_VENV ?= .venv-lowest
LOWEST_SLOW_TESTS = tests/algorithms/test_ppo.py tests/cli/test_commands.py \
	tests/deploy/test_export.py tests/envs/test_conventions.py tests/storage/test_formats.py \
	tests/training/test_statistics.py tests/training/test_trackers.py

.PHONY: quickstart test test-slow test-all test-lowest lint benchmark gpu-check

quickstart: $(VENV)/installed
	rm -rf runs/quickstart
	$(BIN)/asyncrl train --env CartPole-v1 --dir runs/quickstart
	$(BIN)/asyncrl evaluate runs/quickstart

test: $(VENV)/installed-dev
	$(BIN)/pytest -n 3 -m 'not slow and not gpu'

test-slow: $(VENV)/installed-dev
	$(BIN)/pytest -n 3 -m 'slow and not gpu'

test-all: test test-slow

# The oldest release of each dependency that pyproject.toml admits. It needs Python 3.11, and on
# Linux downloads several GB for torch. The slow tests are those that lean most on a dependency.
test-lowest: $(LOWEST_VENV)/installed-lowest
	$(LOWEST_VENV)/bin/pytest -n 3 -m 'not slow and not gpu'
	$(LOWEST_VENV)/bin/pytest -n 3 -m 'slow and not gpu' $(LOWEST_SLOW_TESTS)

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

$(LOWEST_VENV)/installed-lowest: pyproject.toml constraints-lowest.txt
	test -x $(LOWEST_VENV)/bin/pip || $(PYTHON) -m venv $(LOWEST_VENV)
	$(LOWEST_VENV)/bin/pip install --quiet -c constraints-lowest.txt -e '.[test]'
	touch $@
