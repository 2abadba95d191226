PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard src/burnish/model/kernel/csrc/*)

.PHONY: demo test lint benchmark gpu rehearse test-oldest

# Every demo gets a folder of its own: runs/demo, then runs/demo-2, and so on.
demo: $(VENV)/.core
	@out=runs/demo; n=1; while [ -e $$out ]; do n=$$((n + 1)); out=runs/demo-$$n; done; \
	$(BIN)/burnish run recipes/demo.toml --out $$out $(FLAGS)

test: $(VENV)/.dev
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal -m 'not rehearsal' $(FLAGS)

# The oldest transformers that pyproject.toml allows, in front of the pinned one.
# The pinned hub client registers a pytest plugin that the older one lacks.
test-oldest: $(VENV)/.dev
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/oldest 'transformers==5.17.0' 'huggingface-hub<2'
	PYTHONPATH=$(abspath $(VENV)/oldest) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTEST_PLUGINS=xdist.plugin $(MAKE) test

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.dev
	$(BIN)/python benchmarks/compare.py $(FLAGS)

# Checks and times the GPU path on this machine's GPU, and writes gpu-report.json.
gpu: $(VENV)/.dev
	$(BIN)/python benchmarks/gpu.py $(FLAGS)

# Every stage of that which a CPU can stand in for, and the checks that need no GPU.
rehearse: $(VENV)/.dev
	$(BIN)/python benchmarks/gpu.py --rehearse $(FLAGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing burnish into $(VENV)"
	$(PIP) --editable .
	@touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing burnish and its development tools into $(VENV)"
	$(PIP) --editable '.[dev]'
	@touch $@ $(VENV)/.core
