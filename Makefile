PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml setup.py $(wildcard csrc/*)

.PHONY: demo test lint wheel asan bench gpu-report

demo: .venv/installed
	$(BIN)/rffm pretrain --config mini --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror csrc/* bench/mock_cuda/*.[ch]

wheel: .venv/installed-dev
	.ci/wheel

# The C++ under AddressSanitizer, at this processor's instruction set and at each lower one.
asan: .venv/installed-dev
	CXXFLAGS=-fsanitize=address CFLAGS=-fsanitize=address LDFLAGS=-fsanitize=address \
		$(BIN)/python setup.py --quiet build --force --build-base build/asan --build-lib build/asan/lib
	for lower in "" ATEN_CPU_CAPABILITY=avx2 ATEN_CPU_CAPABILITY=default; do \
		env $$lower ASAN_OPTIONS=detect_leaks=0 \
			LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
			$(BIN)/pytest -q -s -o pythonpath="build/asan/lib ." tests/kernels -k "cpu and not opcheck" || exit; \
	done

bench: .venv/installed-dev
	$(BIN)/pytest bench/micro -k 'float32 or cuda'
	$(BIN)/python -m bench.ops
	$(BIN)/python -m bench.step

# It installs nothing, so it also runs where there is no network: on .venv if that exists, and else on $(PYTHON).
gpu-report:
	PYTHONPATH=.:kernels:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON)) -m bench.report $(SECTIONS) \
		$(if $(RESULTS),--out $(RESULTS)) $(if $(DATA),--data $(DATA))

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-dev: $(SOURCES) | $(BIN)/pip
	RFFM_CPP=all $(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@ .venv/installed
