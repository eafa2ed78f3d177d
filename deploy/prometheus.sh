#!/bin/sh
# Starts Prometheus with PROMETHEUS_API_KEY as its key to the gateway. Its configuration cannot read a variable.
set -eu

shipped=${0%.sh} # the folder of the same name
copy=$(mktemp -d)
cp "$shipped"/*.yml "$copy"
sed 's/#authorization:/authorization:/' "$shipped/prometheus.yml" > "$copy/keyed.yml"
printf %s "${PROMETHEUS_API_KEY:-}" > "$copy/api-key"
exec prometheus --config.file="$copy/keyed.yml" "$@"
