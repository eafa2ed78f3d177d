#!/usr/bin/env bash
# Install a Redis server if there is none. conda's goes into .tools, which the Makefile puts on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PWD/.tools/bin:$PATH"

have() { command -v "$1" >/dev/null; }

usable() {
  local server
  server=$(command -v redis-server || command -v valkey-server) || return 1
  [[ $("$server" --version) =~ v=([0-9]+) ]] && ((BASH_REMATCH[1] >= 7))
}

with_apt() {
  local sudo=()
  have apt-get || return 1
  if ((EUID != 0)); then have sudo || return 1; sudo=(sudo); fi
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends redis-server
}

with_brew() { have brew && brew install redis; }

with_conda() {
  local conda
  conda=$(command -v micromamba || command -v mamba || command -v conda) || return 1
  "$conda" create -y -q -p "$PWD/.tools/redis" --override-channels -c conda-forge redis-server
  mkdir -p .tools/bin
  ln -sf ../redis/bin/redis-server .tools/bin/redis-server
}

usable && exit 0
echo "Installing redis-server."
for install in with_apt with_brew with_conda; do
  if "$install" && usable; then exit 0; fi
done
echo "Could not install Redis 7 or later with apt, Homebrew or conda. Put redis-server or valkey-server on PATH." >&2
exit 1
