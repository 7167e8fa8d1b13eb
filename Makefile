PYTHON ?= python3
JOBS ?= $(shell nproc)
# OFF leaves out the half that needs libtorch.
ENGINE ?= ON

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --system-certs --python $(BIN)/python --constraints constraints.txt
BUILD := CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(INSTALL) --no-deps --no-build-isolation --reinstall --editable . \
	-Cbuild-dir=build/dev -Ccmake.define.NORIA_ENGINE=$(ENGINE)
CXX_FILES = $(shell git ls-files --cached --others --exclude-standard '*.cpp' '*.h')

.PHONY: build format

.venv/ready: pyproject.toml constraints.txt scripts/system-packages.sh
	scripts/system-packages.sh build
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv; }
	$(INSTALL) --requirements pyproject.toml --group build --group dev
	touch $@

build: .venv/ready
	$(BUILD) -Ccmake.define.NORIA_TESTS=ON
	cp build/dev/bindings/*.pyi python/noria/

format: .venv/ready
	scripts/system-packages.sh lint
	clang-format-22 -i $(CXX_FILES)
	$(BIN)/ruff format --quiet
	$(BIN)/ruff check --quiet --fix
