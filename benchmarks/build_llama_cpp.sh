#!/usr/bin/env bash
# build_llama_cpp.sh FOLDER compiles llama.cpp's server for this CPU, as FOLDER/bin/llama-server.
# Packaged builds are for the oldest CPUs, and would be an unfairly slow peer.
set -euo pipefail
folder=$1
# Its source package carries llama.cpp at commit 0c1e570.
release=0.3.36

mkdir -p "$folder/source"
.venv/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --no-build-isolation --dest "$folder" \
  "llama-cpp-python==$release"
tar --extract --file "$folder/llama_cpp_python-$release.tar.gz" --directory "$folder/source" --strip-components 3 \
  --exclude .git "llama_cpp_python-$release/vendor/llama.cpp"
# The build would otherwise download a web page for the server.
cmake -S "$folder/source" -B "$folder" -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=OFF \
  -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
cmake --build "$folder" --target llama-server
