#!/bin/sh
# Fails if a kernel with one put and signal needs more than 48 registers, or any stack.
# Usage: check.sh BUILD
set -eu
build=$1 most=48 status=0

for scope in WB_THREAD WB_WARP WB_BLOCK; do
    for operation in WB_SET WB_ADD; do
        report=$("${NVCC:-nvcc}" -O3 -arch=sm_90 -Xptxas -v -cubin -I"$build/include" -DSCOPE=$scope \
            -DOPERATION=$operation "$(dirname "$0")/warpbell.cu" -o "$build/footprint.cubin" 2>&1) ||
            { echo "$report"; exit 1; }
        registers=$(echo "$report" | sed -n 's/.*Used \([0-9]*\) registers.*/\1/p')
        stack=$(echo "$report" | sed -n 's/^ *\([0-9]*\) bytes stack frame.*/\1/p')
        echo "$scope, $operation: $registers registers (at most $most), $stack bytes of stack"
        [ "$registers" -le $most ] && [ "$stack" -eq 0 ] || status=1
    done
done
exit $status
