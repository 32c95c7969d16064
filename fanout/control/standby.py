"""Starting a controller's process. It loads its modules first, and is told its job afterwards.

So `fanout run` can start it before anything else, and both load at the same time.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys

# Ours may not be installed, but on a path that the caller added. The working directory is left out.
_START = (
    "import sys; sys.path = [*filter(None, sys.path), sys.argv.pop(1)]; "
    "from fanout.control.main import main; main()"
)

_waiting: list[Standby] = []


class Standby:
    """It exits by itself if this process does so first."""

    def __init__(self) -> None:
        library = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._starter = subprocess.Popen(
                [sys.executable, "-c", _START, library],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )

    def hand_over(self, folder: str, descriptors: list[int], *, may_launch: bool) -> None:
        """The descriptors are those of the job's lock, its socket and the controller's log."""
        with self._socket:
            if status := self._starter.wait():
                raise OSError(f"{sys.executable} ended with status {status}")
            order = (b"launch " if may_launch else b"resume ") + os.fsencode(folder)
            try:
                socket.send_fds(self._socket, [order], descriptors)
            except ConnectionError:
                return  # It was killed. The job's socket will say so, as for any controller.


def start_early() -> None:
    try:
        _waiting.append(Standby())
    except OSError:
        return  # If it fails again when it is needed, that is reported.


def take() -> Standby:
    return _waiting.pop() if _waiting else Standby()
