#!/bin/sh
# What runs in the guest. On one host a job would fall back to the copy engine and still pass, so
# each check also names what must have run.
set -eu
export WB_P2P=0 TEST_DEADLINE_MS=90000

expect() {
    words=$1
    shift
    echo "== $*"
    if ! timeout 240 "$@" >/tmp/output 2>&1 || ! grep -E "$words" /tmp/output; then
        cat /tmp/output
        echo "== FAILED, or did not say: $words"
        exit 1
    fi
    grep 'PASSED' /tmp/output || true
}

# One of these pins 8 GiB, and the other takes minutes under emulation.
scenarios='!(*4_gib*|*longer_than_one*)'

expect 'verbs engine: rxe1' warpbell check
expect 'engine verbs' warpbell run -n 3 moe
expect 'engine verbs' su user -c 'WB_ENGINE=verbs /tree/bin/warpbell run -n 2 /tree/bin/moe'
expect 'The verbs engine passed: rxe' conformance --hardware "$scenarios"

# By default ofi_rxm asks for a longer completion queue than soft-RoCE has.
export WB_ENGINE=fabric FI_PROVIDER=verbs FI_UNIVERSE_SIZE=16
expect 'engine fabric' warpbell run -n 2 moe
expect 'The fabric engine passed: .*verbs' conformance --hardware-fabric "$scenarios"

# A second port that is up but has no address must not be dealt to a rank.
/tree/bin/ip address del 192.0.2.2/24 dev veth1
expect 'rank 1: CPU, fabric engine: .*rxe0' warpbell check

# Where localhost does not resolve, libfabric has only datagrams to offer, which are refused.
rm /etc/hosts
expect 'no provider of reliable messages' sh -c '! warpbell check'
