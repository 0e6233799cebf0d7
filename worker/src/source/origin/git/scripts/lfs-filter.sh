#!/bin/sh
# Longshore's stand-in for git-lfs, so that git takes the files that came from LFS for unchanged.
# `clean` turns the content of an object in this directory into its pointer, and `smudge` turns it
# back. Anything else passes as it is. Where git-lfs is set up, git runs that instead.

set -e
lfs=${0%/*}
input=$lfs/input.$$
trap 'rm -f "$input"' EXIT
cat >"$input"

case $1 in
clean) id=$(sha256sum <"$input") ;;
smudge) id=$(head -c 1024 "$input" | sed -n '1{/^version https:/!q;}; s/^oid sha256://p' | tr -cd 0-9a-f) ;;
esac
id=${id%% *}
object=$(printf '%s/objects/%.2s/%.2s/%s' "$lfs" "$id" "${id#??}" "$id")

if [ ! -f "$object" ]; then
  cat "$input"
elif [ "$1" = clean ]; then
  printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize %d\n' "$id" "$(wc -c <"$input")"
else
  cat "$object"
fi
