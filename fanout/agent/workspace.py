"""A project's lasting folder on a node: the head's code, and whatever its jobs write beside it.

    ~/fanout/PROJECT/                 where jobs run
    ~/fanout/PROJECT~VERSION/         where a job runs while that folder is busy with other code
    ~/fanout/.state/PROJECT/          contents by hash, the lists of placed files, locks

A folder's code changes only while no job runs in it. A side folder links to what earlier jobs wrote,
and what its own job writes is moved over when that job ends. Nodes may share all of this over NFS.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import zlib
from typing import Iterator

from fanout.agent.code_folder import CodeFolder, empty_folder
from fanout.agent.contents import hash_file
from fanout.agent.frames import Message
from fanout.agent.refusal import Refusal

# Another node with the same home may be receiving the same file.
_THIS_RELAY = os.urandom(4).hex()


def locate(request: Message, _: bytes) -> Message:
    path = Workspace(request["project"]).lasting.path
    return {"workdir": path, "lasting": path, "kept": []}


def take_stock(request: Message, hashes: bytes) -> Message:
    return Workspace(request["project"]).take_stock(hashes.decode().split())


def store(request: Message, compressed: bytes) -> Message:
    Workspace(request["project"]).store(request["pieces"], compressed)
    return {}


class Workspace:
    def __init__(self, project: str) -> None:
        self._project = project
        self._home = os.path.join(os.path.expanduser("~"), "fanout")
        self._state = os.path.join(self._home, ".state", project)
        self._contents = os.path.join(self._state, "contents")
        self.lasting = CodeFolder(os.path.join(self._home, project), self._state)

    def take_stock(self, hashes: list[str]) -> Message:
        """What must be sent, and a token that is equal for nodes that share this home."""
        with self._changing():
            token_path = os.path.join(self._state, "token")
            with contextlib.suppress(FileExistsError), open(token_path, "x") as new:
                new.write(os.urandom(8).hex())
            with open(token_path) as file:
                # Machines made from one disk image have the same text, in different files.
                status = os.fstat(file.fileno())
                token = f"{file.read()} {status.st_ino} {status.st_ctime_ns}"
        return {"missing": sorted(set(hashes) - set(os.listdir(self._contents))), "home": token}

    def store(self, pieces: list[Message], compressed: bytes) -> None:
        data = memoryview(zlib.decompress(compressed))
        for piece in pieces:
            path = os.path.join(self._contents, piece["hash"])
            draft = f"{path}.{_THIS_RELAY}"
            try:
                with open(draft, "ab" if piece["offset"] else "wb") as file:
                    file.write(data[: piece["size"]])
                if piece["is_last"] and hash_file(draft) != piece["hash"]:
                    raise Refusal("a file of the project arrived damaged", hint="run the job again")
            except (OSError, Refusal):
                with contextlib.suppress(OSError):
                    os.unlink(draft)
                raise
            data = data[piece["size"] :]
            if piece["is_last"]:
                os.replace(draft, path)

    def lay_out(self, files: list[Message]) -> tuple[Message, int]:
        """Where the job runs, and a lock on that folder for the supervisor to hold."""
        version = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:8]
        with self._changing():
            self._gather_side_folders()
            folder = self.lasting
            if folder.version != version and folder.is_in_use():
                folder = CodeFolder(f"{self.lasting.path}~{version}", self._state)
            kept = []
            if not folder.is_in_use():
                if folder is not self.lasting:
                    folder.link_to_outputs(self.lasting, files)
                kept = folder.update(version, files, self._contents)
            return {"workdir": folder.path, "lasting": self.lasting.path, "kept": kept}, folder.use()

    def settle(self) -> None:
        with self._changing():
            self._gather_side_folders()

    def clean(self, force: bool) -> bool:
        """Remove the code and its stored contents; with `force` also what jobs wrote. False if in use."""
        if not os.path.isdir(self._state):
            return True
        with self._changing():
            self._gather_side_folders()
            if self.lasting.is_in_use() or self._side_folders():
                return False
            self.lasting.update("", [], self._contents)
            shutil.rmtree(self._contents)
            if force:
                empty_folder(self.lasting.path)
            with contextlib.suppress(OSError):
                os.rmdir(self.lasting.path)
        return True

    def folder_at(self, workdir: str) -> CodeFolder:
        """The folder that now holds what a job in `workdir` wrote."""
        return CodeFolder(workdir, self._state) if os.path.isdir(workdir) else self.lasting

    def _side_folders(self) -> list[CodeFolder]:
        names = (name for name in os.listdir(self._home) if name.startswith(f"{self._project}~"))
        folders = (CodeFolder(os.path.join(self._home, name), self._state) for name in names)
        return [folder for folder in folders if folder.is_ours]

    def _gather_side_folders(self) -> None:
        for side in self._side_folders():
            if not side.is_in_use():
                side.move_outputs_to(self.lasting)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            for path in (self._home, self._state, self._contents):
                os.makedirs(path, 0o700, exist_ok=True)
            with open(os.path.join(self._state, "change.lock"), "a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise Refusal(
                f"cannot put the project in {self._home}",
                str(error),
                "make room there, or run in a folder that the node has with --workdir",
            ) from None
