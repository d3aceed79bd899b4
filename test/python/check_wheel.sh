#!/usr/bin/env bash
# Installs the package into clean virtual environments, from a wheel and from git, and runs two ranks
# in each. The wheel is built from the source distribution; git gives the last commit.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
unset MAKEFLAGS MAKELEVEL MFLAGS BUILD SANITIZE LD_LIBRARY_PATH PYTHONPATH
export CUDA=${CUDA:-0} CFLAGS=-O0 PIP_DISABLE_PIP_VERSION_CHECK=1

# Where this Python has PyTorch, which is too large to install twice more.
with_torch=$(python3 -c 'import torch; print(torch.__path__[0] + "/..")')

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Usage: exchange_after_installing NAME REQUIREMENT
exchange_after_installing() {
    python3 -m venv "$1"
    "$1/bin/pip" install -q "$2"
    timeout 120 "$1/bin/warpbell" run -n 2 "$1/bin/python" "$root/test/python/two_ranks.py" >"$1.log"
    if [ "$(grep -o 'has its neighbour' "$1.log" | wc -l)" != 2 ]; then # ranks may share a line
        echo "FAILED: from the $1, the ranks printed: $(cat "$1.log")" >&2
        exit 1
    fi
    local folder
    folder=$(PYTHONPATH=$with_torch "$1/bin/python" -m warpbell.deep_ep)
    PYTHONPATH=$folder:$with_torch "$1/bin/python" -c 'from deep_ep.utils import EventHandle'
    PYTHONPATH=$with_torch "$1/bin/python" -c 'import warpbell.triton'
    echo "From the $1: two ranks exchanged data, deep_ep is ours, and Triton's bitcode is there."
}

exchange_after_installing repository "git+file://$root" &
from_git=$!
python3 -m build --outdir dist "$root" >build.log 2>&1 || { cat build.log >&2; exit 1; }
exchange_after_installing wheel dist/*.whl
wait $from_git
