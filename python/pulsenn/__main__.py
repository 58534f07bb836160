"""The `pulsenn` command."""

import signal
import sys

from ._native import _command


def main() -> int:
    # The CLI installs its own handler. Python's would defer SIGINT until the call returns.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _command(["pulsenn", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
