#!/bin/sh
# Runs test programs one after another, and ends with a count of their cmocka tests.
# VARIANTS, if set, is the pattern of the conformance variants to run.
log=$(mktemp)
trap 'rm -f "$log"' EXIT

for program in "$@"; do
    echo "== $program"
    case $program in */conformance) variants=${VARIANTS:-} ;; *) variants= ;; esac
    { "$program" ${variants:+"$variants"} 2>&1 || echo "== FAILED: $program"; } | tee -a "$log"
done

count() {
    sed -n "s/^\[ *$1 *\] \([0-9]*\) test(s).*/\1/p" "$log" | awk '{ sum += $1 } END { print sum + 0 }'
}

echo
grep '^== FAILED' "$log"
failed=$(count FAILED)
broken=$(grep -c '^== FAILED' "$log")
[ "$failed" -gt 0 ] || failed=$broken
echo "$(count PASSED) passed, $failed failed, $(count SKIPPED) skipped"
[ "$broken" -eq 0 ]
