#!/bin/sh
# On one GPU a fence of the GPU's scope works where the system's is needed, and so does a
# non-coherent load of a peer's data. So this reads the PTX instead of running it.
# Usage: check.sh BUILD
set -eu
build=$1 here=test/ptx status=0
mkdir -p "$build/ptx"

compile() {
    "${NVCC:-nvcc}" -O3 -arch=sm_90 -ptx -I"$build/include" -Ihost -Ilib/moe "$1" -o "$build/ptx/kernel.ptx"
}

compare() {
    grep -v '^#' "$here/$1" | diff -u --label "$here/$1" --label found - "$build/ptx/$1" || status=1
}

compare_instructions() {
    awk '/\.entry/ { name = $3; gsub(/^of_|\(.*/, "", name) }
         $1 ~ /^(fence|membar|red|atom|ld|st)\./ && $1 !~ /\.param/ { sub(/;/, "", $1); print name, $1 }' \
        "$build/ptx/kernel.ptx" | LC_ALL=C sort >"$build/ptx/instructions.txt"
    grep -v '^#' $here/instructions.txt | LC_ALL=C sort |
        diff -u --label $here/instructions.txt --label "found under $1" - "$build/ptx/instructions.txt" || status=1
}

compile $here/primitives.cu
compare_instructions nvcc
if [ -n "$TRITON_CLANG" ]; then
    $TRITON_CLANG -Wno-unused-parameter -S $here/primitives.cu -o "$build/ptx/kernel.ptx"
    compare_instructions "clang, as for Triton"
else
    echo "Skipped the fences of Triton's bitcode: there is no clang."
fi

for fence in $(grep -rhow 'wbi_fence_[a-z_]*' device | sort -u); do
    grep -q "^$fence " $here/instructions.txt || { echo "$here/primitives.cu lacks $fence"; status=1; }
done

find device lib/moe host -name '*.h' -o -name '*.cu' | grep -v '/primitives_\|/fences.h' | LC_ALL=C sort | xargs awk '
    /^[A-Za-z].*\(/ { name = $0; sub(/\(.*/, "", name); sub(/.*[ *]/, "", name); next }
    match($0, /wbi_fence_[a-z_]*\(|wb_(acquire|release)_(rank|system)\(|wbi_load_(fixed|stale)[a-z_0-9]*\(|__ldg\(|__threadfence[a-z_]*\(|"(fence|membar)\.[a-z_.]*./) {
        print FILENAME, name, substr($0, RSTART, RLENGTH - 1)
    }' >"$build/ptx/places.txt"
compare places.txt

# nvcc makes a load non-coherent by itself where it believes that nobody else writes the memory.
for source in test/compilers/every_call.cu lib/moe/launch.cu $(find host -name '*.cu'); do
    compile "$source"
    awk -v source="$source" '
        /\.entry|\.func/ { kernel = $0 }
        /begin inline asm/ { ours = 1 }
        /end inline asm/ { ours = 0 }
        /ld\.global\.nc/ && !ours { print source ": a non-coherent load in " kernel; found = 1 }
        END { exit found }' "$build/ptx/kernel.ptx" || status=1
done

[ $status -ne 0 ] || echo "Every fence has its scope, and only fixed data is loaded non-coherently."
exit $status
