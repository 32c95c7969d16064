"""A job's history, one JSON object a line: the controller's intents, and the events of all nodes."""

from __future__ import annotations

import json
import os
from pathlib import Path

from fanout.agent.frames import Message


def _read(path: Path) -> tuple[list[Message], int]:
    """The events before the first line that is torn or damaged, and their size in bytes."""
    events, size = [], 0
    try:
        with path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    break
                events.append(json.loads(line))
                size += len(line)
    except (FileNotFoundError, ValueError):
        pass
    return events, size


def read_events(path: Path) -> list[Message]:
    return _read(path)[0]


class EventLog:
    """For the holder of the job's lock. On a full disk events wait in memory, so the job goes on."""

    def __init__(self, path: Path) -> None:
        self.events, self._size = _read(path)
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        os.ftruncate(self._descriptor, self._size)
        self._unsaved = bytearray()

    def append(self, event: Message) -> None:
        self.events.append(event)
        self._unsaved += json.dumps(event, separators=(",", ":")).encode("ascii") + b"\n"

    def save(self, *, durably: bool = False) -> bool:
        try:
            while self._unsaved:
                written = os.pwrite(self._descriptor, self._unsaved, self._size)
                self._size += written
                del self._unsaved[:written]
            if durably:
                os.fsync(self._descriptor)
        except OSError:
            return False
        return True
