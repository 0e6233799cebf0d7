#!/bin/sh
# Longshore copied this checkout here, and its files kept their older mtimes. Git compares times in
# whole seconds, so it would miss an edit that keeps a file's mtime in the very second of the copy.
# While that second lasts, this hook backdates the index, which makes git compare content.
# After that it deletes itself.

exec 2>/dev/null
touch -c "$0" && now=$(stat -c %Y "$0") || exit 0
if git ls-files -z | xargs -0 stat -c '%Z %Y' -- | grep "^$now " | grep -qv " $now\$"; then
  index=$(git rev-parse --git-path index)
  touch -c -t 198001020000 "$index" "$index.lock"
else
  rm -f "$0"
fi
