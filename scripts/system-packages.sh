#!/usr/bin/env bash
# Installs the missing Debian or Ubuntu packages of one of these sets.
set -euo pipefail

case "${1:-build}" in
  build)
    packages=(ca-certificates ccache cmake curl g++ ninja-build pkg-config python3-dev python3-venv libbenchmark-dev
      libcurl4-openssl-dev libgmock-dev libgtest-dev libhwy-dev libpugixml-dev libsimdjson-dev libspdlog-dev libssl-dev
      libxxhash-dev nlohmann-json3-dev)
    # Debian 12's default Boost is too old for Beast's coroutines.
    if grep -qs bookworm /etc/os-release; then packages+=(libboost1.81-dev); else packages+=(libboost-dev); fi
    ;;
  venv) packages=(ca-certificates python3-venv) ;;
  # Only CI installs these by itself, because they bring services. Without them their tests skip and say why.
  test) packages=(chromium iproute2 munge slurm-client slurmctld slurmd) ;;
  lint) packages=(clang-format-22 clang-tidy-22) ;;
  bench) packages=(nginx wrk) ;;
  fuzz) packages=(clang libclang-rt-dev) ;;
  roots) packages=(debootstrap iproute2) ;;
  *) echo "usage: $0 [build|venv|test|lint|fuzz|roots|bench]" >&2; exit 2 ;;
esac

if ! command -v apt-get >/dev/null; then
  echo "No apt here; assuming that the equivalents of these are installed: ${packages[*]}" >&2
  exit 0
fi

missing=()
for package in "${packages[@]}"; do
  [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) =~ (^|$'\n')installed ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

echo "Installing ${missing[*]}"
as_root=()
((EUID == 0)) || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
