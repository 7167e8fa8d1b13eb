#!/usr/bin/env bash
# clean_root.sh SUITE [--offline] [--bind PATH]... COMMAND... runs a command in a fresh copy of a minimal Debian.
# It needs root. The mounts exist only in the command's own namespace, so deleting the copy cannot reach through them.
set -euo pipefail
suite=$1
shift
namespaces=(--mount --pid --fork --kill-child) binds=() offline=
while [[ $1 == --* ]]; do
  case $1 in
    --offline) namespaces+=(--net) offline=1 ;;
    --bind) binds+=("$2") && shift ;;
    *) echo "unknown option $1" >&2 && exit 2 ;;
  esac
  shift
done

base=$(realpath -m "$(dirname "$0")/../../build/roots/$suite")
if [[ ! -d $base ]]; then
  rm -rf --one-file-system "$base.partial"
  mkdir -p "$base.partial"
  unshare --mount debootstrap --variant=minbase --include=ca-certificates,python3,python3-venv "$suite" "$base.partial"
  mv "$base.partial" "$base"
fi

root=$(mktemp -d "$base.XXXXXX")
trap 'rm -rf --one-file-system "$root"' EXIT
cp -a "$base/." "$root"
# The host's way to the network, which may be through a proxy with an authority of its own.
cp --dereference --parents /etc/{hosts,resolv.conf,ssl/certs/ca-certificates.crt} "$root"

enter() {
  local root=$1 path
  shift
  [[ ! $offline ]] || ip link set lo up
  mount -t proc proc "$root/proc"
  mount -t tmpfs tmpfs "$root/dev/shm"
  for path in "${binds[@]}"; do
    mkdir -p "$root$path"
    mount --bind "$path" "$root$path"
  done
  exec chroot "$root" env PATH=/usr/sbin:/usr/bin "$@"
}
# So that nothing outlives this script, even when that is killed.
setpriv --pdeathsig KILL unshare "${namespaces[@]}" \
  bash -ec "$(declare -p binds offline; declare -f enter); enter \"\$@\"" enter "$root" "$@"
