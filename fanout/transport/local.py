"""The transport of a run on this machine."""

from __future__ import annotations

from collections.abc import Sequence

from fanout.transport.base import Pipe
from fanout.transport.process import ProcessPipe


def open_local(argv: Sequence[str]) -> Pipe:
    """Start `argv` in a session of its own, or raise OSError. Closing hangs up and sends no signal."""
    return ProcessPipe(argv)
