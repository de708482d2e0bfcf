PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test docs

demo: $(VENV)/.has-package
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/.has-dev
	$(VENV)/bin/python -m pytest -n 2 --dist loadfile -m "not slow"

docs: $(VENV)/.has-dev
	$(VENV)/bin/python -m mkdocs build --strict

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-package: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.has-dev: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.has-package
