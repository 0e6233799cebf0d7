# shellcheck shell=bash
# Shared by the scripts: messages, waiting, ports and missing packages.

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
TARGET=${CARGO_TARGET_DIR:-$REPO/target}
PATH=$PATH:/usr/sbin:/sbin

say() { printf '== %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null 2>&1; }
is_root() { [ "$(id -u)" = 0 ]; }

# wait_for SECONDS COMMAND...
wait_for() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@" >/dev/null 2>&1; do
    [ "$SECONDS" -lt "$deadline" ] || return 1
    sleep 0.1
  done
}

# A zombie counts as ended: not every container has an init that reaps.
has_ended() { ! ps -o stat= -p "$1" | grep -qv Z; }

# Below the kernel's ephemeral range, so that no client takes the port during a restart.
free_port() {
  local port
  while :; do
    port=$((12000 + RANDOM % 18000))
    if ! (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; then
      echo "$port"
      return
    fi
  done
}

may_install() { have apt-get && is_root; }

# need FILE_OR_COMMAND DEBIAN_PACKAGE...
need() {
  local wanted=$1
  shift
  if have "$wanted" || [ -e "$wanted" ]; then return; fi
  may_install || die "$wanted is missing: install it (on Debian: apt-get install $*)"
  say "installing Debian packages: $*"
  # Debian starts a server as it installs it, unless this file forbids that.
  local policy=/usr/sbin/policy-rc.d made_policy='' status=0
  if [ ! -e "$policy" ]; then
    printf '#!/bin/sh\nexit 101\n' >"$policy" && chmod +x "$policy" && made_policy=yes
  fi
  { apt-get update -qq &&
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@"; } >/dev/null || status=$?
  [ -z "$made_policy" ] || rm "$policy"
  [ "$status" = 0 ] || die "could not install $*"
}

# need_conda PACKAGE_SPEC: installs it under target/ and prints its prefix.
need_conda() {
  local prefix=$TARGET/tools/conda-${1%%=*}
  if [ ! -d "$prefix/conda-meta" ]; then
    have micromamba || die "micromamba is missing: install it, to get $1 from conda-forge"
    say "installing $1 from conda-forge"
    micromamba create -q -y -p "$prefix" -c conda-forge "$1" >/dev/null || die "could not install $1"
  fi
  echo "$prefix"
}

# Puts a Python with the packages of tests/requirements.txt first on PATH.
need_python() {
  local venv=$TARGET/tools/python
  if ! cmp -s "$REPO/tests/requirements.txt" "$venv/requirements.txt"; then
    need python3 python3 python3-venv
    python3 -c 'import ensurepip' 2>/dev/null || need python3-venv python3-venv
    say "installing Python packages into $venv"
    python3 -m venv "$venv"
    "$venv/bin/pip" install -q --disable-pip-version-check -r "$REPO/tests/requirements.txt"
    cp "$REPO/tests/requirements.txt" "$venv/"
  fi
  PATH=$venv/bin:$PATH
}

# need_frameworks NAME: prints the `bin` of a Python that has the client, and the packages of
# tests/frameworks/NAME.txt. Call need_python first.
need_frameworks() {
  local venv=$TARGET/tools/frameworks-$1 list=$REPO/tests/frameworks/$1.txt python=python3 stamp
  stamp=$(cksum "$list" "$REPO/messages/python/pyproject.toml")
  if [ "$(cat "$venv/stamp" 2>/dev/null)" != "$stamp" ]; then
    # Harbor and Strix need Python 3.12.
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 12))' ||
      python=$(need_conda python=3.12)/bin/python || return 1
    say "installing Python packages into $venv"
    uv venv -q --allow-existing --python "$python" "$venv" || die "could not make $venv"
    uv pip install -q --compile-bytecode --python "$venv" -r "$list" -e "$REPO/messages/python" ||
      die "could not install $list"
    echo "$stamp" >"$venv/stamp"
  fi
  echo "$venv/bin"
}
