# Draws the first table of bench_moe_together: our times beside the floors' and any peers'.
# Usage: awk -f moe_chart.awk bench.txt [peers.txt] >bench-moe.svg
#
# A peer's row may stand anywhere. It names the row of ours that it is to be compared with, and may
# have "-" for the dispatch and the combine:
#     TOKENS PEER: OUR ROW DISPATCH COMBINE PAIR/SUM
#     128 TensorRT-LLM: by rank, in place - - 58

function add(text) { body = body text "\n" }
function label(x, words, style) { add(sprintf("<text x=\"%d\" y=\"%d\" %s>%s</text>", x, y, style, words)) }

# The first row of a name counts. A row without "WHO: " is ours.
function note_row(    last, name, i, who) {
    for (last = 2; last < NF && $(last + 1) !~ /^([0-9.]+|-)$/; last++) {}
    for (i = 2; i <= last; i++) name = name (i > 2 ? " " : "") $i
    who = (i = index(name, ": ")) ? substr(name, 1, i - 1) : "Warpbell"
    if (i) name = substr(name, i + 2)
    if (name !~ /^by (expert|rank)(, in place)?$/ || !($(last + 3) + 0 > 0) || ($1, who, name) in time) return
    if (who == "Warpbell" || who == "floor") {
        if (!in_first_table) return
    } else if (!(who in is_peer)) {
        is_peer[peers[++peer_count] = who]
    }
    time[$1, who, name] = $(last + 3) + 0
    if (time[$1, who, name] > longest[$1]) longest[$1] = time[$1, who, name]
}

function bar(words, microseconds, colour, remark,    width) {
    width = LONGEST_BAR * microseconds / longest[tokens]
    y += 16
    label(left + NAMES - 6, words, "text-anchor=\"end\"")
    add(sprintf("<rect x=\"%d\" y=\"%d\" width=\"%.1f\" height=\"12\" fill=\"%s\"/>", left + NAMES, y - 10, width, colour))
    label(left + NAMES + width + 5, sprintf("%.0f", microseconds) remark)
}

function verdict(share) {
    return sprintf("<tspan dx=\"8\" font-weight=\"bold\" fill=\"%s\">we take %.2fx</tspan>", share > 1 ? LOSS : OURS, share)
}

function draw_with_peers(name, suffix,    ours, i, theirs) {
    if (!((tokens, "Warpbell", name) in time)) return
    bar("Warpbell" suffix, ours = time[tokens, "Warpbell", name], OURS)
    for (i = 1; i <= peer_count; i++)
        if ((tokens, peers[i], name) in time) {
            theirs = time[tokens, peers[i], name]
            bar(peers[i] suffix, theirs, PEER, verdict(ours / theirs))
        }
}

function draw_layout(layout, column, top) {
    left = 10 + column * WIDTH / 2
    y = top
    label(left, sprintf("%s, %d token%s a rank, %s", tokens > 128 ? "Prefill" : "Decode", tokens,
                        tokens > 1 ? "s" : "", layout), "font-weight=\"bold\"")
    draw_with_peers(layout, "")
    draw_with_peers(layout ", in place", ", in place")
    if ((tokens, "floor", layout) in time) bar("Floor", time[tokens, "floor", layout], FLOOR)
    if (y > bottom) bottom = y
}

BEGIN {
    WIDTH = 900; NAMES = 150; LONGEST_BAR = 135
    OURS = "#2f6fb3"; LOSS = "#c9622f"; PEER = "#777"; FLOOR = "#ccc"
}

/^[A-Z].*, median of [0-9]+\.$/ {
    in_first_table = /^MoE, 8 mapped ranks at once/ && !setting
    if (in_first_table) {
        match($0, /[0-9]+ SMs each.*microseconds/)
        setting = substr($0, RSTART, RLENGTH - length(", microseconds"))
        card = substr($0, RSTART + RLENGTH + 2)
        sub(/,.*/, "", card)
    }
}

$1 ~ /^[0-9]+$/ { note_row() }

END {
    if (!setting) {
        print "moe_chart.awk: the input has no table from bench_moe_together" >"/dev/stderr"
        exit 1
    }
    y = 22
    label(10, "MoE dispatch and combine, in microseconds: shorter is better", "font-size=\"15\"")
    y += 20
    label(10, "8 ranks at once on one " card ", " setting ". <tspan font-weight=\"bold\">No wire and no NVLink were measured.</tspan>")
    y += 16
    label(10, "FP8 out, BF16 back. In place, rows are in symmetric buffers. The floor is plain loops that wait for nothing. Each size has its own scale.")
    bottom = y
    batch_count = split("1 16 128 1024 4096", batches)
    for (batch = 1; batch <= batch_count; batch++)
        if ((tokens = batches[batch] + 0) in longest) {
            add(sprintf("<path d=\"M10 %dH%d\" stroke=\"#ddd\"/>", bottom + 12, WIDTH - 10))
            row_top = bottom + 30
            draw_layout("by expert", 0, row_top)
            draw_layout("by rank", 1, row_top)
        }
    printf "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 %d %d\" font-family=\"sans-serif\" font-size=\"12\">\n", WIDTH, bottom + 12
    printf "<rect width=\"100%%\" height=\"100%%\" fill=\"white\"/>\n%s</svg>\n", body
}
