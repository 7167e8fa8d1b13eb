#!/usr/bin/env bash
# Installs Noria in each way that users do, outside the checkout, and uses it there.
set -euo pipefail
source=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
uv=$source/.venv/bin/uv
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1
git clone --quiet "$source" clone
cp -r clone/examples .

new_environment() { "$uv" venv --quiet --python "$source/.venv/bin/python" "$1"; }
install() { "$uv" pip install --quiet --system-certs --python "$1/bin/python" "${@:2}"; }
train_with() {
  "$1/bin/noria" --version
  "$1/bin/noria" train examples/quickstart/run.toml --set max_steps=2 --set eval_dataset= --set "output_dir=$1-run"
  "$1/bin/noria" verify "$1-run/bucket"
  ls "$1"/lib/python*/site-packages/noria/{_core.pyi,_engine.pyi,py.typed} "$1-run/adapter/adapter_config.json"
}

echo "== A wheel"
# The newest, which `make package-test` has just built.
wheel=$(ls -t "$source"/dist/noria-*.whl | head -n 1)
new_environment wheel
install wheel "$wheel[engine]"
train_with wheel

echo "== pip install git+file://"
new_environment git
install git pip
# The folder has the depth of the checkout's own, so that ccache knows the files that need neither torch nor Python.
git/bin/pip install --quiet --no-compile --config-settings build-dir=build/git "noria[engine] @ git+file://$work/clone"
train_with git
rm -rf git

echo "== Beside another torch, which must stay"
new_environment other
install other torch==2.13.0
install other "$wheel"
other/bin/python -c 'import torch; assert torch.__version__.startswith("2.13.0")'
other/bin/noria pull wheel-run/bucket -o pulled
status=0
other/bin/noria train examples/quickstart/run.toml --set output_dir=refused 2>refusal || status=$?
test $status = 2
grep "built for torch" refusal

echo "== The CMake package"
cmake -S clone -B clone/build/core -G Ninja -DCMAKE_BUILD_TYPE=Release -DNORIA_ENGINE=OFF -DNORIA_PYTHON=OFF >/dev/null
cmake --build clone/build/core >/dev/null
cmake --install clone/build/core --prefix prefix >/dev/null
rm -rf clone
cmake -S examples/cpp -B example -G Ninja "-DCMAKE_PREFIX_PATH=$work/prefix" >/dev/null
cmake --build example >/dev/null
example/list_versions wheel-run/bucket | grep "^2 adapter"
echo "Every way of installing works."
