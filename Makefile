ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif

CHECK_VERSION := import sys; sys.exit(sys.version_info < (3, 10))
PIP_INSTALL := $(BIN)/python -m pip install --prefer-binary -c constraints.txt

.PHONY: demo test lint FORCE

demo: .venv/core
	$(BIN)/python examples/demo.py

test: .venv/dev
	$(BIN)/python -m pytest -q -n 2

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A failed `venv` leaves an interpreter without pip, so every run checks the interpreter, not the existence of a file.
# `venv` does not replace existing interpreter links, which may point to another Python.
.venv/pyvenv.cfg: FORCE
	@$(BIN)/python -c "import pip; $(CHECK_VERSION)" 2>/dev/null && exit 0; \
	$(PYTHON) -c "$(CHECK_VERSION)" || { \
	    echo "PYTHON=$(PYTHON) is not Python 3.10 or newer. Select one, as in: make demo PYTHON=python3.12" >&2; \
	    exit 1; }; \
	echo "$(PYTHON) -m venv .venv"; \
	rm -f $(BIN)/python*; \
	$(PYTHON) -m venv .venv || { \
	    echo "Could not create .venv. On Debian and Ubuntu, install python3-venv. Then run make again." >&2; \
	    exit 1; }

.venv/core: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(PIP_INSTALL) -e .
	touch $@

.venv/dev: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(PIP_INSTALL) -e ".[dev]"
	touch $@ .venv/core
