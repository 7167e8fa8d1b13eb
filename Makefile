PYTHON ?= python3
JOBS ?= $(shell nproc)
# OFF leaves out the half that needs libtorch.
ENGINE ?= ON

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --system-certs --python $(BIN)/python --constraints constraints.txt
CXX_FILES = $(shell git ls-files --cached --others --exclude-standard '*.cpp' '*.h')

# $(1) is ON to build the C++ tests too.
define build
	@echo "Building. The first build takes about six minutes on two cores."
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(INSTALL) --no-deps --no-build-isolation --reinstall --editable . \
		-Cbuild-dir=build/dev -Ccmake.define.NORIA_ENGINE=$(ENGINE) -Ccmake.define.NORIA_TESTS=$(1)
	cp build/dev/bindings/*.pyi python/noria/
endef

.PHONY: demo test chaos install build lint format sanitize fuzz bench bench-train bench-delta bench-sync

demo: install
	@# An earlier quick start is kept under a numbered name.
	@test ! -e runs/quickstart || mv --backup=numbered --no-target-directory runs/quickstart runs/quickstart-earlier
	$(BIN)/noria train examples/quickstart/run.toml

test: build
	-scripts/seaweedfs.sh
	ctest --test-dir build/dev --output-on-failure --parallel $(JOBS)
	$(BIN)/pytest

chaos: install
	scripts/seaweedfs.sh
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python tests/python/chaos.py

install: .venv/ready
	$(call build,OFF)

build: .venv/ready
	$(call build,ON)

.venv/ready: pyproject.toml constraints.txt scripts/system-packages.sh
	scripts/system-packages.sh build
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv; }
	$(INSTALL) --compile-bytecode --requirements pyproject.toml --group build --group dev
	touch $@

lint: build
	scripts/system-packages.sh lint
	clang-format-22 --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 clang-tidy-22 --quiet -p build/dev

format: .venv/ready
	scripts/system-packages.sh lint
	clang-format-22 -i $(CXX_FILES)
	$(BIN)/ruff check --quiet --fix-only
	$(BIN)/ruff format --quiet

sanitize: sanitize-address,undefined sanitize-thread

sanitize-%:
	scripts/system-packages.sh build
	cmake -B build/$@ -G Ninja -DNORIA_ENGINE=OFF -DNORIA_PYTHON=OFF -DNORIA_TESTS=ON -DNORIA_SANITIZE=$*
	cmake --build build/$@ --parallel $(JOBS)
	ctest --test-dir build/$@ --output-on-failure --parallel $(JOBS)

fuzz:
	scripts/system-packages.sh build
	scripts/system-packages.sh fuzz
	JOBS=$(JOBS) fuzz/run.sh

bench: bench-train bench-delta

bench-train: install
	$(BIN)/python benchmarks/train_vs_trl.py

bench-sync: install
	scripts/seaweedfs.sh
	$(BIN)/python benchmarks/sync_latency.py

RATES := 1e-6 3e-6 1e-5
bench-delta: $(RATES:%=build/bench/%/model) | install
	$(BIN)/python benchmarks/delta.py $(foreach rate,$(RATES),--run $(rate)=build/bench/$(rate)/bucket) \
		--json build/delta.json

# Real steps for the codec to encode.
build/bench/%/model: | install
	rm -rf $(@D)
	$(BIN)/noria train examples/quickstart/full.toml --set output_dir=$(@D) --set learning_rate=$* \
		--set max_steps=40 --set eval_dataset=
