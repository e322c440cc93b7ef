PYTHON ?= python3
VENV ?= .venv
# Extra requirements for the environment, such as a pinned torch.
PINS ?=
BIN := $(VENV)/bin

.PHONY: setup demo test test-without-numba test-install lint bench study docs

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet $(PINS) --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/python examples/digits.py fit --config configs/ddp_cpu.yaml --config configs/early_stopping.yaml

test: setup
	$(BIN)/python -m pytest -q -n 2

test-without-numba: setup
	TORCH_PCCC_TEST_WITHOUT_NUMBA=1 $(BIN)/python -m pytest -q -n 2 -m "not program and not install"

test-install: setup
	$(BIN)/python -m pytest -q -m install

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

bench: setup
	$(BIN)/python -m pip install --quiet --no-deps -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/run.py $(ARGS)

study: setup
	$(BIN)/python examples/study/run.py --out runs/study
	cp runs/study/*.png docs/study/
	$(BIN)/python docs/splice.py runs/study
	$(BIN)/python examples/breast_cancer.py --out docs/charts

docs: setup
	$(BIN)/mkdocs build --strict
