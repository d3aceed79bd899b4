#!/bin/sh
# Searches every state of queue.pml, rings.pml and epoch.pml, then requires Spin to find each planted fault.
# Usage: check.sh BUILD_DIRECTORY
set -eu

if [ $# -ne 1 ]; then
    echo "Usage: $0 BUILD_DIRECTORY" >&2
    exit 2
fi
if ! command -v spin >/dev/null; then
    echo "There is no spin. Install it with: sh .ci/install-packages spin" >&2
    exit 1
fi
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
build=$(cd "$1" && pwd)

# search NAME OPTIMISATION SWITCH...: leaves the verifier and its log in the directory NAME.
# Spin writes a trail beside the model's path, so it gets a copy.
search() {
    name=$1 optimisation=$2
    shift 2
    switches=$*
    mkdir -p "$build/$name"
    cd "$build/$name"
    rm -f pan pan.* "$model.trail" log
    cp -f "$here/$model" .
    spin "$@" -a "$model"
    # Nearly every step touches shared state, so partial order reduction would gain nothing.
    ${CC:-cc} "$optimisation" -w -DSAFETY -DNOREDUCE -DMEMLIM=1200 pan.c -o pan
    ./pan -n -w23 ${ignored:-} >log 2>&1 || fail "the verifier did not run to its end"
}

fail() {
    cat log >&2
    echo "FAILED: $name: $1" >&2
    [ ! -f "$model.trail" ] || echo "Replay: cd $PWD && spin $switches -t -p -g -l $model" >&2
    exit 1
}

# holds NAME SWITCH...: pan exits with 0 whatever it finds, so the log decides.
holds() {
    name=$1
    shift
    search "$name" -O1 "$@"
    grep -q 'errors: 0$' log || fail "Spin found an error"
    if grep -Eq 'Search not completed|max search depth too small|MEMLIM|out of memory' log; then
        fail "the search is incomplete"
    fi
    echo "ok   $name: $(awk '/states, stored/ { print $1 }' log) states"
}

# breaks FAULT PROPERTY SWITCH...: the property `progress` is the absence of deadlock.
breaks() {
    fault=$1 property=$2
    shift 2
    [ "$property" = progress ] || ignored=-E # a deadlock would end the search
    search "$model.$fault" -O0 "-DFAULT_$fault" "$@"
    ignored=
    [ "$property" = progress ] && report='invalid end state (at' || report="assertion violated $property "
    grep -q "$report" log || fail "Spin did not report $property"
    echo "ok   $fault breaks $property"
}

model=queue.pml
holds posts
holds flushes -DFLUSHES -DSLOTS=7
holds one_segment -DSEGMENT=4 -DSLOTS=9
holds lists -DSEGMENT=4 -DLONGER=4 -DSLOTS=14
holds posts_that_fill_the_ring -DDEPTH=2 -DSLOTS=9

breaks IGNORES_READY_BITS only_written_slots_are_rung
breaks HANDS_OVER_BEFORE_RINGING dbrec_only_rises
breaks LEAVES_WITHOUT_RECHECK every_post_is_rung
breaks WAITS_FOR_A_HEAD_THAT_HAS_PASSED every_post_is_rung
breaks SKIPS_WAIT_FOR_ROOM only_completed_slots_are_reused
breaks READS_CQE_FROM_AFAR known_is_complete
breaks CROSSES_ON_ONE_SEGMENT only_written_slots_are_rung -DSEGMENT=4
breaks SCANS_FROM_AFAR only_written_slots_are_rung

model=rings.pml
holds dispatch_with_one_cell -DDEPTH=1 -DITEMS=3
holds dispatch -DDEPTH=4 -DITEMS=9
holds dispatch_with_more_warps -DTWINS=1 -DITEMS=3
holds combine_with_one_cell -DCOMBINE -DDEPTH=1 -DITEMS=3
holds combine -DCOMBINE -DDEPTH=4 -DITEMS=9
holds combine_with_more_warps -DCOMBINE -DTWINS=2 -DITEMS=3

breaks LAGS_A_WHOLE_RING progress
breaks LAGS_A_WHOLE_RING progress -DCOMBINE
breaks DELIVERS_BEFORE_STAGING progress -DDEPTH=1
breaks PUTS_WITHOUT_CREDIT cells_hold_what_was_marked -DTWINS=2
breaks PUTS_WITHOUT_CREDIT cells_hold_what_was_marked -DCOMBINE -DTWINS=2
breaks RELAY_CREDITS_ALONE cells_hold_what_was_marked -DTWINS=2

model=epoch.pml
holds two_deaths -DLOSSES=2
holds a_death_beside_the_inviter -DINVITER=1
holds a_rank_that_runs_on -DSLEEPERS

breaks HAS_NO_HEIR progress
breaks HEIR_GATHERS_ANEW all_act_on_one_result
breaks ACTS_AT_ONCE all_act_on_one_result
breaks SENDS_ACTS_UPWARDS progress
breaks ENDS_ON_WHAT_IT_SAW_ITSELF progress
breaks HEEDS_A_LOST_RANK all_act_on_one_result -DSLEEPERS
