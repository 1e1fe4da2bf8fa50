PYTHON ?= python3
BIN := .venv/bin
C_FILES = $(shell git ls-files '*.c' '*.h' '*.cpp' '*.hpp')

.PHONY: test demo bench lint setup native wheel clean

test: lint native
	$(BIN)/pytest -n auto

demo: native
	$(BIN)/python -m bench.demo

bench: native
	$(BIN)/python -m bench $(SUITE) $(if $(filter-out 0,$(QUICK)),--quick) \
		$(if $(JSON),--json '$(JSON)') $(if $(POOL),--pool '$(POOL)') $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@clang-format --dry-run --Werror $(C_FILES)

# As pip does for an installed copy; otherwise PYTHONDONTWRITEBYTECODE doubles every start-up.
setup: .venv/installed
	$(BIN)/python -m compileall -q bento

.venv/installed: pyproject.toml scripts/debian-packages.txt
	scripts/install-packages
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]' --config-settings=wheel.cmake=false
	touch $@

native: setup
	cmake -S . -B build -G Ninja --log-level=WARNING
	cmake --build build

wheel: setup
	$(BIN)/python -m build --wheel

clean:
	rm -rf build dist .venv
