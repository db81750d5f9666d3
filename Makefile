PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin
# The tests start hundreds of processes, which would each compile the code again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint pytest bench gpu kills lines skyrl

run: .venv/installed
	$(BIN)/dvc repro

# mypy takes one core, so it runs beside the tests.
test: .venv/installed-dev
	$(MAKE) --jobs 2 lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/installed-dev
	$(BIN)/python -m compileall -q reprotune stages
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# A machine that has the libraries, such as a GPU machine with no network, installs nothing and needs no DVC.
bench:
	if $(PYTHON) -c 'import benchmarks.ours, benchmarks.peer' 2>/dev/null; then $(PYTHON) -m benchmarks; \
	else $(MAKE) .venv/installed-dev && $(BIN)/python -m benchmarks; fi

# Like bench, it needs no network and no DVC where the libraries are installed. Rows start for at most 6 minutes.
gpu:
	$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "This Python finds no CUDA device.")'
	$(PYTHON) -m pytest -q -k cuda tests/test_engine.py tests/test_gpus.py tests/test_memory.py tests/test_constraints.py; tested=$$?; \
	HF_HUB_OFFLINE=1 BENCH_MODEL=random-0.5B,random-gemma3,random-qwen3.5 \
	$(PYTHON) -m benchmarks --seconds 360 grpo-long-prompt sft-shared-prefix grpo-multi-turn && exit $$tested

kills: .venv/installed-dev
	$(BIN)/pytest -m slow
	$(BIN)/python -m tests.kills 50

lines: .venv/installed
	$(BIN)/python -m tests.lines

skyrl: .venv/installed-dev .venv/skyrl/installed
	$(BIN)/pytest -s tests/skyrl/test_skyrl.py

.venv/skyrl/installed: tests/skyrl/install.sh
	tests/skyrl/install.sh .venv/skyrl
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable .
	touch $@

# Compiling every module takes a minute, and the tests import few of them.
# openenv asks for gradio, which its client does not use and which would hold tomlkit back.
.venv/installed-dev: pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint requirements.lock --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --no-deps openenv
	touch $@ .venv/installed
