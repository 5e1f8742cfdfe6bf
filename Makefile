PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml setup.py $(wildcard csrc/*)

.PHONY: demo test lint bench gpu-report

demo: .venv/installed
	$(BIN)/rffm pretrain --config mini --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror csrc/*

bench: .venv/installed-dev
	$(BIN)/python -m bench.ops
	$(BIN)/python -m bench.step

# It installs nothing, so it also runs where there is no network: on .venv if that exists, and else on $(PYTHON).
gpu-report:
	PYTHONPATH=.:kernels:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON)) -m bench.report $(SECTIONS) $(if $(RESULTS),--out $(RESULTS))

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-dev: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@ .venv/installed
