# Every target sets up what it needs in .venv. `make help` lists them.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# One thread for each test process: they already fill the cores.
PARALLEL := --dist worksteal --numprocesses auto --maxprocesses 4
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PARALLEL)
# Environments of their own, for the ends of the supported ranges. pip cannot resolve to the lowest versions.
VERSIONS ?= .venv/versions
UV := $(VERSIONS)/uv/bin/uv --quiet
quick_tests_in = OMP_NUM_THREADS=1 NUMBA_CACHE_DIR=$(abspath $1)/kernels $1/bin/python -m pytest $(PARALLEL) \
	-m "not slow and not gpu"
# The tests start hundreds of processes, and none should compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-slow test-gpu test-oldest test-newest lint docs bench live services services-stop

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

demo: .venv/core ## Batch and then online training on the synthetic stream
	$(BIN)/monolith-torch train data=synthetic schedule=replay run_dir=runs/demo overwrite=true

test: .venv/dev ## The tests that need only Python
	$(PYTEST) -m "not slow and not gpu"

test-slow: .venv/java ## HDFS, Spark, Flink, the long fault runs, and the kernels with bounds checks
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=.venv/checked-kernels $(PYTEST) -m "not slow" \
		tests/kernels tests/table tests/optim tests/features tests/past
	@# These often wait on a service, so a third process has room even on two cores.
	$(PYTEST) -m "slow and not gpu" --numprocesses 3

test-gpu: .venv/dev ## The tests that need a CUDA GPU. Where there is none, they are skipped
	$(BIN)/python -m pytest -m gpu

test-oldest: $(VERSIONS)/oldest/ready ## The quick tests on the lowest versions that pyproject.toml allows
	@# The onnx extra needs a later torch.
	$(call quick_tests_in,$(VERSIONS)/oldest) --ignore tests/export/test_onnx.py

test-newest: $(VERSIONS)/newest/ready ## The same on the newest versions, without TorchRec, which lags behind torch
	$(call quick_tests_in,$(VERSIONS)/newest) --ignore tests/nn/test_torchrec.py \
		-k "not torchrec and not migrating and not the_pinned_ones"

lint: .venv/dev ## ruff, mypy and the import layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev ## Build the manual and the API reference
	$(BIN)/mkdocs build --strict

bench: .venv/bench ## Measure speed against the peers, and rewrite docs/performance.md
	$(BIN)/python -m scripts.benchmarks.speed

live: .venv/dev ## The whole loop on this machine, until Ctrl-C
	$(BIN)/monolith-torch live

services: .venv/dev ## Start Apache Kafka, HDFS and S3 on loopback
	$(BIN)/python -m scripts.services start

services-stop: .venv/dev ## Stop them
	$(BIN)/python -m scripts.services stop

.venv/core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/dev: .venv/core
	$(PIP) --editable '.[dev,onnx]'
	$(BIN)/python scripts/install_torchrec.py --constraint constraints.txt
	touch $@

.venv/bench: .venv/dev
	$(PIP) --editable '.[bench]'
	touch $@

.venv/java: .venv/dev
	$(PIP) --editable '.[spark]'
	$(BIN)/python -m scripts.services.install
	touch $@

$(VERSIONS)/uv/bin/uv:
	$(PYTHON) -m venv $(VERSIONS)/uv
	$(VERSIONS)/uv/bin/python -m pip install --quiet uv

$(VERSIONS)/oldest/ready: pyproject.toml $(VERSIONS)/uv/bin/uv
	$(PYTHON) -m venv --clear $(@D)
	$(UV) pip compile --python $(@D) pyproject.toml $(addprefix --extra ,registry delta hdfs s3 serve live search) \
		--resolution lowest-direct --no-deps --output-file $(@D)/floors.txt
	$(UV) pip install --python $(@D) --constraint $(@D)/floors.txt --editable '.[dev]'
	$(@D)/bin/python scripts/install_torchrec.py --constraint $(@D)/floors.txt
	touch $@

$(VERSIONS)/newest/ready: pyproject.toml $(VERSIONS)/uv/bin/uv
	$(PYTHON) -m venv --clear $(@D)
	$(UV) pip install --python $(@D) --editable '.[dev,onnx]'
	touch $@
