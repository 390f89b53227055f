PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test sweep bench

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev,executorch]"
	touch $@

demo: .venv/installed
	$(BIN)/pippin convert HuggingFaceTB/SmolLM2-135M-Instruct -o smol.mlpackage
	$(BIN)/pippin generate smol.mlpackage "What is the capital of France?"

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

sweep: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m sweep

bench: .venv/installed
	$(BIN)/pip install --quiet --pre --upgrade --no-deps --target .venv/peer coremltools
	$(BIN)/python -m benchmarks --peer .venv/peer
