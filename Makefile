PYTHON ?= python3
# Or any other module of benchmarks/, such as benchmarks.search or benchmarks.sweep.
BENCH ?= benchmarks

# One environment for the demo, which needs no PyTorch, and one for everything else.
DEMO := .venv-demo
DEV := .venv

.PHONY: demo test pytest lint bench check-install

demo: $(DEMO)/installed
	$(DEMO)/bin/python examples/digits.py

test: lint pytest

# The workers already fill the cores, so idle OpenMP threads must not spin. Each worker takes a run of
# neighbouring tests, as those share their kernels.
pytest: $(DEV)/installed
	OMP_WAIT_POLICY=PASSIVE $(DEV)/bin/python -m pytest -q -n auto --dist worksteal $(ARGS)

lint: $(DEV)/installed
	$(DEV)/bin/ruff check
	$(DEV)/bin/ruff format --check
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

bench: $(DEV)/peers-installed
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(DEV)/bin/python -m $(BENCH) $(ARGS)

check-install:
	PYTHON=$(PYTHON) scripts/check-install

$(DEMO)/installed: requirements/demo.txt pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install -q -r requirements/demo.txt -e .
	touch $@

$(DEV)/installed: requirements/demo.txt requirements/test.txt pyproject.toml
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install -q --no-compile -r requirements/test.txt -e .
	touch $@

$(DEV)/peers-installed: $(DEV)/installed requirements/bench.txt
	$(DEV)/bin/pip install -q -r requirements/bench.txt
	touch $@
