#!/bin/sh
# Installs or uninstalls, from one list of files. rules.mk passes the settings as variables.
# Usage: install.sh install|uninstall HEADER...
set -eu
umask 022
action=$1
shift
templates=$(dirname "$0")
cmake_dir=$LIBDIR/cmake/warpbell

refuse() {
    echo "make $action: $*" >&2
    exit 1
}

# These paths end up in pkg-config's output, which shells split and expand. DESTDIR does not.
check_directory() {
    case $2 in
    *[!A-Za-z0-9/._+~=-]*) refuse "$1 is '$2', but may hold only ASCII letters, digits and / . _ + ~ = -" ;;
    /*) ;;
    *) refuse "$1 is '$2', but must be an absolute path" ;;
    esac
}

below_prefix() {
    case $1 in
    "$PREFIX"/*) echo "\${prefix}${1#"$PREFIX"}" ;;
    *) echo "$1" ;;
    esac
}

fill_in() {
    sed -e "s|@VERSION@|$VERSION|g; s|@SOVERSION@|$SOVERSION|g; s|@CUDA@|$CUDA|g; s|@CUDART@|$CUDART|g" \
        -e "s|@PREFIX@|$PREFIX|g; s|@CMAKE_DIR@|$cmake_dir|g" \
        -e "s|@LIBDIR@|$(below_prefix "$LIBDIR")|g; s|@INCLUDEDIR@|$(below_prefix "$INCLUDEDIR")|g" \
        -e "s|@BINDIR_FROM_LIBDIR@|$(realpath -ms --relative-to="$LIBDIR" "$BINDIR")|g" \
        -e "s|@INCLUDEDIR_FROM_LIBDIR@|$(realpath -ms --relative-to="$LIBDIR" "$INCLUDEDIR")|g" "$1"
}

# Usage: place program|data|link|template SOURCE TARGET
place() {
    target=$DESTDIR$3
    rm -f -- "$target"
    [ "$action" = install ] || return 0
    mkdir -p -- "${target%/*}"
    case $1 in
    program) install -m 755 -- "$2" "$target" ;;
    data) install -m 644 -- "$2" "$target" ;;
    link) ln -s -- "$2" "$target" ;;
    template) fill_in "$templates/$2" >"$target" ;;
    esac
}

check_directory PREFIX "$PREFIX"
check_directory BINDIR "$BINDIR"
check_directory LIBDIR "$LIBDIR"
check_directory INCLUDEDIR "$INCLUDEDIR"

for command in warpbell warpbell-moe-bench; do
    place program "$BUILD/bin/$command" "$BINDIR/$command"
done
for header in "$@"; do
    place data "$BUILD/include/$header" "$INCLUDEDIR/$header"
done
for library in libwarpbell libwarpbell_moe; do
    place data "$BUILD/lib/$library.a" "$LIBDIR/$library.a"
    place program "$BUILD/lib/$library.so" "$LIBDIR/$library.so.$VERSION"
    place link "$library.so.$VERSION" "$LIBDIR/$library.so.$SOVERSION"
    place link "$library.so.$SOVERSION" "$LIBDIR/$library.so"
done
for file in warpbell.pc warpbell-moe.pc; do
    place template $file.in "$LIBDIR/pkgconfig/$file"
done
for file in warpbell-config.cmake warpbell-config-version.cmake; do
    place template $file.in "$cmake_dir/$file"
done

if [ "$action" = install ]; then
    echo "Installed Warpbell $VERSION in $DESTDIR$PREFIX"
else
    for ours in "$DESTDIR$INCLUDEDIR/warpbell/impl" "$DESTDIR$INCLUDEDIR/warpbell" \
        "$DESTDIR$cmake_dir"; do
        [ ! -d "$ours" ] || rmdir --ignore-fail-on-non-empty -- "$ours"
    done
fi
