#!/bin/sh
# Install whichever of the programs that the tests run are missing: docker-compose, prometheus and promtool.
# What is not installed system-wide is linked into .tools/bin, which `make test` puts on PATH.
set -eu

tools=$(cd "$(dirname "$0")/.." && pwd)/.tools
PATH=$tools/bin:$PATH

have() { command -v "$1" >/dev/null 2>&1; }

link() {
    mkdir -p "$tools/bin"
    ln -sf "$1" "$tools/bin/"
}

works() {
    case $1 in
    # Version 1, which older distributions still package under this name, has no `ls`.
    docker-compose) docker-compose --help 2>/dev/null | grep -q '^ *ls ' ;;
    *) "$1" --version >/dev/null 2>&1 ;;
    esac
}

# Each of these takes a program and the package that holds it, and fails if it is of no use here.

from_docker() {
    [ "$1" = docker-compose ] || return 1
    for folder in "${HOME:-}/.docker" /usr/local/lib/docker /usr/libexec/docker /usr/lib/docker; do
        if [ -x "$folder/cli-plugins/$1" ]; then
            link "$folder/cli-plugins/$1"
            return
        fi
    done
    return 1
}

from_conda() {
    for conda in micromamba mamba conda; do
        have $conda || continue
        rm -rf "${tools:?}/$2"
        $conda create --yes --quiet --prefix "$tools/$2" --override-channels --channel conda-forge "$2" || continue
        [ -x "$tools/$2/bin/$1" ] || return 1
        for program in docker-compose prometheus promtool; do
            [ ! -x "$tools/$2/bin/$program" ] || link "$tools/$2/bin/$program"
        done
        return
    done
    return 1
}

from_brew() { have brew && brew install "$2"; }

from_apt() {
    have apt-get || return 1
    sudo=
    if [ "$(id -u)" != 0 ]; then
        have sudo || return 1
        sudo=sudo
        [ -t 0 ] || sudo="sudo -n"
    fi
    $sudo apt-get update -qq || return 1
    package=$2
    if [ "$1" = docker-compose ]; then
        if apt-cache show docker-compose-v2 >/dev/null 2>&1; then
            package=docker-compose-v2
        elif apt-cache show docker-compose 2>/dev/null | grep -q '^Version: 1\.'; then
            return 1
        fi
    fi
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$package" || return 1
    works "$1" || from_docker "$1"
}

# apt comes last: it needs root, and it starts Prometheus as a service.
ensure() {
    works "$1" && return
    echo "Installing $1" >&2
    for source in from_docker from_conda from_brew from_apt; do
        if $source "$1" "$2" >&2; then
            hash -r
            works "$1" && return
        fi
    done
    echo "Could not install $1 with conda, Homebrew or apt. Get it from $3, and put it on PATH or in $tools/bin." >&2
    status=1
}

status=0
ensure docker-compose docker-compose https://github.com/docker/compose/releases
ensure prometheus prometheus https://prometheus.io/download/
ensure promtool prometheus https://prometheus.io/download/
exit $status
