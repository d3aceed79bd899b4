#!/bin/sh
# Runs test programs side by side, and ends with a count of their cmocka tests.
# Usage: run.sh LOG_DIRECTORY PROGRAM...
#   VARIANTS   the pattern of the conformance variants to run
#   TEST_JOBS  how many run at once
#   TEST_LIMIT the seconds that one may take
set -u

# A job is a program, or one variant of the conformance suite.
run_job() {
    echo "== $*"
    limit=${TEST_LIMIT:-600} started=$(date +%s%3N)
    timeout --foreground --kill-after 10 "$limit" "$@" 2>&1
    case $? in
    0) ;;
    124) echo "== FAILED: $* took more than $limit s (TEST_LIMIT)" ;;
    *) echo "== FAILED: $*" ;;
    esac
    took=$(($(date +%s%3N) - started))
    echo "== $((took / 1000)).$((took % 1000 / 100)) s: $*"
}

# xargs comes back here for each job.
if [ "$1" = --job ]; then
    logs=$2 width=$3
    shift 3
    log=$logs/$(echo "${1##*/}${2:+/$2}" | tr / .).log
    if [ "$width" -eq 1 ]; then
        run_job "$@" | tee "$log"
    else
        run_job "$@" >"$log"
        flock "$logs" cat "$log"
    fi
    exit
fi

logs=$1
shift
rm -f "$logs"/*.log
mkdir -p "$logs"

if [ -e /proc/driver/nvidia ] || [ -e /dev/nvidiactl ] || [ -e /dev/dxg ]; then
    width=${TEST_JOBS:-1} # kernels of different processes would take turns
else
    width=${TEST_JOBS:-$(($(nproc) + 2))} # many tests wait out a timeout
fi

# In the order given: the variants are short and come last, so no core waits for one long program.
for program in "$@"; do
    case $program in
    */conformance)
        variants=$("$program" --list "${VARIANTS:-*}") || exit
        echo "$variants" | while read -r variant; do echo "$program $variant"; done
        ;;
    *) echo "$program" ;;
    esac
done >"$logs/jobs"

run_jobs() {
    cut -d ' ' -f 1,2 | xargs -r -L 1 -P "$1" sh "$0" --job "$logs" "$1"
}

# test_scale would starve its neighbours, and a put of a gigabyte misses its deadline among them.
alone='/test_scale$| gigabytes$'
status=0
grep -E "$alone" "$logs/jobs" | run_jobs 1 || status=1
grep -vE "$alone" "$logs/jobs" | run_jobs "$width" || status=1

count() {
    sed -n "s/^\[ *$1 *\] \([0-9]*\) test(s).*/\1/p" "$logs"/*.log | awk '{ sum += $1 } END { print sum + 0 }'
}

printf '\nThe slowest:\n'
sed -n 's/^== \([0-9.]* s: \)/\1/p' "$logs"/*.log | sort -rn | head -n 5
echo
grep -ah '^== FAILED' "$logs"/*.log && status=1
failed=$(count FAILED)
[ "$failed" -gt 0 ] || failed=$(cat "$logs"/*.log | grep -ac '^== FAILED')
echo "$(count PASSED) passed, $failed failed, $(count SKIPPED) skipped"
exit "$status"
