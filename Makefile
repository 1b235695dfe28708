BIN := .venv/bin
PYTHON ?= python3
SUDO := $(if $(filter 0,$(shell id -u)),,sudo -n)
DEBIAN := mmdebstrap debian-archive-keyring strace iproute2 chromium mesa-vulkan-drivers libvulkan1

.PHONY: setup demo test test-all lint bench bench-search

setup: .venv/ready

# The base image is made with mmdebstrap where apt has it; the tests need the rest.
.venv/ready: pyproject.toml
	-@dpkg -s $(DEBIAN) >/dev/null 2>&1 || { $(SUDO) apt-get update -qq; \
	    $(SUDO) apt-get install -y -qq --no-install-recommends $(DEBIAN) >/dev/null; }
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
	$(BIN)/lint-imports --no-cache --no-logo

test: lint
	$(BIN)/pytest --numprocesses 3 --dist loadgroup -m "not slow"

test-all: lint
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

bench: setup
	$(BIN)/uv pip install --quiet --python $(BIN)/python --group bench
	$(BIN)/python -m benchmarks.speed $(ONLY)

bench-search: setup
	$(BIN)/python -m benchmarks.search
	$(BIN)/python benchmarks/metrics.py
