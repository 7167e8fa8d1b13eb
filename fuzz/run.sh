#!/usr/bin/env bash
# Builds the libFuzzer targets with clang++ and runs each for some seconds (8 by default), starting from the fixtures.
# The corpus grows in build/fuzz/corpus, and an input that fails is saved in build/fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."

seconds=${1:-8}
targets=(chunk delta layout manifest part safetensors)
cmake -B build/fuzz -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER="${FUZZ_CXX:-clang++}" -DCMAKE_CXX_FLAGS=-O1 \
  -DNORIA_ENGINE=OFF -DNORIA_PYTHON=OFF -DNORIA_FUZZ=ON -DNORIA_SANITIZE=fuzzer-no-link,address,undefined
cmake --build build/fuzz --parallel "${JOBS:-$(nproc)}" --target "${targets[@]/%/_fuzzer}"

fuzz() {
  local target=$1 corpus=build/fuzz/corpus/$1 log=build/fuzz/$1.log
  mkdir -p "$corpus"
  "build/fuzz/fuzz/${target}_fuzzer" -max_total_time="$seconds" -timeout=20 -max_len=20000 -artifact_prefix=build/fuzz/ \
    "$corpus" tests/fixtures/delta tests/fixtures/buckets 2>"$log" || { tail -n 60 "$log"; exit 1; }
  echo "$target: $(tail -n 1 "$log")"
}
export -f fuzz
export seconds
printf '%s\n' "${targets[@]}" | xargs -P "${JOBS:-$(nproc)}" -n 1 bash -c 'fuzz "$0"'
