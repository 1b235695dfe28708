BIN := .venv/bin
PYTHON ?= python3
SUDO := $(if $(filter 0,$(shell id -u)),,sudo -n)

.PHONY: setup demo test test-all lint bench-search

setup: .venv/ready

# The base image is made with mmdebstrap where apt has it; the test of Ray's traffic needs the rest.
.venv/ready: pyproject.toml
	-@command -v mmdebstrap >/dev/null && command -v strace >/dev/null && command -v ip >/dev/null || \
	  { $(SUDO) apt-get update -qq; \
	    $(SUDO) apt-get install -y -qq mmdebstrap debian-archive-keyring strace iproute2 >/dev/null; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "uv>=0.13,<0.14"
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --group dev --editable .
	touch $@

demo: setup
	$(BIN)/matrix run jobs/tf-onnx.toml

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest --numprocesses 2 -m "not slow"

test-all: lint
	$(BIN)/pytest

bench-search: setup
	$(BIN)/python benchmarks/search.py
