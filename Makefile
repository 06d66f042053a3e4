# Each target first sets up what it needs, in .venv.
PYTHON ?= python3
BUDGET ?= 30s
BIN := .venv/bin
DEMO := build/demo
MODEL ?= $(DEMO)/network.onnx

.PHONY: demo test lint bench

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[dev]'
	touch $@

# OpenVINO is installed without its one other dependency, which sends telemetry.
.venv/installed-peers: .venv/installed
	$(BIN)/pip install --quiet torch==2.13.0 transformers onnxscript sympy
	$(BIN)/pip install --quiet --no-deps openvino
	touch $@

demo: .venv/installed
	mkdir -p $(DEMO)
	$(BIN)/python -m benchmarks.demo $(DEMO)/network.onnx "$(MODEL)" $(DEMO)/inputs.npz
	$(BIN)/tilewright tune "$(MODEL)" --budget $(BUDGET) --database $(DEMO)/tuning.db -o $(DEMO)/model.twm
	$(BIN)/tilewright run $(DEMO)/model.twm --inputs $(DEMO)/inputs.npz -o $(DEMO)/outputs.npz
	$(BIN)/tilewright bench $(DEMO)/model.twm --inputs $(DEMO)/inputs.npz --profile

test: .venv/installed
	$(BIN)/pytest -q -n auto

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-peers
	$(BIN)/python -m benchmarks $(ARGS)
