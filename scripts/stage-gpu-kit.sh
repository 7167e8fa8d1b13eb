#!/usr/bin/env bash
# stage-gpu-kit.sh WHEELS KIT adds the tests, the benchmarks and the wheels that they need to Noria's wheel in KIT.
set -euo pipefail
wheels=$1 kit=$2
limit_mib=64

cp -r "$wheels" "$kit/wheels"
cp tests/kit/run.sh pyproject.toml "$kit"
cp --parents tests/python/*.py benchmarks/*.py "$kit"

size_mib=$(du --summarize --apparent-size --block-size=1M "$kit" | cut -f1)
if ((size_mib > limit_mib)); then
  echo "$kit takes $size_mib MiB, and a kit may take $limit_mib" >&2
  exit 1
fi
echo "$kit is ready ($size_mib MiB). Copy it to the GPU machine and start its run.sh."
