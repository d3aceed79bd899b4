#!/bin/sh
# Fails if an #include goes against the table of layers in docs/architecture.md, or if code that
# should use only the public headers names a private one.
set -eu
cd "$(dirname "$0")/../.."
status=0

if find host -maxdepth 1 -type f | grep .; then
    echo "These files belong in one of the folders of host/." >&2
    status=1
fi

# A row of the table is: | `host/FOLDER/` | what it holds | what else it may include |
find host -name '*.[ch]' -o -name '*.cu' | sort | xargs awk '
    FILENAME ~ /\.md$/ {
        if (split($0, cells, "|") == 5 && cells[2] ~ /^ `host\/.*\/` $/) {
            folder = cells[2]
            gsub(/[ `]|host\//, "", folder)
            allowed[folder] = "`" folder "` `base/`" cells[4]
        }
        next
    }
    FNR == 1 {
        folder = FILENAME
        gsub(/^host\/|[^\/]*$/, "", folder)
        if (!(folder in allowed))
            failed = complain("the table of layers has no row for host/" folder)
    }
    /^ *# *include *("|<warpbell\/(device|impl))/ {
        split($0, parts, /["<>]/)
        header = layer = parts[2]
        sub(/[^\/]*$/, "", layer)
        if (layer ~ /^warpbell\//)
            layer = "device/"
        if (layer == "" || header ~ /\.\./)
            failed = complain("write " header " in full from host/")
        else if (!index(allowed[folder], "`" layer "`") && !index(allowed[folder], "`" header "`"))
            failed = complain("host/" folder " may not include " header " (docs/architecture.md)")
    }
    function complain(why) {
        print FILENAME ":" FNR ": " why
        return 1
    }
    END { exit failed }
' docs/architecture.md >&2 || status=1

if grep -rnIE 'warpbell/impl/|\<(wbi|WBI)_|include "\.\./' lib examples include; then
    echo "lib/, examples/ and include/ may use only the public headers and names." >&2
    status=1
fi

public=$(cat include/*.h include/warpbell/*.h device/*.h)
for name in $(grep -ohE '\<(wb|WB)_[A-Za-z0-9_]+' device/impl/*.h | sort -u); do
    # Comments in device/impl/ may name settings too.
    if ! echo "$public" | grep -qw "$name" && ! grep -qF "| \`$name\` |" docs/settings.md; then
        echo "device/impl/ has $name, which no public header declares: call it wbi_ or WBI_." >&2
        status=1
    fi
done
exit $status
