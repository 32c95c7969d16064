"""Asking the user the controller's questions: host keys, passphrases, passwords."""

from __future__ import annotations

import contextlib
import getpass
import os
import signal
import threading
from collections.abc import Callable

from fanout.cli.screen import live_area, plain
from fanout.transport.base import Prompter


class TerminalPrompter:
    def confirm(self, question: str) -> bool | None:
        def read(prompt: str) -> str:
            with open("/dev/tty", "r+b", buffering=0) as terminal:
                terminal.write(prompt.encode())
                return terminal.readline().decode(errors="replace")

        answer = _ask(read, f"{question.rstrip()} [y/N] ")
        return None if answer is None else answer.strip().lower() in ("y", "yes")

    def secret(self, question: str) -> str | None:
        return _ask(getpass.getpass, f"{question.rstrip()} ")


def _ask(read: Callable[[str], str], prompt: str) -> str | None:
    """Ctrl-C leaves the question, and then does what it would have done anyway."""
    live_area.clear()
    is_main = threading.current_thread() is threading.main_thread()
    usual = signal.signal(signal.SIGINT, signal.default_int_handler) if is_main else None
    try:
        with contextlib.suppress(EOFError, OSError):
            return read(plain(prompt))
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, usual)
        signal.raise_signal(signal.SIGINT)
    finally:
        if is_main:
            signal.signal(signal.SIGINT, usual)
    return None


def prompter() -> Prompter | None:
    """Like ssh, this asks on the terminal itself, so that it works with all three streams redirected."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
            return TerminalPrompter()
    return None
