"""Listing and reading what a job wrote, for `fanout pull`."""

from __future__ import annotations

import glob
import os
import stat
from typing import Iterator

from fanout.agent.contents import hash_file
from fanout.agent.frames import Message
from fanout.agent.workspace import Workspace

PIECE_BYTES = 1 << 20


def _files_under(path: str, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Links are followed, since `latest` and a side folder's outputs are links."""
    if not os.path.isdir(path):
        yield path
    elif os.path.realpath(path) not in ancestors and os.path.basename(path) != "__pycache__":
        for name in sorted(os.listdir(path)):
            yield from _files_under(os.path.join(path, name), ancestors | {os.path.realpath(path)})


def list_files(request: Message, _: bytes) -> Message:
    workdir, code = request["workdir"], {}
    if request["project"]:
        folder = Workspace(request["project"]).folder_at(workdir)
        workdir, code = folder.path, folder.placed()
    wanted = os.path.normpath(os.path.join(workdir, os.path.expanduser(request["path"])))
    pattern = os.path.normpath(os.path.join(glob.escape(workdir), os.path.expanduser(request["path"])))
    files = []
    for top in [wanted] if os.path.exists(wanted) else sorted(glob.glob(pattern)):
        is_inside = os.path.commonpath([top, workdir]) == workdir
        for path in _files_under(top):
            name = os.path.relpath(path, workdir if is_inside else os.path.dirname(top))
            parts = name.split("/")
            if is_inside and any("/".join(parts[: end + 1]) in code for end in range(len(parts))):
                continue
            # A running job may remove an old checkpoint at any moment.
            try:
                status = os.stat(path)
            except FileNotFoundError:
                continue
            if stat.S_ISREG(status.st_mode):
                files.append(
                    {
                        "name": name,
                        "path": path,
                        "size": status.st_size,
                        "modified_ns": status.st_mtime_ns,
                        "is_executable": bool(status.st_mode & stat.S_IXUSR),
                    }
                )
    return {"workdir": workdir, "files": files}


def hash_one(request: Message, _: bytes) -> Message:
    return {"hash": hash_file(request["path"])}


def read(request: Message, _: bytes) -> Message:
    with open(request["path"], "rb") as file:
        data = os.pread(file.fileno(), PIECE_BYTES, request["offset"])
        status = os.fstat(file.fileno())
    return {"blob": data, "size": status.st_size, "modified_ns": status.st_mtime_ns}
