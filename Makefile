PYTHON ?= python3
BIN := .venv/bin
# To use another environment: make test-gpu PYTEST='python3 -m pytest'
PYTEST := $(BIN)/pytest
FOR_PYTEST := $(if $(filter file,$(origin PYTEST)),.venv/.installed-dev)
# The GPU tests in these places start CUDA in pytest's own process, outside the device's lease.
UNLEASED := tests/building tests/capturing tests/export tests/prompts/test_hopper.py
# Or each of the tests' many interpreters compiles the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu lint

demo: .venv/.installed
	$(BIN)/kernelagent demo

test: $(FOR_PYTEST)
	$(PYTEST) -m 'not gpu' -n 3 --dist loadfile --no-loadscope-reorder

# The workers build side by side, and take turns on the device through its lease. A judge would take the unleased
# tests for another program, so those come after the others.
test-gpu: $(FOR_PYTEST)
	nvidia-smi -L
	cache=$$(mktemp -d); export KERNELAGENT_TEST_CACHE=$${KERNELAGENT_TEST_CACHE:-$$cache}; status=0; \
	$(PYTEST) -m gpu -n 6 --dist worksteal $(addprefix --ignore=,$(UNLEASED)) || status=1; \
	$(PYTEST) -m gpu -n 8 $(UNLEASED) || status=1; \
	rm -rf $$cache; exit $$status

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[cuda]'
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[cuda,dev,ray]'
	touch $@ .venv/.installed
