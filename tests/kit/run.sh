#!/usr/bin/env bash
# Tests and measures the Noria in this folder. It needs no network, and changes nothing in the Python that it uses.
set -uo pipefail

usage() {
  cat >&2 <<'END'
usage: run.sh [--device cuda|cpu] [--out DIR] [--seconds N] [PART...]

  --device   cuda by default
  --out      where logs and JSON go, by default ./kit-results
  --seconds  the limit for all parts together, by default 570
  PART       check, tests, sanitize or bench, by default all four

PYTHON names the interpreter, by default python3.
END
  exit 2
}

# Each part's share of the time. What one does not use goes to those after it.
declare -A share=([check]=4 [tests]=5 [sanitize]=4 [bench]=6)
device=cuda out=kit-results limit_s=570 parts=()
while (($#)); do
  case $1 in
    --device) [[ ${2:-} =~ ^(cuda|cpu)$ ]] || usage; device=$2; shift ;;
    --out) [[ ${2:-} ]] || usage; out=$2; shift ;;
    --seconds) [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || usage; limit_s=$2; shift ;;
    check | tests | sanitize | bench) parts+=("$1") ;;
    *) usage ;;
  esac
  shift
done
((${#parts[@]})) || parts=(check tests sanitize bench)

python=${PYTHON:-python3}
mkdir -p "$out" && out=$(realpath "$out") && scratch=$(mktemp -d) && cd "$(dirname "$0")" || exit 2
trap 'rm -rf "$scratch"' EXIT
rm -f "$out"/{summary.txt,{check,tests,sanitize,bench}.log,{check,train,decode}.json}

export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1 HF_HOME=$scratch/hf PYTHONUNBUFFERED=1
PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
install() { "$python" -m pip install --quiet --no-index --no-deps --no-compile --root-user-action=ignore --target "$@"; }
install "$scratch/noria" noria-*.whl && install "$scratch/carried" wheels/*.whl || exit 2
export PYTHONPATH=$scratch/noria:$scratch/carried
pytest=("$python" -m pytest -p no:cacheprovider -v -ra --tb=short --durations=5)

# Runs a command until the part's deadline. Ctrl-C comes first, so that pytest says what it has found.
limited() {
  local left_s=$((deadline_s - SECONDS))
  ((left_s > 0)) || return 124
  timeout --signal=INT --kill-after=5 "$left_s" "$@"
}

# `noria check` must not need what the kit carries for the tests.
run_check() { PYTHONPATH=$scratch/noria limited "$python" -m noria check --device "$device" --json >"$out/check.json"; }

run_tests() {
  local chosen="not quickstart_model" cores
  [[ $device == cpu ]] || chosen=cuda
  cores=$(nproc)
  limited "${pytest[@]}" -k "$chosen" --numprocesses $((cores > 16 ? 12 : (3 * cores + 3) / 4)) \
    tests/python/test_{gpu_runs,gpu_path,fused_kernels,model,blocks,trainer,full_training,losses,replica}.py \
    tests/python/test_{routing_replay,truncated_sampling}.py
}

run_sanitize() {
  local tool status=0
  local -A pids
  # Races are looked for in Noria's own kernels, since cuBLAS would take all the time.
  local -A options=([memcheck]="" [racecheck]="--kernel-name=kns=noria")
  for tool in memcheck racecheck; do
    # Torch's caching allocator would hide an access just past a tensor.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 limited compute-sanitizer --tool=$tool ${options[$tool]} --error-exitcode=1 \
      --report-api-errors=no "${pytest[@]}" tests/python/test_fused_kernels.py -k cuda >"$scratch/$tool.log" 2>&1 &
    pids[$tool]=$!
  done
  for tool in memcheck racecheck; do
    wait "${pids[$tool]}" || status=$?
    echo "== $tool"
    cat "$scratch/$tool.log"
  done
  return $status
}

run_bench() {
  local flags=(--device "$device" --model-dir "$scratch/model") status=0 end_s=$deadline_s
  [[ $device == cuda ]] || flags+=(--small)
  deadline_s=$((end_s - (end_s - SECONDS) / 3))
  limited "$python" benchmarks/train_on_gpu.py "${flags[@]}" --json "$out/train.json" || status=$?
  deadline_s=$end_s
  limited "$python" benchmarks/decode_on_gpu.py "${flags[@]}" --json "$out/decode.json" || status=$?
  return $status
}

shares_left=0 failed=0 summary=("$(echo noria-*.whl) on $device")
for part in "${parts[@]}"; do ((shares_left += share[$part])); done
for part in "${parts[@]}"; do
  started_s=$SECONDS
  deadline_s=$((SECONDS + (limit_s - SECONDS) * share[$part] / shares_left))
  ((shares_left -= share[$part]))
  if [[ $part == sanitize && $device == cpu ]]; then
    summary+=("sanitize  skipped: it needs a GPU")
    continue
  fi
  echo "== $part, for at most $((deadline_s - SECONDS)) s"
  "run_$part" >"$out/$part.log" 2>&1
  status=$?
  # One that Ctrl-C did not end has been killed.
  ((status == 137 && SECONDS >= deadline_s)) && status=124
  case $status in
    0) verdict=passed ;;
    124) verdict="RAN OUT OF TIME" failed=1 ;;
    *) verdict="FAILED with status $status" failed=1 ;;
  esac
  tail -n 25 "$out/$part.log" | cut -c 1-200
  summary+=("$(printf '%-9s %s after %d s' "$part" "$verdict" $((SECONDS - started_s)))")
done

echo "== Summary; the logs are in $out"
printf '%s\n' "${summary[@]}" | tee "$out/summary.txt"
exit $failed
