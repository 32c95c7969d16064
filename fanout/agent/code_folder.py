"""A folder in which files that fanout placed lie beside files that jobs wrote. Only the first are ours."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
import shutil
from typing import Iterator

from fanout.agent.contents import hash_file, is_code
from fanout.agent.frames import Message
from fanout.agent.refusal import Refusal


def _parents(name: str) -> Iterator[str]:
    while name := os.path.dirname(name):
        yield name


def _stamp(path: str) -> list[int] | None:
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [status.st_size, status.st_mtime_ns]


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def empty_folder(path: str) -> None:
    """Links are removed, and never followed."""
    for entry in (os.path.join(path, name) for name in os.listdir(path)):
        if _is_folder(entry):
            shutil.rmtree(entry)
        else:
            os.unlink(entry)


class CodeFolder:
    def __init__(self, path: str, state: str) -> None:
        self.path = path
        self._record = os.path.join(state, f"{os.path.basename(path)}.json")
        self._lock = os.path.join(state, f"{os.path.basename(path)}.lock")

    @property
    def version(self) -> str:
        version: str = self._read_record()["version"]
        return version

    @property
    def is_ours(self) -> bool:
        return os.path.exists(self._record)

    def use(self) -> int:
        descriptor = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    def is_in_use(self) -> bool:
        with open(self._lock, "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def placed(self) -> dict[str, Message]:
        """The files that we placed and that nobody has changed since."""
        files = self._read_record()["files"]
        # Where a link has taken a folder's place, even an equal file behind it is somebody else's.
        folders = {parent for name in files for parent in _parents(name)}
        links = {folder for folder in folders if os.path.islink(self._at(folder))}
        return {
            name: file
            for name, file in files.items()
            if links.isdisjoint(_parents(name))
            and (_stamp(self._at(name)) == file["stamp"] or self._holds(file))
        }

    def update(self, version: str, files: list[Message], contents: str) -> list[str]:
        """Returns the names at which a job's own file was kept instead of the head's."""
        placed = self.placed()
        foreign = [file for file in files if self._is_blocked(file["path"], placed)]
        kept = [file["path"] for file in foreign if not self._holds(file)]
        if clashes := [name for name in kept if is_code(name)]:
            raise Refusal(
                f"code in {self.path} was changed on the node, and the head's would overwrite it",
                "\n".join(clashes[:10]),
                "remove those files there, or list them in .fanoutignore to keep the node's",
            )
        names = {file["path"] for file in foreign}
        wanted = {file["path"]: file for file in files if file["path"] not in names}

        os.makedirs(self.path, 0o700, exist_ok=True)
        for name, file in list(placed.items()):
            if any(wanted.get(name, {}).get(key) != file[key] for key in ("hash", "link", "is_executable")):
                self._remove(name)
                del placed[name]
        # Recorded first, so that an update that is cut short leaves no file that looks like a job's.
        new = {name: {**file, "stamp": []} for name, file in wanted.items()}
        self._write_record("", {**new, **placed})
        for name in wanted.keys() - placed.keys():
            self._place(wanted[name], contents)
        self._write_record(version, {n: {**file, "stamp": _stamp(self._at(n))} for n, file in new.items()})
        return kept

    def link_to_outputs(self, lasting: CodeFolder, files: list[Message]) -> None:
        theirs = lasting.placed()
        ours = {file["path"] for file in files}
        code_folders = {parent for name in (*theirs, *ours) for parent in _parents(name)}

        def link(folder: str) -> None:
            os.makedirs(self._at(folder), 0o700, exist_ok=True)
            for name in lasting._names_in(folder):
                if name in code_folders and _is_folder(lasting._at(name)):
                    link(name)
                elif name not in theirs and not (name in ours and is_code(name)):
                    with contextlib.suppress(FileExistsError):
                        os.symlink(lasting._at(name), self._at(name))

        link("")

    def move_outputs_to(self, lasting: CodeFolder) -> None:
        """Then remove this folder. Of two files with one name the newer gets it, and both are kept."""
        suffix = f"~{self.version}-{os.urandom(2).hex()}"
        theirs = lasting.placed()
        for name in self.placed():
            self._remove(name)

        def move(folder: str) -> None:
            os.makedirs(lasting._at(folder), exist_ok=True)
            for name in self._names_in(folder):
                source, target = self._at(name), lasting._at(name)
                if os.path.islink(source) and os.readlink(source) == target:
                    continue
                if _is_folder(source) and _is_folder(target):
                    move(name)
                    continue
                if existing := _stamp(target):
                    is_plain = not (name in theirs or _is_folder(source) or _is_folder(target))
                    if is_plain and os.lstat(source).st_mtime_ns >= existing[1]:
                        os.rename(target, target + suffix)
                    else:
                        target += suffix
                os.rename(source, target)

        move("")
        shutil.rmtree(self.path)
        os.unlink(self._record)
        os.unlink(self._lock)

    def _at(self, name: str) -> str:
        return os.path.join(self.path, name)

    def _names_in(self, folder: str) -> list[str]:
        entries = os.listdir(self._at(folder)) if os.path.isdir(self._at(folder)) else []
        return [os.path.join(folder, entry) for entry in entries if entry != "__pycache__"]

    def _is_blocked(self, name: str, placed: dict[str, Message]) -> bool:
        """Whether placing a file here would overwrite, or write through, something that is not ours."""
        for parent in _parents(name):
            if parent in placed:
                return False
            if os.path.lexists(self._at(parent)) and not _is_folder(self._at(parent)):
                return True
        if _is_folder(self._at(name)):
            inside = self._names_in(name)
            return not inside or any(self._is_blocked(entry, placed) for entry in inside)
        return name not in placed and os.path.lexists(self._at(name))

    def _holds(self, file: Message) -> bool:
        path = self._at(file["path"])
        try:
            return bool(
                os.readlink(path) == file["link"] if file["link"] else hash_file(path) == file["hash"]
            )
        except OSError:
            return False

    def _place(self, file: Message, contents: str) -> None:
        path = self._at(file["path"])
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if file["link"]:
            os.symlink(file["link"], path)
            return
        draft = os.path.join(os.path.dirname(path), ".fanout-draft")
        shutil.copyfile(os.path.join(contents, file["hash"]), draft)
        os.chmod(draft, 0o755 if file["is_executable"] else 0o644)
        os.replace(draft, path)

    def _remove(self, name: str) -> None:
        os.unlink(self._at(name))
        # Python trusts a cached module whose source has the same size and the same whole second.
        folder, stem = os.path.split(os.path.splitext(name)[0])
        cache = os.path.join(folder, "__pycache__")
        for cached in glob.glob(glob.escape(self._at(os.path.join(cache, stem))) + ".*.pyc"):
            os.unlink(cached)
        for emptied in (cache, *_parents(name)):
            with contextlib.suppress(OSError):
                os.rmdir(self._at(emptied))

    def _read_record(self) -> Message:
        try:
            with open(self._record) as file:
                record: Message = json.load(file)
        except (FileNotFoundError, ValueError):
            return {"version": "", "files": {}}
        return record

    def _write_record(self, version: str, files: dict[str, Message]) -> None:
        with open(f"{self._record}.draft", "w") as file:
            json.dump({"version": version, "files": files}, file)
        os.replace(file.name, self._record)
