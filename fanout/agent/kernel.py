"""The process settings that Python's standard library does not wrap. All are best effort."""

from __future__ import annotations

import contextlib
import fcntl
import resource

from fanout.agent.lean import TYPE_CHECKING, signal

if TYPE_CHECKING:
    from typing import Any

_SET_PARENT_DEATH_SIGNAL = 1
_SET_NAME = 15
_SET_CHILD_SUBREAPER = 36
_SET_PIPE_SIZE = 1031

try:
    import ctypes

    _libc: Any = ctypes.CDLL(None)
except (ImportError, OSError):
    _libc = None


def _prctl(option: int, value: int | bytes) -> bool:
    return _libc is not None and _libc.prctl(option, value, 0, 0, 0) == 0


def become_subreaper() -> bool:
    return _prctl(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))


def set_process_name(name: str) -> None:
    _prctl(_SET_NAME, name.encode())


def enlarge_pipe(descriptor: int, size: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, _SET_PIPE_SIZE, size)


def raise_soft_limits() -> None:
    """Data loaders run out of descriptors at the usual 1024, and RDMA needs locked memory."""
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        soft, hard = resource.getrlimit(limit)
        # Some programs loop over every possible descriptor, and some containers allow a billion.
        wanted = max(soft, min(hard, 1 << 20)) if limit == resource.RLIMIT_NOFILE else hard
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(limit, (wanted, hard))


def volunteer_for_oom_killer() -> None:
    """Shielding the supervisor would take root. Putting the ranks ahead of it does not."""
    with contextlib.suppress(OSError, ValueError), open("/proc/self/oom_score_adj", "r+") as file:
        score = min(int(file.read()) + 100, 1000)
        file.seek(0)
        file.write(str(score))
