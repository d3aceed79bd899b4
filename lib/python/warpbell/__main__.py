"""The `warpbell` command."""

import os
import signal
import sys

from ._native import HOME


def main() -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and so would the ranks
        signal.signal(number, signal.SIG_DFL)
    os.execv(HOME / "bin/warpbell", ["warpbell", *sys.argv[1:]])


if __name__ == "__main__":
    main()
