#!/bin/sh
# Writes DIRECTORY/NAME.tar.gz. The same sources and date give the same bytes.
# Usage: dist.sh NAME DIRECTORY
set -eu
name=$1 archive=$2/$1.tar.gz
mkdir -p "$2"
trap 'rm -f "$archive.files" "$archive.tar"' EXIT

if [ -e .git ]; then
    git ls-files -z >"$archive.files"
    date=$(git log -1 --format=%ct)
else # an unpacked archive, whose files all bear its date
    find . -mindepth 1 \( -path ./build -o -path './build-*' -o -samefile "$2" -o -name __pycache__ \) -prune \
        -o ! -type d -printf '%P\0' >"$archive.files"
    date=$(stat -c %Y Makefile)
fi

LC_ALL=C sort -z -o "$archive.files" "$archive.files"
tar --create --file "$archive.tar" --format=ustar --owner=0 --group=0 --numeric-owner --mode=a+rX,u+w,go-w \
    --mtime="@${SOURCE_DATE_EPOCH:-$date}" --transform="s|^|$name/|S" --hard-dereference --no-recursion \
    --null --files-from "$archive.files"
gzip -n <"$archive.tar" >"$archive"
echo "$archive"
