"""Sending a snapshot to nodes: the contents that they lack, then the list that makes a folder of them."""

from __future__ import annotations

import json
import os
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait

import msgspec

from fanout.agent.frames import Message
from fanout.control.answers import all_answers
from fanout.control.link import Link
from fanout.control.progress import Progress, Reporter
from fanout.store.snapshots import Snapshot, stored_contents

# Hashing or copying a project on a slow network file system.
FILE_PATIENCE = 600.0

_BATCH_BYTES = 1 << 20
_BATCH_FILES = 2000
# Enough to keep every link busy, without holding the whole project in memory for a slow one.
_BATCHES_IN_FLIGHT = 4
_REPORT_SECONDS = 0.5


def send_contents(links: Mapping[int, Link], snapshot: Snapshot, report: Reporter) -> int:
    """Returns how many of the snapshot's files some node lacked."""
    sizes = {file.hash: file.size for file in snapshot.files if not file.link}
    receivers = _receivers(links, snapshot.project, " ".join(sizes).encode())
    total = sum(sizes[one] * len(group) for missing, group in receivers.items() for one in missing)
    done = 0
    in_flight: deque[tuple[int, dict[str, Future[Message]]]] = deque()

    def wait_until_at_most(count: int) -> None:
        nonlocal done
        while len(in_flight) > count:
            size, futures = in_flight.popleft()
            while True:
                late = tuple(host for host, future in futures.items() if not future.done())
                report(Progress("sending the project", done, total, late, counts_bytes=True))
                if not wait(futures.values(), _REPORT_SECONDS).not_done:
                    break
            done += size * len(all_answers(futures))

    for missing, group in receivers.items():
        for pieces, data in _batches(missing):
            packed = zlib.compress(data, 1)
            fields = {"project": snapshot.project, "pieces": pieces, "patience": FILE_PATIENCE}
            asked = {link.host: link.call("workspace.store", packed, **fields) for link in group}
            in_flight.append((len(data), asked))
            wait_until_at_most(_BATCHES_IN_FLIGHT)
    wait_until_at_most(0)
    sent = {one for missing in receivers for one in missing}
    return sum(file.hash in sent for file in snapshot.files)


def lay_out(links: Mapping[int, Link], snapshot: Snapshot, *, is_dry_run: bool) -> dict[int, Message]:
    files = json.dumps(msgspec.to_builtins(snapshot.files)).encode()

    def ask(link: Link) -> Future[Message]:
        if is_dry_run:
            return link.call("workspace.locate", project=snapshot.project)
        return link.request("lay_out", files, project=snapshot.project, patience=FILE_PATIENCE)

    return all_answers({node: ask(link) for node, link in links.items()})


def _receivers(links: Mapping[int, Link], project: str, hashes: bytes) -> dict[tuple[str, ...], list[Link]]:
    """One node for each home, by what it lacks: those that lack the same share one stream of batches."""
    asked = {
        node: link.call("workspace.take_stock", hashes, project=project, patience=FILE_PATIENCE)
        for node, link in links.items()
    }
    homes = {answer["home"]: (node, answer["missing"]) for node, answer in all_answers(asked).items()}
    receivers: dict[tuple[str, ...], list[Link]] = {}
    for node, missing in homes.values():
        receivers.setdefault(tuple(missing), []).append(links[node])
    return receivers


def _batches(hashes: tuple[str, ...]) -> Iterator[tuple[list[Message], bytearray]]:
    pieces: list[Message] = []
    data = bytearray()
    for content_hash in hashes:
        with stored_contents(content_hash).open("rb") as file:
            size, is_last = os.fstat(file.fileno()).st_size, False
            while not is_last:
                offset = file.tell()
                block = file.read(_BATCH_BYTES - len(data))
                is_last = file.tell() >= size
                pieces.append(
                    {"hash": content_hash, "offset": offset, "size": len(block), "is_last": is_last}
                )
                data += block
                if len(data) >= _BATCH_BYTES or len(pieces) >= _BATCH_FILES:
                    yield pieces, data
                    pieces, data = [], bytearray()
    if pieces:
        yield pieces, data
