PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(wildcard drivers/*.* stubs/*/*.*)

.PHONY: demo test lint simulator clean

demo: simulator
	$(BIN)/python examples/digits/classify.py

test: lint simulator
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

simulator: $(VENV)/.installed
	$(BIN)/fdhw simulator install

clean:
	rm -rf $(VENV) build dist *.egg-info fdhw/_native/[a-z]*

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/.installed
	$(BIN)/pip install --quiet --group dev
	touch $@
