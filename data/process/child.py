"""Ties a child process to its parent."""

import os
import signal
import sys
import threading
from multiprocessing.connection import Connection, wait


def attach_to_parent(parent_pipe: Connection | int) -> None:
    """Leave Ctrl-C and standard output to the parent process, and exit when `parent_pipe` closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)
    if sys.platform == "linux":
        import fcntl

        # The kernel sends SIGKILL, which also ends native code that never releases the GIL to the thread.
        fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)

    def exit_with_parent() -> None:
        wait([parent_pipe])
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
