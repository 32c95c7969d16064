"""The controller's process: its arguments are FOLDER LOCK_FD SOCKET_FD launch|resume."""

from __future__ import annotations

import os
import sys


def main() -> None:
    folder, lock, listener, mode = sys.argv[1:]
    # Our starter waits for this first process, and so is left with no child to reap.
    if os.fork():
        os._exit(0)
    for descriptor in (lock, listener):
        os.set_inheritable(int(descriptor), False)

    import socket
    from pathlib import Path

    from fanout.control.controller import Controller
    from fanout.control.fleet import raise_descriptor_limit
    from fanout.store.job_folder import JobFolder

    try:
        raise_descriptor_limit()
        controller = Controller(JobFolder(Path(folder)), socket.socket(fileno=int(listener)))
        controller.run(may_launch=mode == "launch")
    except BaseException:
        sys.excepthook(*sys.exc_info())
        sys.stderr.flush()
    # Threads that wait on dead connections must not keep the job's lock held.
    os._exit(0)
