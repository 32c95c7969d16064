"""Snapshots of the project.

A snapshot's contents are copied into the head's store, so that a restart, days later, still gets the
code that the job began with.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from fanout.agent.contents import hash_file
from fanout.errors import UsageError
from fanout.store.home import fanout_home, private_folder
from fanout.store.job_folder import read_json, write_json
from fanout.store.project import ProjectFile, list_project, unreadable

_MOST_FILES = 100_000
_STORE = "contents"


@dataclass(frozen=True)
class Snapshot:
    project: str
    files: tuple[ProjectFile, ...] = ()
    """Empty until a node needs them."""
    compared: dict[str, str] = field(default_factory=dict)
    """The hashes that a node's own copy of the project was held to."""


def project_name(directory: str) -> str:
    readable = re.sub(r"[^\w.-]+", "-", os.path.basename(directory), flags=re.ASCII).strip(".-")[:40]
    return f"{readable or 'project'}-{hashlib.sha256(os.fsencode(directory)).hexdigest()[:6]}"


def load_snapshot(path: Path) -> Snapshot | None:
    saved = read_json(path)
    return msgspec.convert(saved, Snapshot) if saved else None


def save_snapshot(path: Path, snapshot: Snapshot) -> None:
    write_json(path, msgspec.to_builtins(snapshot))


def stored_contents(content_hash: str) -> Path:
    return fanout_home() / _STORE / content_hash


def take_snapshot(directory: str, program: str | None, limit: int, *, keep: bool) -> tuple[ProjectFile, ...]:
    files, total = [], 0
    for file in list_project(directory, program):
        files.append(file)
        total += file.size
        if total > limit or len(files) > _MOST_FILES:
            raise _too_large(files, limit)
    if not keep:
        return tuple(files)
    store = private_folder(_STORE)
    try:
        return tuple(file if file.link else _keep(directory, file, store) for file in files)
    except OSError as error:
        raise unreadable(error) from None


def drop_contents(wanted: Iterable[Snapshot], *, unused_since: float) -> None:
    hashes = {file.hash for snapshot in wanted for file in snapshot.files}
    for path in (fanout_home() / _STORE).glob("*"):
        with contextlib.suppress(FileNotFoundError):
            if path.name not in hashes and path.stat().st_mtime < unused_since:
                path.unlink()


def _keep(directory: str, file: ProjectFile, store: Path) -> ProjectFile:
    path = os.path.join(directory, file.path)
    content_hash = hash_file(path)
    try:
        # Marks it as in use, for as long as no saved snapshot lists it.
        os.utime(store / content_hash)
    except FileNotFoundError:
        draft = store / f".{os.urandom(8).hex()}"
        try:
            shutil.copyfile(path, draft)
            # Of the copy, in case the file has just been saved again.
            content_hash = hash_file(str(draft))
            draft.replace(store / content_hash)
        finally:
            draft.unlink(missing_ok=True)
    return replace(file, hash=content_hash, size=(store / content_hash).stat().st_size)


def _too_large(files: list[ProjectFile], limit: int) -> UsageError:
    sizes: dict[str, int] = {}
    for file in files:
        top = file.path.partition("/")[0]
        sizes[top] = sizes.get(top, 0) + file.size
    largest = sorted(sizes, key=lambda name: -sizes[name])[:3]
    too_much = f"{_MOST_FILES:,} files" if len(files) > _MOST_FILES else f"{limit / 2**20:g} MiB"
    return UsageError(
        f"the project is over {too_much}, too much to send to the nodes; among the largest: "
        + ", ".join(f"{name} ({sizes[name] / 2**20:.1f} MiB)" for name in largest),
        "list data and checkpoints in .fanoutignore, raise --sync-limit, or use --workdir",
    )
