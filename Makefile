# Each target first installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install

.PHONY: demo test lint docs figures benchmark quality reproduce

demo: $(VENV)/.with-cluster
	$(BIN)/facet-dask demo -o output/demo.h5ad --report output/demo.html

test: $(VENV)/.with-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.with-docs
	$(BIN)/sphinx-build --fail-on-warning --quiet docs docs/_build

figures: $(VENV)/.with-benchmarks
	$(BIN)/python pipelines/guide.py

benchmark: $(VENV)/.with-benchmarks
	$(BIN)/python pipelines/benchmarks/run.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python pipelines/benchmarks/studies.py)
	$(if $(ARGS),,$(BIN)/python pipelines/benchmarks/limits.py)

quality: $(VENV)/.with-benchmarks
	$(BIN)/python pipelines/quality/run.py $(ARGS)

reproduce: $(VENV)/.with-reproductions
	$(BIN)/python pipelines/reproductions/run.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --quiet --editable ".[$*]"
	touch $@
