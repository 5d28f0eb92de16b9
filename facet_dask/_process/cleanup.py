"""The program that takes the place of a stopped command. It needs only the standard library."""

import os
import shutil
import sys
import time
from contextlib import suppress

_SECONDS_FOR_CHILDREN = 2


def remove(path: str) -> None:
    """Remove a file or a folder, as far as that is possible."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.remove(path)


def main(status: str, *paths: str) -> None:
    """Remove the paths, see the child processes out, and exit with `status`."""
    for path in paths:
        remove(path)
    deadline = time.monotonic() + _SECONDS_FOR_CHILDREN
    with suppress(ChildProcessError):
        while sys.platform != "win32" and time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.01)
    os._exit(int(status))


if __name__ == "__main__":
    main(*sys.argv[1:])
