#!/bin/sh
# Runs the GPU tests and the examples under compute-sanitizer's memcheck, with ranks as processes.
# Usage: memcheck.sh BUILD
set -eux
build=$1

# Start-up asks the driver for features that it may refuse, and those are no errors.
memcheck="compute-sanitizer --report-api-errors no --error-exitcode 1"

two_ranks="$memcheck $build/bin/warpbell run -n 2"
WB_DEVICE=0 $two_ranks "$build/bin/warpbell" check
for program in pingpong moe; do
    WB_DEVICE=0 $two_ranks "$build/bin/$program"
    WB_DEVICE=0 WB_P2P=0 WB_ENGINE=copy $two_ranks "$build/bin/$program"
done
WB_DEVICE=0 WB_P2P=0 WB_ENGINE=copy WB_CHAOS=1 $two_ranks "$build/bin/moe"

$memcheck "$build/test/conformance" 'gpu/*/processes'
for name in barrier_failures buffers chaos deadlines full_gpu graphs loss random register \
    stream_failures moe moe_choices moe_graphs moe_misuse moe_sequences moe_layouts moe_rings \
    moe_relays; do
    TEST_GPU_PROCESSES=1 $memcheck "$build/test/test_$name"
done

# Host backtraces would keep Python frames alive, and so fail the test of a dropped Buffer. The
# tests of failing replays trap on purpose.
for program in "-m pytest --deselect test/python/test_deep_ep_failures.py::test_a_replay_that" \
    examples/moe_layer.py examples/cupy_ring.py; do
    PYTHONPATH=lib/python $memcheck --show-backtrace device \
        torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 $program
done
