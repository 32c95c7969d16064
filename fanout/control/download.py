"""Copying files from nodes to the head. Each arrives whole or not at all."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fanout.agent.frames import Message
from fanout.agent.outputs import PIECE_BYTES
from fanout.control.link import Link, NodeFault
from fanout.control.progress import Progress, Reporter
from fanout.errors import FanoutError, Problem

# Hides the round trips, also between small files.
_PIECES_IN_FLIGHT = 16


@dataclass(frozen=True)
class RemoteFile:
    host: str
    name: str
    path: str
    size: int
    modified_ns: int
    is_executable: bool
    identity: str


def download(
    files: Mapping[Path, RemoteFile], links: Mapping[str, Link], problems: list[Problem], report: Reporter
) -> Iterator[Path]:
    """Yields those that arrived. Why the others did not is added to `problems`."""
    failed: set[Path] = set()

    def ask() -> Iterator[tuple[Path, int, Future[Message]]]:
        for target, file in files.items():
            for offset in range(0, max(file.size, 1), PIECE_BYTES):
                if target not in failed:
                    yield target, offset, links[file.host].call("outputs.read", path=file.path, offset=offset)

    requests = ask()
    in_flight = deque(islice(requests, _PIECES_IN_FLIGHT))
    done, total = 0, sum(file.size for file in files.values())
    draft_name = f".fanout-{os.urandom(4).hex()}"
    draft = None
    try:
        while in_flight:
            target, offset, future = in_flight.popleft()
            file, draft = files[target], target.with_name(draft_name)
            report(Progress("fetching", done, total, counts_bytes=True))
            try:
                if target not in failed:
                    done += _append(draft, file, offset, future.result())
                    if offset + PIECE_BYTES >= file.size:
                        os.utime(draft, ns=(file.modified_ns, file.modified_ns))
                        draft.replace(target)
                        yield target
            except NodeFault as fault:
                failed.add(target)
                draft.unlink(missing_ok=True)
                if fault.problem not in problems:
                    problems.append(fault.problem)
            in_flight.extend(islice(requests, 1))
    except OSError as error:
        raise FanoutError(f"cannot write {target}: {error.strerror}", "pull --to another folder") from None
    finally:
        if draft and os.path.lexists(draft):
            draft.unlink()


def _append(draft: Path, file: RemoteFile, offset: int, piece: Message) -> int:
    found = (piece["size"], piece["modified_ns"], len(piece["blob"]))
    if found != (file.size, file.modified_ns, min(PIECE_BYTES, file.size - offset)):
        hint = "pull it again once the job has finished writing it"
        raise NodeFault(Problem(file.host, f"{file.name} changed while it was being read", hint=hint))
    draft.parent.mkdir(parents=True, exist_ok=True)
    mode = 0o777 if file.is_executable else 0o666
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_APPEND, mode), "ab") as output:
        return output.write(piece["blob"])
