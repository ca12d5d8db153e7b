PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMMA := ,

.PHONY: install demo test lint docs test-pretrained test-install accelerator-check

install: $(VENV)/.has-demo

demo: $(VENV)/.has-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict

test-install:
	tests/install.sh $(PYTHON)

# In the environment that is active, so that it needs no network. That needs the `test` extra.
accelerator-check:
	$(PYTHON) benchmarks/accelerator_check.py $(OPTIONS)

# In an environment of its own, because transformers holds back some of our dependencies.
test-pretrained:
	$(MAKE) VENV=$(VENV)-oracles $(VENV)-oracles/.has-oracles
	$(VENV)-oracles/bin/pytest -m pretrained

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stem names one extra, or several joined by commas.
$(VENV)/.has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $(addprefix $(VENV)/.has-,$(subst $(COMMA), ,$*))
