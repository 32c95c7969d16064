"""Questions to the user: one at a time, and one for all unknown host keys."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from fanout.transport.base import Prompter
from fanout.transport.batch import Batch
from fanout.transport.faults import UnknownKey


class User:
    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self._turn = threading.Lock()
        self._trusted: set[tuple[str, str]] = set()

    def secret(self, question: str, batch: Batch) -> str | None:
        with self._turn:
            return None if batch.cancelled.is_set() else self._prompter.secret(printable(question))

    def confirm(self, question: str, batch: Batch) -> bool:
        with self._turn:
            return not batch.cancelled.is_set() and bool(self._prompter.confirm(printable(question)))

    def trusts(self, key: UnknownKey) -> bool:
        return (key.name, key.fingerprint) in self._trusted

    def ask_to_trust(self, keys: Iterable[UnknownKey], batch: Batch) -> bool:
        with self._turn:
            new = {(key.name, key.fingerprint): key.kind for key in keys if not self.trusts(key)}
            if not new:
                return True
            width = max(len(name) for name, _ in new)
            lines = [f"  {name:{width}}  {kind} {fingerprint}" for (name, fingerprint), kind in new.items()]
            question = "\n".join(["These hosts are not in known_hosts:", *lines, "Trust and remember them?"])
            if batch.cancelled.is_set() or not self._prompter.confirm(printable(question)):
                return False
            self._trusted.update(new)
            return True


def printable(text: str) -> str:
    """A server writes parts of some questions, and must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)
