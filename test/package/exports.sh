#!/bin/sh
# Fails unless a shared library exports, each with a version, just what its headers mark WB_EXPORT.
# Usage: exports.sh LIBRARY HEADER...
set -eu
library=$1 status=0
shift
map=host/package/$(basename "$library" .so).map

declared=$(cat "$@" | tr '\n' ' ' | grep -o 'WB_EXPORT [^(;#]*(' | grep -o 'wb_[a-z0-9_]*($' | tr -d '(')
symbols=$(nm -D --defined-only --with-symbol-versions "$library" | awk '$2 != "A" { print $3 }')

for name in $declared; do
    echo "$symbols" | grep -q "^$name@@WARPBELL_" && continue
    echo "$library does not export $name with a version: define it, and add it to $map" >&2
    status=1
done
for symbol in $symbols; do
    echo "$declared" | grep -qx "${symbol%%@*}" && continue
    echo "$library exports $symbol, which no public header marks WB_EXPORT" >&2
    status=1
done
[ $status != 0 ] || echo "$library exports the $(echo "$declared" | wc -l) declared functions"
exit $status
