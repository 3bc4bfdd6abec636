PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PACKAGES := cli cluster workers kernels configs

.PHONY: install serve test lint

install: $(VENV)/installed

serve: install
	exec $(BIN)/outrider serve $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

# mypy and import-linter do not follow pyproject's package-dir, so they get a tree of links.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint/outrider && mkdir -p build/lint/outrider
	ln -s $(abspath $(PACKAGES)) build/lint/outrider/
	cd build/lint && $(BIN)/mypy --config-file ../../pyproject.toml -p outrider
	cd build/lint && $(BIN)/lint-imports --config ../../pyproject.toml --no-cache

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install torch==2.13.0
	$(BIN)/pip install -e '.[dev]'
	touch $@
