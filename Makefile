# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NATIVE := $(shell find csrc -name '*.h' -o -name '*.cpp')
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*/CMakeLists.txt) $(NATIVE) \
	$(shell find src -name __init__.py)

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France, and what is it known for?

.PHONY: demo test lint format bench clean

demo: $(VENV)/.installed
	$(BIN)/nybble generate "$(MODEL)" "$(PROMPT)" --device cpu --max-new-tokens 64

test: lint
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

bench: $(VENV)/.tools
	for script in four_bit blockwise int8 generate; do $(BIN)/python benchmarks/$$script.py || exit; done

clean:
	rm -rf $(VENV) build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) constraints.txt | $(BIN)/python
	$(PIP) --editable ".[hf]"
	touch $@

$(VENV)/.tools: requirements-dev.txt constraints.txt | $(VENV)/.installed
	$(PIP) --requirement requirements-dev.txt
	touch $@
