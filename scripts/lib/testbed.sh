# shellcheck shell=bash
# A scratch directory with an engine, sandbox images and a broker, all undone on exit.

# shellcheck source=scripts/lib/common.sh
. "$(dirname "${BASH_SOURCE[0]}")/common.sh"

SERVICES=$REPO/scripts/services
# Short, because a Unix socket's path holds about 100 bytes.
SCRATCH=$(mktemp -d /tmp/longshore.XXXXXX)
chmod 755 "$SCRATCH"

close_testbed() {
  local dir
  for dir in "$SCRATCH"/broker*; do [ ! -d "$dir" ] || "$SERVICES/broker" stop "$dir" || true; done
  for dir in "$SCRATCH"/engine*; do [ ! -d "$dir" ] || "$SERVICES/engine" remove "$dir" || true; done
  rm -rf "$SCRATCH"
}
trap close_testbed EXIT
trap 'exit 130' INT TERM

use_private_engine() {
  DOCKER_HOST=$("$SERVICES/engine" start "$SCRATCH/engine-$1" "$1")
  export DOCKER_HOST
  unset DOCKER_CONTEXT DOCKER_TLS_VERIFY
  "$SERVICES/images"
}

use_engine() {
  need docker docker.io
  if docker version >/dev/null 2>&1; then
    "$SERVICES/images"
  elif is_root; then
    say "no container engine answers: starting a private one"
    use_private_engine docker
  else
    die "no container engine answers: start Docker, or set DOCKER_HOST"
  fi
}

use_broker() {
  say "starting a throwaway broker"
  LONGSHORE_AMQP_URL=$("$SERVICES/broker" start "$(mktemp -d "$SCRATCH/broker.XXX")")
  export LONGSHORE_AMQP_URL
}
