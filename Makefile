# Everything is installed into .venv. PYTHON picks the interpreter and TORCH the torch release.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet
SOURCES = setup.cfg setup.py memprof/sources/_cpu_counter.c

.PHONY: demo test lint versions benchmark

demo: $(VENV)/.demo
	$(BIN)/memprof demo

test: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest -n 2 --dist loadfile $(TESTS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	scripts/typecheck $(BIN)/python

versions:
	scripts/test-versions

benchmark: $(VENV)/.demo
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/long_run.py
	$(BIN)/python benchmarks/report_scale.py

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade pip setuptools wheel
	$(PIP) "$(TORCH)"
	touch $@

$(VENV)/.demo: $(VENV)/.torch $(SOURCES)
	$(PIP) --editable ".[transformers]"
	touch $@

$(VENV)/.test: $(VENV)/.torch $(SOURCES)
	$(PIP) --editable ".[test,lint]"
	touch $@
