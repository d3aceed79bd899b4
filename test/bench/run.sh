#!/usr/bin/env bash
# Runs every benchmark, and leaves the output in BUILD/bench.txt. Its charts are BUILD/bench.svg and
# BUILD/bench-moe.svg.
# Usage: run.sh BUILD
set -euo pipefail
build=$1 here=$(dirname "$0")

# The median of three, in seconds; nothing if it does not compile.
compile_seconds() {
    local TIMEFORMAT=%R command=("${NVCC:-nvcc}" -O3 -arch=sm_90 -c "$@" -o "$build/footprint.o")
    "${command[@]}" 2>/dev/null || return 0
    for _ in 1 2 3; do { time "${command[@]}"; } 2>&1; done | sort -n | sed -n 2p
}

footprint() {
    printf '\nA kernel with one put and signal, seconds to compile.\n%-40s %10s %10s %8s\n' "" Warpbell GPUNetIO ratio
    local ours theirs
    ours=$(compile_seconds -I"$build/include" -DSCOPE=WB_THREAD -DOPERATION=WB_ADD "$here/../footprint/warpbell.cu")
    theirs=$(compile_seconds ${NCCL_HOME:+-isystem "$NCCL_HOME/include"} "$here/../footprint/gpunetio.cu")
    awk -v ours="$ours" -v theirs="$theirs" 'BEGIN {
        printf "%-40s %10.2f", "compiling a put with signal", ours
        if (theirs) printf " %10.2f %7.2fx", theirs, ours / theirs
        print ""
    }'
    sh "$here/../footprint/check.sh" "$build"
}

# Without MPS the ranks are threads, and NVSHMEM cannot run.
mapped() {
    if command -v nvidia-cuda-mps-control >/dev/null; then
        "$build/bin/warpbell" run -n 1 --mps "$build/test/bench_mapped"
    else
        "$build/test/bench_mapped"
    fi
}

# The package takes its libraries from its own native/ folder, or else from build/. So a copy runs.
python_host() {
    echo
    if ! python3 -c 'import torch' 2>/dev/null; then
        echo "Skipped: Python's time on the host needs PyTorch."
        return
    fi
    local package=$build/python/warpbell
    rm -rf "$package"
    mkdir -p "$package/native"
    cp -r "$here/../../lib/python/warpbell/." "$package"
    ln -sr "$build/lib" "$build/include" "$package/native"
    PYTHONPATH=$build/python python3 "$here/python_host.py"
    echo
    if ! command -v nvidia-cuda-mps-control >/dev/null ||
        ! PYTHONPATH=$build/python python3 -c 'import cupy, warpbell.triton' 2>/dev/null; then
        echo "Skipped: Triton's round trip needs MPS, CuPy and warpbell.triton."
        return
    fi
    printf 'A round trip in Triton, microseconds.\n%-40s %10s %10s %8s\n' "" Triton CUDA ratio
    PYTHONPATH=$build/python "$build/bin/warpbell" run -n 2 --mps python3 "$here/triton_round_trip.py"
}

{
    for name in posting ringing mapped moe moe_together proxy fabric; do
        if [ $name = mapped ]; then mapped; else "$build/test/bench_$name"; fi
    done
    python_host
    footprint
} | tee "$build/bench.txt"
if grep -q '^Skipped: this benchmark needs a GPU' "$build/bench.txt"; then
    rm -f "$build/bench.svg" "$build/bench-moe.svg"
    printf '\nNo charts: their benchmarks need a GPU.\n'
else
    awk -f "$here/chart.awk" "$build/bench.txt" >"$build/bench.svg"
    awk -f "$here/moe_chart.awk" "$build/bench.txt" >"$build/bench-moe.svg"
fi
