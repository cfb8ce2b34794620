"""The `tutti` command."""

import signal
import sys

from tutti_ccl import _native


def main() -> int:
    # The command handles signals itself, and expects to find them as a new process does.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main([sys.executable, "-P", "-m", "tutti_ccl"], sys.argv)


if __name__ == "__main__":
    sys.exit(main())
