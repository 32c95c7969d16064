"""Finding the processes of this machine that descend from one command, however well they hide."""

import contextlib
import os
import re
import resource
import secrets
import signal
from typing import NamedTuple

import psutil

# Linux no longer enforces this limit, but still hands it down to every descendant.


class Process(NamedTuple):
    pid: int
    user: str
    cmdline: str
    session: int

    @property
    def is_sshd(self):
        return re.match(r"(\S*/)?sshd\b", self.cmdline) is not None


class Mark:
    """A random resource limit. Unlike a variable it survives `env -i` and `setproctitle`."""

    def __init__(self):
        self._value = 2**40 + secrets.randbits(60)

    def put_on(self, pid=0):
        """Mark a process (by default the calling one) and all that it starts from now on."""
        _, hard = resource.prlimit(pid, resource.RLIMIT_RSS)
        resource.prlimit(pid, resource.RLIMIT_RSS, (self._value, hard))

    def processes(self):
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if self._is_on(pid) and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                    found.append(
                        Process(pid, process.username(), " ".join(process.cmdline()), os.getsid(pid))
                    )
        return found

    def end(self, pids):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if self._is_on(pid):
                    os.kill(pid, signal.SIGKILL)

    def _is_on(self, pid):
        return resource.prlimit(pid, resource.RLIMIT_RSS)[0] == self._value
