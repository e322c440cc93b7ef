PYTHON ?= python3
VENV ?= .venv
# Extra requirements for the environment, such as a pinned torch.
PINS ?=
BIN := $(VENV)/bin
DEMO_VENV ?= .venv-demo
# The interpreter of `gpu-check`, which installs nothing.
GPU_PYTHON ?= $(BIN)/python

.PHONY: setup demo test test-heavy test-without-numba test-install lint bench gpu-check study docs

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet $(PINS) --editable ".[dev]"
	touch $@

$(DEMO_VENV)/installed: pyproject.toml
	@echo "Installing PyTorch, Lightning and scikit-learn into $(DEMO_VENV). This happens once, and can take a few minutes."
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/python -m pip install $(PINS) --editable ".[demo]"
	touch $@

demo: $(DEMO_VENV)/installed
	@echo "Training a digit classifier on two CPU processes, until P-CCC stops rising."
	$(DEMO_VENV)/bin/python examples/digits.py fit --config configs/ddp_cpu.yaml --config configs/early_stopping.yaml

test: setup
	$(BIN)/python -m pytest -q -n 2

test-heavy: setup
	$(BIN)/python -m pytest -q -n 2 -m "(heavy or program) and not install"

test-without-numba: setup
	TORCH_PCCC_TEST_WITHOUT_NUMBA=1 $(BIN)/python -m pytest -q -n 2 -m "not program and not install and not heavy"

test-install: setup
	$(BIN)/python -m pytest -q -m install

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

bench: setup
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/run.py $(ARGS)

gpu-check:
	$(GPU_PYTHON) -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no CUDA device.'"
	$(GPU_PYTHON) -m pytest -q -n 8 tests/kernels/test_cuda.py
	$(GPU_PYTHON) benchmarks/run.py --device cuda --out runs/gpu $(ARGS)

study: setup
	$(BIN)/python examples/study/run.py --out runs/study
	cp runs/study/*.png docs/study/
	$(BIN)/python docs/splice.py runs/study
	$(BIN)/python examples/breast_cancer.py --out docs/charts

docs: setup
	$(BIN)/mkdocs build --strict
