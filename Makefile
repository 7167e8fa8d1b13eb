PYTHON ?= python3
JOBS ?= $(shell nproc)
# Tests often wait for their servers. Each process takes up to 3 GB.
TEST_JOBS ?= 3
# OFF leaves out the half that needs libtorch.
ENGINE ?= ON
# The environment whose Python and torch `make wheel` builds for.
WHEEL_ENV ?= .venv

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --system-certs --python $(BIN)/python --constraints constraints.txt
CXX_FILES = $(shell git ls-files --cached --others --exclude-standard '*.cpp' '*.h' '*.cu' '*.cuh')

# $(1) is ON to build the C++ tests too.
define build
	@echo "Building. The first build takes about four minutes on two cores."
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(INSTALL) --no-deps --no-build-isolation --reinstall --editable . \
		-Cbuild-dir=build/dev -Ccmake.define.NORIA_ENGINE=$(ENGINE) -Ccmake.define.NORIA_TESTS=$(1)
	cp build/dev/bindings/*.pyi python/noria/
endef

# Builds for the environment $(1), into the folder $(2).
define wheel
	$(INSTALL) --quiet --group wheel
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/python scripts/build_wheel.py $(1)/bin/python $(2)
endef

.PHONY: demo test chaos interop package-test launch-test install build lint check-style format sanitize fuzz
.PHONY: bench bench-all bench-serve bench-memory bench-gpu bench-train bench-learners bench-delta bench-sync bench-router bench-doctor

demo: install
	@# An earlier quick start is kept under a numbered name.
	@test ! -e runs/quickstart || mv --backup=numbered --no-target-directory runs/quickstart runs/quickstart-earlier
	$(BIN)/noria train examples/quickstart/run.toml

test: build
	-scripts/seaweedfs.sh
	ctest --test-dir build/dev --output-on-failure --parallel $(JOBS)
	$(BIN)/pytest --numprocesses $(TEST_JOBS) --dist loadfile

KILLS ?= 200
chaos: build
	scripts/seaweedfs.sh
	NORIA_SCHEDULES=100000 build/dev/sync_test --gtest_brief=1 --gtest_filter='Simulation.Sharded*'
	HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_PROGRESS_BARS=1 $(BIN)/python tests/python/chaos.py --kills $(KILLS)

# Against a real vLLM, in an environment of its own.
interop: install
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/interop-env.sh
	$(BIN)/pytest -rP --show-capture=stdout tests/interop

.PHONY: verifiers-env verifiers-test
# Against the real verifiers, which pins other releases of some packages.
verifiers-env: build/verifiers/ready
build/verifiers/ready: examples/verifiers/pyproject.toml | .venv/ready
	$(BIN)/uv venv --allow-existing --python $(BIN)/python build/verifiers
	$(BIN)/uv pip install --system-certs --python build/verifiers/bin/python verifiers==0.4.0 --editable examples/verifiers
	touch $@

verifiers-test: install verifiers-env
	$(BIN)/pytest tests/verifiers

.PHONY: wheel gpu-kit root-test
wheel: .venv/ready
	$(call wheel,$(WHEEL_ENV),dist)

# A wheel, tests and benchmarks, for a GPU machine that has no network.
gpu-kit: build/kit/ready
	rm -rf build/gpu-kit
	$(call wheel,build/kit/python,build/gpu-kit)
	scripts/stage-gpu-kit.sh build/kit/wheels build/gpu-kit

build/kit/ready: tests/kit/host.txt tests/kit/carried.txt | .venv/ready
	test -x build/kit/python/bin/python || micromamba create --yes --quiet --prefix $(CURDIR)/build/kit/python \
		--override-channels --channel conda-forge python=3.12 pip
	$(BIN)/uv pip install --quiet --system-certs --python build/kit/python/bin/python --group build --group cuda \
		-r tests/kit/host.txt
	rm -rf build/kit/wheels
	build/kit/python/bin/python -m pip download --quiet --no-deps --only-binary=:all: --dest build/kit/wheels \
		-r tests/kit/carried.txt
	touch $@

package-test: wheel
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/package-test.sh

# Jobs that install Noria from the wheel or the source that a launch ships, and whole deployments.
launch-test: install wheel
	scripts/seaweedfs.sh
	$(BIN)/pytest tests/install/test_launch_install.py tests/install/test_launch_deployments.py

root-test: install wheel gpu-kit
	scripts/system-packages.sh roots
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/pytest tests/install/test_clean_roots.py

install: .venv/ready
	$(call build,OFF)

build: .venv/ready
	$(call build,ON)

.venv/ready: pyproject.toml constraints.txt scripts/system-packages.sh
	scripts/system-packages.sh build
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv; }
	$(INSTALL) --compile-bytecode --requirements pyproject.toml --group build --group cuda --group dev
	touch $@

lint: build
	$(MAKE) check-style

# Needs a finished build.
check-style:
	scripts/system-packages.sh lint
	@clang-format-22 --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	@$(BIN)/python scripts/tidy.py --jobs $(JOBS) $(filter %.cpp,$(CXX_FILES))

format: install
	scripts/system-packages.sh lint
	@clang-format-22 -i $(CXX_FILES)
	$(BIN)/ruff check --quiet --fix-only
	$(BIN)/ruff format --quiet
	$(BIN)/python scripts/config_reference.py
	$(BIN)/python scripts/trl_reference.py

sanitize: sanitize-address,undefined sanitize-thread

sanitize-%: build-sanitize-%
	ctest --test-dir build/$@ --output-on-failure --parallel $(JOBS)

build-sanitize-%:
	scripts/system-packages.sh build
	cmake -B build/sanitize-$* -G Ninja -DNORIA_ENGINE=OFF -DNORIA_PYTHON=OFF -DNORIA_TESTS=ON -DNORIA_SANITIZE=$*
	cmake --build build/sanitize-$* --parallel $(JOBS)

fuzz:
	scripts/system-packages.sh build
	scripts/system-packages.sh fuzz
	JOBS=$(JOBS) fuzz/run.sh

# Each needs the cores to itself.
.NOTPARALLEL:

bench: bench-train bench-serve bench-memory

bench-all: bench bench-learners bench-delta bench-sync bench-shards bench-router bench-doctor

bench-learners: install
	$(BIN)/python benchmarks/learners_vs_trl.py

.PHONY: bench-defaults
# DATA has the folders snips and banking77.
bench-defaults: install
	$(BIN)/python benchmarks/defaults.py $(DATA)
	$(BIN)/python benchmarks/defaults.py $(DATA) --task banking77
	$(BIN)/python benchmarks/defaults.py $(DATA) --set use_peft=false

.PHONY: bench-learn bench-distill
# Both take hours, and go on where they were stopped.
bench-learn: install
	$(BIN)/python benchmarks/learn.py $(DATA)

bench-distill: install
	$(BIN)/python benchmarks/learn_distill.py $(DATA)

.PHONY: bench-agents
SEEDS ?= 1 2
bench-agents: install
	$(BIN)/python benchmarks/learn_agents.py --seeds $(SEEDS)

.PHONY: bench-scripts
bench-scripts: install
	$(BIN)/python benchmarks/trl_scripts.py $(DATA)

.PHONY: bench-gym bench-tools
bench-gym: install
	$(BIN)/python benchmarks/gym.py

bench-tools: install
	$(BIN)/python benchmarks/tool_calls.py

bench-train: install
	$(BIN)/python benchmarks/train_vs_trl.py

bench-serve: build/llama-native/bin/llama-server | install
	$(BIN)/python benchmarks/serve_vs_llama_cpp.py

build/llama-native/bin/llama-server: | .venv/ready
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) benchmarks/build_llama_cpp.sh build/llama-native

bench-memory: install
	$(BIN)/python benchmarks/row_memory.py

bench-gpu: install
	$(BIN)/python benchmarks/train_on_gpu.py --model-dir build/bench/random-model --json build/train_on_gpu.json
	$(BIN)/python benchmarks/decode_on_gpu.py --model-dir build/bench/random-model --json build/decode_on_gpu.json

.PHONY: bench-decode-host
bench-decode-host: build
	cmake --build build/dev --target decode_host
	build/dev/decode_host

bench-sync: install
	scripts/seaweedfs.sh
	$(BIN)/python benchmarks/sync_latency.py

.PHONY: bench-shards
bench-shards: install
	scripts/seaweedfs.sh
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/interop-env.sh
	$(BIN)/python benchmarks/vllm_pause.py
	$(BIN)/python benchmarks/shards.py

bench-router: build/vllm-router/bin/vllm-router | install
	scripts/system-packages.sh bench
	$(BIN)/python benchmarks/router.py

# In an environment of its own, because it brings its own versions of web packages.
build/vllm-router/bin/vllm-router: | .venv/ready
	$(BIN)/uv venv --allow-existing --python $(BIN)/python build/vllm-router
	$(BIN)/uv pip install --system-certs --python build/vllm-router/bin/python vllm-router==0.1.17

bench-doctor: build
	cmake --build build/dev --target inflight_sweep
	NORIA_SWEEP_FLEETS=14 build/dev/inflight_sweep --gtest_brief=1
	$(BIN)/python benchmarks/doctor.py

RATES := 1e-6 3e-6 1e-5
bench-delta: $(RATES:%=build/bench/%/model) | install
	$(BIN)/python benchmarks/delta.py $(foreach rate,$(RATES),--run $(rate)=build/bench/$(rate)/bucket) \
		--json build/delta.json

# Real steps for the codec to encode.
build/bench/%/model: | install
	rm -rf $(@D)
	$(BIN)/noria train examples/quickstart/full.toml --set output_dir=$(@D) --set learning_rate=$* \
		--set max_steps=40 --set eval_dataset=
