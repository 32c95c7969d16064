"""One job's folder on the head, and every file name in it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from fanout.errors import UsageError

FORMAT = 1


def write_json(path: Path, value: object) -> None:
    """All or nothing, and private, since a job's variables may hold secrets."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "w", encoding="ascii") as file:
            file.write(json.dumps(value, separators=(",", ":")))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    """None where the file is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name
        self.events = path / "events.jsonl"
        self.socket = path / "controller.sock"
        self.controller_log = path / "controller.log"
        self.code = path / "code.json"
        self.plain_log_starts = path / "plain-logs.json"
        self.summary = path / "summary.json"
        self._heading = path / "job.json"
        self._request = path / "request.json"
        self._lock = path / "controller.lock"

    def create(self, name: str | None, created: float, request: object) -> None:
        self.path.mkdir(0o700)
        write_json(self._request, request)
        # Last, since this file is what makes the folder a job.
        write_json(self._heading, {"format": FORMAT, "name": name, "created": created})

    @cached_property
    def heading(self) -> dict[str, Any] | None:
        heading = read_json(self._heading)
        return heading if isinstance(heading, dict) and "created" in heading else None

    @property
    def name(self) -> str | None:
        return (self.heading or {}).get("name")

    @property
    def created(self) -> float:
        return float((self.heading or {}).get("created", 0))

    @property
    def has_ended(self) -> bool:
        return self.summary.exists()

    def check_format(self) -> None:
        if (self.heading or {}).get("format", FORMAT) > FORMAT:
            raise UsageError(f"job {self.id} was started by a newer fanout", "upgrade fanout on this machine")

    def read_request(self) -> Any:
        self.check_format()
        request = read_json(self._request)
        if request is None or self.heading is None:
            raise UsageError(f"the folder of job {self.id} is damaged: {self.path}")
        return request

    def replace_request(self, request: object) -> None:
        write_json(self._request, request)

    def plan(self, attempt: int) -> Path:
        return self.path / f"plan-{attempt}.json"

    def output(self, attempt: int, node: int) -> Path:
        return self.path / f"attempt-{attempt}" / f"node-{node}"

    def wait_for_lock(self, patience: float) -> int | None:
        deadline = time.monotonic() + patience
        while (lock := self.try_lock()) is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return lock

    def try_lock(self) -> int | None:
        """The controller's lock, as a descriptor to keep open. None if a controller has it."""
        descriptor = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return descriptor
