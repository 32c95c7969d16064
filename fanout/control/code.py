"""Seeing to it that every node runs the head's code: in place where it has that, else from a snapshot."""

from __future__ import annotations

import json
import os
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fanout.agent.contents import hash_file, is_code
from fanout.agent.frames import Message
from fanout.agent.places import directory_identity
from fanout.control.fleet import gather
from fanout.control.link import Link
from fanout.control.progress import Progress, Reporter
from fanout.errors import LaunchError, Problem
from fanout.plan.facts import NodeFacts
from fanout.plan.model import Note
from fanout.plan.spec import JobSpec
from fanout.store.job_folder import read_json, write_json
from fanout.store.project import Snapshot, list_project, stored_contents, take_snapshot

_BATCH_BYTES = 1 << 20
# Enough to keep every link busy, without holding the whole project in memory for a slow one.
_BATCHES_IN_FLIGHT = 4
# Hashing or copying a project on a slow network file system.
_FILE_PATIENCE = 600.0


@dataclass
class Delivery:
    workdirs: dict[int, str] = field(default_factory=dict)
    projects: dict[int, str] = field(default_factory=dict)
    """For the nodes that run a snapshot."""
    in_side_folder: set[int] = field(default_factory=set)
    notes: list[Note] = field(default_factory=list)


class CodeDelivery:
    def __init__(self, spec: JobSpec, saved_at: Path | None, report: Reporter) -> None:
        """Without `saved_at` this is a dry run, which sends and stores nothing."""
        self._spec = spec
        self._saved_at = saved_at
        self._report = report
        self._program = None if spec.command.kind in ("module", "attachment") else spec.command.target
        self._in_place: dict[int, str] = {}
        self._to_send: list[int] = []

    def decide(self, links: Mapping[int, Link], facts: Mapping[int, NodeFacts]) -> list[Problem]:
        spec, problems = self._spec, []
        to_compare = []
        own_identity = directory_identity(spec.directory) if os.path.isdir(spec.directory) else None
        for node, known in facts.items():
            is_fixed = spec.workdir or spec.hosts[node].workdir or spec.sync == "never"
            if is_fixed and not known.workdir_identity:
                hint = "create it, or leave out --workdir and --sync never to have the project sent"
                problems.append(
                    Problem(links[node].host, f"there is no directory {known.workdir}", hint=hint)
                )
            elif not is_fixed and (spec.sync == "always" or not known.workdir_identity):
                self._to_send.append(node)
            elif is_fixed or spec.local_node is not None or known.workdir_identity == own_identity:
                self._in_place[node] = known.workdir
            else:
                to_compare.append(node)
        if to_compare:
            problems += self._compare({node: links[node] for node in to_compare}, facts)

        for node in self._in_place:
            if not facts[node].has_program and self._program:
                problems.append(self._no_program(links[node].host, facts[node].workdir))
        for node in self._to_send:
            if self._program and not facts[node].has_program and not self._is_in_project(self._program):
                problems.append(self._no_program(links[node].host, f"the head's {spec.directory}"))
        return problems

    def _is_in_project(self, program: str) -> bool:
        is_path = self._spec.command.kind == "script" or "/" in program
        is_inside = not os.path.isabs(program) and not os.path.normpath(program).startswith("../")
        was_sent = self._saved_at is not None and self._saved_at.exists()
        return (
            is_path
            and is_inside
            and (was_sent or os.path.exists(os.path.join(self._spec.directory, program)))
        )

    def _no_program(self, host: str, place: str) -> Problem:
        program = self._program or ""
        if self._spec.command.kind == "script":
            what = f"there is no script {program}" + ("" if os.path.isabs(program) else f" in {place}")
            is_command = program in ("python", "python3", "torchrun", "bash", "sh")
            return Problem(
                host, what, hint="give the script itself, or use --no-python" if is_command else ""
            )
        if "/" in program:
            return Problem(
                host, f"there is no executable file {program}", hint=f"it is looked for in {place}"
            )
        return Problem(
            host, f"there is no program {program} on PATH", hint=f"for a file here, write ./{program}"
        )

    def _code_hashes(self) -> dict[str, str]:
        saved = self._saved_snapshot()
        program = os.path.normpath(self._program or "")
        files = saved.files if saved else list_project(self._spec.directory, self._program)
        return {
            file.path: file.hash or hash_file(os.path.join(self._spec.directory, file.path))
            for file in files
            if not file.link and (is_code(file.path) or file.path == program)
        }

    def _compare(self, links: Mapping[int, Link], facts: Mapping[int, NodeFacts]) -> list[Problem]:
        problems: list[Problem] = []
        hashes = self._code_hashes()
        asked = {
            node: link.call(
                "contents.compare", workdir=facts[node].workdir, files=hashes, patience=_FILE_PATIENCE
            )
            for node, link in links.items()
        }
        for node, answer in gather(asked, problems).items():
            if not answer["missing"] and not answer["different"]:
                self._in_place[node] = facts[node].workdir
            elif len(answer["missing"]) == len(hashes):
                self._to_send.append(node)
            else:
                found = [f"{name} differs" for name in answer["different"]]
                found += [f"{name} is missing" for name in answer["missing"]]
                problems.append(
                    Problem(
                        links[node].host,
                        f"the code in {facts[node].workdir} is not the head's",
                        "\n".join(found[:8] + ([f"and {len(found) - 8} more"] if found[8:] else [])),
                        "update it, send the head's with --sync always, or run it as it is with --sync never",
                    )
                )
        return problems

    def _saved_snapshot(self) -> Snapshot | None:
        saved = read_json(self._saved_at) if self._saved_at else None
        return msgspec.convert(saved, Snapshot) if saved else None

    def deliver(self, links: Mapping[int, Link]) -> Delivery:
        delivery = Delivery(dict(self._in_place))
        if not self._to_send:
            return delivery
        spec = self._spec
        snapshot = self._saved_snapshot()
        if snapshot is None:
            snapshot = take_snapshot(
                spec.directory, self._program, spec.sync_limit, keep=bool(self._saved_at)
            )
            if self._saved_at:
                write_json(self._saved_at, msgspec.to_builtins(snapshot))
        links = {node: links[node] for node in sorted(self._to_send)}
        problems: list[Problem] = []
        if self._saved_at:
            if sent := self._send_missing(links, snapshot):
                delivery.notes.append(
                    Note("info", "", f"sent {sent} of the project's {len(snapshot.files)} files")
                )
            files = json.dumps(msgspec.to_builtins(snapshot.files)).encode()
            asked = {
                node: link.request("lay_out", files, project=snapshot.project, patience=_FILE_PATIENCE)
                for node, link in links.items()
            }
        else:
            asked = {
                node: link.call("workspace.locate", project=snapshot.project) for node, link in links.items()
            }
        for node, answer in gather(asked, problems).items():
            delivery.workdirs[node] = answer["workdir"]
            delivery.projects[node] = snapshot.project
            if answer["workdir"] != answer["lasting"]:
                delivery.in_side_folder.add(node)
            delivery.notes += _notes(links[node].host, answer)
        if problems:
            raise LaunchError(problems)
        return delivery

    def _send_missing(self, links: Mapping[int, Link], snapshot: Snapshot) -> int:
        problems: list[Problem] = []
        sizes = {file.hash: file.size for file in snapshot.files if not file.link}
        hashes = " ".join(sizes).encode()
        asked = {
            node: link.call("workspace.take_stock", hashes, project=snapshot.project, patience=_FILE_PATIENCE)
            for node, link in links.items()
        }
        # One node for each home, and one stream of batches for all that lack the same files.
        homes = {
            answer["home"]: (node, answer["missing"]) for node, answer in gather(asked, problems).items()
        }
        receivers: dict[tuple[str, ...], list[Link]] = {}
        for node, missing in homes.values():
            receivers.setdefault(tuple(missing), []).append(links[node])

        total = sum(sizes[one] * len(group) for missing, group in receivers.items() for one in missing)
        done = 0
        in_flight: deque[tuple[int, dict[str, Future[Message]]]] = deque()

        def wait_until_at_most(count: int) -> None:
            nonlocal done
            while len(in_flight) > count and not problems:
                size, futures = in_flight.popleft()
                self._report(Progress("sending the project", done, total, counts_bytes=True))
                done += size * len(gather(futures, problems))
            if problems:
                raise LaunchError(problems)

        for missing, group in receivers.items():
            for pieces, data in _batches(missing):
                packed = zlib.compress(data, 1)
                fields = {"project": snapshot.project, "pieces": pieces, "patience": _FILE_PATIENCE}
                in_flight.append(
                    (len(data), {k.host: k.call("workspace.store", packed, **fields) for k in group})
                )
                wait_until_at_most(_BATCHES_IN_FLIGHT)
        wait_until_at_most(0)
        return len({one for missing in receivers for one in missing})


def _batches(hashes: tuple[str, ...]) -> Iterator[tuple[list[Message], bytes]]:
    pieces: list[Message] = []
    data = b""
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
                if len(data) >= _BATCH_BYTES:
                    yield pieces, data
                    pieces, data = [], b""
    if pieces:
        yield pieces, data


def _notes(host: str, answer: Message) -> Iterator[Note]:
    if answer["workdir"] == answer["lasting"]:
        yield Note("info", host, f"the job runs, and what it writes stays, in {answer['lasting']}")
    else:
        yield Note(
            "info",
            host,
            f"a job with other code is running in {answer['lasting']}, so this one runs in "
            f"{answer['workdir']}; what it writes is moved over when it ends",
        )
    if kept := answer["kept"]:
        names = ", ".join(kept[:5]) + (f" and {len(kept) - 5} more" if kept[5:] else "")
        yield Note("warning", host, f"kept what a job wrote instead of the head's {names}")
