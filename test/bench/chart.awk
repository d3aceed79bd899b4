# Draws every row of `make bench` that has a peer: how many times faster than it, on a log scale.
# Usage: awk -f chart.awk bench.txt >bench.svg

function x_of(times) { return LEFT + DECADE * log(times / LEAST) / log(10) }
function add(text) { body = body text "\n" }
function label(x, words, style) { add(sprintf("<text x=\"%d\" y=\"%d\" %s>%s</text>", x, y, style, words)) }

BEGIN { LEFT = 290; DECADE = 170; LEAST = 0.5; WIDTH = 800; y = 30 }

/^[A-Z].*, (microseconds|million a second|GB\/s|seconds to compile)\./ {
    title = $0
    sub(/, [^,]*\.( .*)?$/, "", title)
    sub(/, (microseconds|million a second|GB\/s)\..*/, "", title)
    timed = /seconds/
    if (match($0, /NVIDIA [^,]*/)) card = substr($0, RSTART, RLENGTH)
}

$1 == "Warpbell" && $3 == "ratio" { heading = title ", beside " $2 }

substr($0, 71, 1) == "x" {
    if (heading) {
        y += 26
        label(10, heading, "font-weight=\"bold\"")
        heading = ""
    }
    work = substr($0, 1, 40)
    sub(/ +$/, "", work)
    ours = substr($0, 42, 10) + 0
    theirs = substr($0, 53, 10) + 0
    times = timed ? theirs / ours : substr($0, 64, 7) + 0 # as printed, before the rates' rounding
    from = x_of(times < 1 ? times : 1)
    to = x_of(times < 1 ? 1 : times)
    y += 18
    label(LEFT - 8, work, "text-anchor=\"end\"")
    add(sprintf("<rect x=\"%.1f\" y=\"%d\" width=\"%.1f\" height=\"12\" fill=\"%s\"/>", from, y - 11,
                to - from, times < 1 ? "#c9622f" : "#2f6fb3"))
    label(to + 5, sprintf(times < 10 ? "%.2fx" : "%.0fx", times))
}

END {
    y += 24
    for (times = 1; times <= 100; times *= 10) {
        grid = grid sprintf("<path d=\"M%d 40V%d\" stroke=\"#ddd\"/>\n", x_of(times), y - 14)
        label(x_of(times), times "x", "text-anchor=\"middle\"")
    }
    printf "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 %d %d\" font-family=\"sans-serif\" font-size=\"12\">\n", WIDTH, y + 12
    printf "<rect width=\"100%%\" height=\"100%%\" fill=\"white\"/>\n"
    printf "<text x=\"10\" y=\"22\" font-size=\"15\">Times as fast as the peer, on one %s. No wire and no NVLink.</text>\n", card
    printf "%s%s</svg>\n", grid, body
}
