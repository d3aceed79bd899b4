#!/usr/bin/env bash
# What a user does with a release, outside the checkout: build it, install it, link with it, remove it.
# Usage: check.sh ARCHIVE
#   CUDA=1  builds with $NVCC for the last of $CUDA_ARCHS. Otherwise all is compiled as C.
set -euo pipefail
archive=$(realpath "$1")
release=$(basename "$archive" .tar.gz)
version=${release#warpbell-}
export CUDA=${CUDA:-0} CUDA_ARCHS=${CUDA_ARCHS:-90}
CUDA_ARCHS=${CUDA_ARCHS##* }

# What was given to the calling make must not reach ours, least of all a place to install in.
unset MAKEFLAGS MAKELEVEL MFLAGS BUILD SANITIZE LD_LIBRARY_PATH
unset DESTDIR PREFIX BINDIR LIBDIR INCLUDEDIR prefix bindir libdir includedir
export CFLAGS=-O0 # the optimiser would take most of the time

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
installed=$work/prefix

step() { echo "$1 ($SECONDS s in)"; }

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

quietly() {
    "$@" >"$work/log" 2>&1 || { cat "$work/log" >&2; fail "$*"; }
}

make_release() { make -C "$work/$release" -j"$(nproc)" "$@"; }

prints() {
    quietly timeout 120 "${@:2}"
    grep -qF "$1" "$work/log" || fail "${*:2} did not print '$1'"
}

# Usage: check_programs DIRECTORY PREFIX
check_programs() {
    for name in play moe; do
        quietly ldd "$1/$name"
        grep -qF "=> $2/lib/libwarpbell" "$work/log" || fail "$1/$name does not load our libraries"
        quietly ldd "$1/${name}_static"
        ! grep libwarpbell "$work/log" || fail "$1/${name}_static is not linked statically"
    done
    prints "Every payload was right" "$2/bin/warpbell" run -n 2 "$1/play"
    prints "Every payload was right" "$1/play_static"
    prints "$version" "$1/moe"
    prints "$version" "$1/moe_static"
}

check_uninstalled() {
    local left
    left=$(find "$1" -mindepth 1 \( ! -type d -o -name '*warpbell*' \))
    [ -z "$left" ] || fail "make uninstall left $left"
}

step "Build and install $release"
tar -xzf "$archive"
quietly make_release install PREFIX="$installed"
quietly ldd "$installed/lib/libwarpbell_moe.so"
grep -qF "=> $installed/lib/libwarpbell.so" log || fail "libwarpbell_moe does not find libwarpbell"
mkdir user by-pkg-config
cp "$release"/examples/pingpong.cu "$release"/test/package/{CMakeLists.txt,moe_user.c} user

step "The archive reproduces itself"
quietly make_release dist
cmp "$archive" "$release/build/$release.tar.gz"

step "Paths that pkg-config cannot carry are refused"
for bad in "$work/two words" relative; do
    ! make_release install PREFIX="$bad" >log 2>&1 || fail "PREFIX='$bad' was accepted"
    grep -qF "PREFIX is '$bad'" log || fail "PREFIX='$bad' was refused with: $(cat log)"
done

step "A staged install, and its removal"
stage="$work/a packager's stage"
layout=(DESTDIR="$stage" PREFIX="$work/usr" LIBDIR="$work/usr/lib/multiarch")
(umask 077 && quietly make_release install "${layout[@]}")
[ ! -e usr ] || fail "make install wrote outside DESTDIR"
! grep -rlF "$stage" "$stage" || fail "these files name DESTDIR"
! find "$stage" ! -perm -o=r | grep . || fail "other users cannot read these"
[ -e "$stage$work/usr/lib/multiarch/libwarpbell.so" ] || fail "there is no library in LIBDIR"
PKG_CONFIG_PATH=$stage$work/usr/lib/multiarch/pkgconfig prints "$work/usr/lib/multiarch" pkg-config --libs warpbell
quietly make_release uninstall "${layout[@]}"
check_uninstalled "$stage"

step "pkg-config, shared and static"
# shellcheck disable=SC2046 # pkg-config prints lists of words
(
    cd by-pkg-config
    export PKG_CONFIG_PATH=$installed/lib/pkgconfig
    quietly pkg-config --exact-version="$version" warpbell warpbell-moe
    static_libs() { pkg-config --static --libs "$1" | sed -E 's/ -l(warpbell\w*)/ -l:lib\1.a/g'; }
    if [ "$CUDA" = 1 ]; then
        compiler=("${NVCC:-nvcc}" -arch="sm_$CUDA_ARCHS") language=cu
    else
        compiler=(cc -pthread) language=c
    fi
    rpath=(-Xlinker -rpath="$installed/lib")
    quietly "${compiler[@]}" -x $language -c ../user/pingpong.cu $(pkg-config --cflags warpbell)
    quietly "${compiler[@]}" pingpong.o $(pkg-config --libs warpbell) "${rpath[@]}" -o play
    quietly "${compiler[@]}" pingpong.o $(static_libs warpbell) -o play_static
    quietly cc -c ../user/moe_user.c $(pkg-config --cflags warpbell-moe)
    quietly cc moe_user.o $(pkg-config --libs warpbell-moe) "${rpath[@]}" -o moe
    quietly cc moe_user.o $(static_libs warpbell-moe) -o moe_static
)
check_programs by-pkg-config "$installed"

step "CMake, shared and static, once the install has moved"
mv "$installed" moved
CUDACXX=${NVCC:-nvcc} CUDAARCHS=$CUDA_ARCHS \
    quietly cmake -S user -B by-cmake -DCMAKE_PREFIX_PATH="$work/moved" -DVERSION="$version"
quietly cmake --build by-cmake --parallel "$(nproc)"
check_programs by-cmake "$work/moved"

quietly make_release uninstall PREFIX="$work/moved"
check_uninstalled moved
step "The install passed"
