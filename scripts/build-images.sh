#!/usr/bin/env bash
# Build both targets of deploy/Dockerfile with no container engine and no image registry, for tests/deploy.
#
# Debian's own Python, with its headers, stands in for the base image. The images are kept apart from the user's, in
# the folder that is the one argument, so a second run rebuilds only what has changed. It needs Linux, apt and root.
set -euo pipefail
store=$(realpath -m "${1:?give a folder to keep the images in}")
cd "$(dirname "$0")/.."

if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
  echo "Building the images needs root on Debian or Ubuntu. Elsewhere: make test-slow ARGS='-k \"not images\"'" >&2
  exit 1
fi
if ! { command -v buildah && command -v debootstrap; } >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends buildah debootstrap
fi

buildah() { command buildah --root "$store/layers" --runroot "$store/run" "$@"; }

# The value of one of this machine's pip settings. A variable, listed first, wins over a file.
pip_settings=$(python3 -m pip config list)
pip_setting() { sed -nE "s/^(:env:|global|install)\.$1='(.*)'$/\2/p" <<<"$pip_settings" | sed -n '1s/\\n/ /g;1p'; }

# The base gets this machine's mirrors and certificates, so that the Dockerfile can be built as it is.
make_base() {
  local container root mirror certificates setting
  container=$(buildah from scratch)
  root=$(buildah mount "$container")
  # shellcheck disable=SC2016 # apt expands it
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  debootstrap --variant=minbase --include=python3-venv,python-is-python3,libpython3-dev \
    bookworm "$root" ${mirror:+"$mirror"}
  rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/*

  certificates=$(pip_setting cert)
  cp "${certificates:-/etc/ssl/certs/ca-certificates.crt}" "$root/etc/ssl/host.crt"
  {
    # Compiling every module of torch and its like takes longer than the tests take to import theirs.
    printf '%s\n' '[global]' 'cert = /etc/ssl/host.crt' 'compile = false'
    for setting in index-url extra-index-url find-links trusted-host proxy; do
      echo "$setting = $(pip_setting $setting)"
    done
  } | grep -v '= $' >"$root/etc/pip.conf"
  buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin --env SSL_CERT_FILE=/etc/ssl/host.crt "$container"
  buildah commit --quiet --rm "$container" "$1"
}

# Folders of packages that pip is set to use. An index on disk links to files beside it.
volumes=()
for place in $(pip_setting find-links); do
  place=${place#file://}
  if [[ -d $place ]]; then volumes+=(--volume "$place:$place:ro"); fi
done
for index in $(pip_setting index-url) $(pip_setting extra-index-url); do
  place=$(dirname "${index#file://}")
  if [[ $index == file://* && -d $place ]]; then volumes+=(--volume "$place:$place:ro"); fi
done

base=$(sed -nE 's/^FROM (\S+) AS base$/\1/p' deploy/Dockerfile)
buildah rm --all >/dev/null
buildah inspect --type image "$base" &>/dev/null || make_base "$base"
# The wheel is tagged only so that the pruning below leaves it for the next run.
for target in wheel gateway worker; do
  buildah bud --isolation chroot --pull-never --layers "${volumes[@]}" --file deploy/Dockerfile \
    --build-arg TORCH_INDEX="${TORCH_INDEX:-}" --target $target --tag busload-$target .
done
buildah rmi --prune >/dev/null
