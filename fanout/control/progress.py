"""How far a launch has come. It is shown and not stored."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    step: str
    done: int
    total: int
    waiting_for: tuple[str, ...] = ()
    counts_bytes: bool = False


Reporter = Callable[[Progress], None]

_NAMED_HOSTS = 64


class Countdown:
    """Reports a step as its hosts finish it, from whichever thread."""

    def __init__(self, report: Reporter, step: str, hosts: Iterable[str]) -> None:
        self._report = report
        self._step = step
        self._waiting = dict.fromkeys(hosts)
        self._total = len(self._waiting)
        self._lock = threading.Lock()
        self.finish("")

    def finish(self, host: str) -> None:
        with self._lock:
            self._waiting.pop(host, None)
            named = tuple(self._waiting) if len(self._waiting) <= _NAMED_HOSTS else ()
            self._report(Progress(self._step, self._total - len(self._waiting), self._total, named))
