#!/usr/bin/env bash
# Installs SeaweedFS, the S3 server of the tests, in build/seaweedfs, unless `weed` is on PATH or already there.
set -euo pipefail
cd "$(dirname "$0")/.."

if command -v weed >/dev/null || [[ -x build/seaweedfs/bin/weed ]]; then exit 0; fi
if ! command -v micromamba >/dev/null; then
  echo "The S3 tests need SeaweedFS: put weed on PATH, or install micromamba so that it can be fetched." >&2
  exit 1
fi
micromamba create --yes --quiet --prefix "$PWD/build/seaweedfs" --override-channels --channel conda-forge seaweedfs=4.18
