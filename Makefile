# Each target sets up .venv first. To install into an environment of your own instead: make test PYTHON=python
ifeq ($(origin PYTHON),command line)
INSTALLED := install
else
PYTHON := .venv/bin/python
INSTALLED := .venv/.installed
endif
TEST_FLAGS ?= -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all lint install

demo: $(INSTALLED)
	$(PYTHON) -m logitless.bench.demo

# Each worker has one core, on which numpy's threads would wait for each other.
test test-all: export OMP_NUM_THREADS = 1

test: $(INSTALLED)
	$(PYTHON) -m pytest --quiet --quick $(TEST_FLAGS)

test-all: $(INSTALLED)
	$(PYTHON) -m pytest --quiet $(TEST_FLAGS)

lint: $(INSTALLED)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

install:
	$(PYTHON) -m pip install --quiet --editable '.[dev]'

.venv/.installed: pyproject.toml setup.cfg
	python3 -m venv .venv
	$(PYTHON) -m pip install --editable '.[dev]'
	touch $@
