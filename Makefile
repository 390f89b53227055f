PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test sweep wild bench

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

# Other people's models, in an environment of their own, which has torchvision's release of torch.
.venv-wild/installed: pyproject.toml tests/wild/requirements.txt tests/wild/requirements-bare.txt
	$(PYTHON) -m venv .venv-wild
	.venv-wild/bin/pip install --quiet -r tests/wild/requirements.txt -e ".[dev]"
	.venv-wild/bin/pip install --quiet --no-deps -r tests/wild/requirements-bare.txt
	touch $@

WILD := OMP_NUM_THREADS=1 HF_HUB_DISABLE_TELEMETRY=1 .venv-wild/bin/pytest -n 2 --dist worksteal

wild: .venv-wild/installed
	$(WILD) -m wild tests/wild
	$(WILD) -m "not wild" -k "timm or detr or detect or torchvision or torchaudio or ultralytics"

bench: .venv/installed
	$(BIN)/pip install --quiet --pre --upgrade --no-deps --target .venv/peer coremltools
	$(BIN)/python -m benchmarks --peer .venv/peer
