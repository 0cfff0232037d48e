# Each target sets up what it needs in .venv, given only Python 3.11+ and make.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench docs

demo: .venv/.installed
	$(BIN)/graphstore demo
	$(BIN)/graphstore sweep --tag demo --dim seq=64,128,256,512 >/dev/null
	$(BIN)/graphstore derive resnet50 --as int8 --weights int8 --activations int8 --fuse
	$(BIN)/graphstore measure run mobilenet_v2 resnet50 unet bilstm vit_base bert_base --device this-machine
	$(BIN)/graphstore calibrate --device this-machine
	$(BIN)/graphstore predict mobilenet_v2 resnet50 --device this-machine --dim batch=4
	$(BIN)/graphstore report -o report.html
	@echo "Now look around in a browser: $(BIN)/graphstore explore"

# The tests start many processes, and where Python may not write bytecode each would compile the package again.
test: .venv/.group-test
	$(BIN)/python -m compileall -q graphstore
	$(BIN)/pytest -n auto --dist worksteal

lint: .venv/.group-ci
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deno lint graphstore
	$(BIN)/deno fmt --check --line-width=120 $$(find graphstore -name '*.js')

bench: .venv/.group-bench
	$(BIN)/python -m benchmarks $(ONLY)

docs: .venv/.installed
	$(BIN)/python docs/generate.py

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable ".[run]"
	touch $@

.venv/.group-%: .venv/.installed
	$(BIN)/python -m pip install --quiet --editable ".[dask,hub,pandas]" --group $*
	touch $@
