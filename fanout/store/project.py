"""The files of the project on the head, and snapshots of them.

A snapshot's contents are copied into the head's store, so that a restart, days later, still gets the
code that the job began with.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from fanout.agent.contents import hash_file
from fanout.errors import UsageError
from fanout.store.home import fanout_home, private_folder

IGNORE_FILES = (".gitignore", ".fanoutignore")
_NEVER_SENT = {".git", ".hg", ".svn", "__pycache__"}
_SIGNS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_MOST_FILES = 100_000

_Rules = list[tuple[str, GitIgnoreSpec]]


@dataclass(frozen=True)
class ProjectFile:
    path: str
    size: int
    is_executable: bool = False
    link: str | None = None
    hash: str = ""


@dataclass(frozen=True)
class Snapshot:
    project: str
    files: tuple[ProjectFile, ...]


def project_name(directory: str) -> str:
    readable = re.sub(r"[^\w.-]+", "-", os.path.basename(directory), flags=re.ASCII).strip(".-")[:40]
    return f"{readable or 'project'}-{hashlib.sha256(os.fsencode(directory)).hexdigest()[:6]}"


def _read_rules(folder: Path) -> GitIgnoreSpec | None:
    lines = []
    for name in IGNORE_FILES:
        if (folder / name).is_file():
            lines += os.fsdecode((folder / name).read_bytes()).removeprefix("\ufeff").splitlines()
    try:
        return GitIgnoreSpec.from_lines(lines) if lines else None
    except ValueError as error:
        raise UsageError(f"an ignore file in {folder} cannot be read: {error}") from None


def _inherited_rules(directory: Path) -> _Rules:
    """A project may be one folder of a repository, whose ignore files then count too."""
    for top in (directory, *directory.parents):
        if (top / ".git").exists():
            above = [parent for parent in reversed(directory.parents) if parent.is_relative_to(top)]
            rules = [
                (f"{str(parent).rstrip('/')}/", spec) for parent in above if (spec := _read_rules(parent))
            ]
            return [] if _is_ignored(f"{directory}/", rules) else rules
    return []


def _is_ignored(path: str, rules: _Rules) -> bool:
    for base, spec in reversed(rules):
        if (verdict := spec.check_file(path[len(base) :]).include) is not None:
            return verdict
    return False


def _walk(folder: str, rules: _Rules, is_top: bool) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    if not is_top and _SIGNS_OF_AN_ENVIRONMENT & {entry.name for entry in entries}:
        return
    if spec := _read_rules(Path(folder)):
        rules = [*rules, (f"{folder.rstrip('/')}/", spec)]
    for entry in entries:
        is_folder = entry.is_dir(follow_symlinks=False)
        if entry.name in _NEVER_SENT or _is_ignored(entry.path + "/" * is_folder, rules):
            continue
        if not is_folder:
            yield entry
        elif entry.path != str(fanout_home()):
            yield from _walk(entry.path, rules, is_top=False)


def _describe(directory: str, path: str, *, follow: bool = False) -> ProjectFile | None:
    status = os.stat(path, follow_symlinks=follow)
    name = os.path.relpath(path, directory)
    if stat.S_ISLNK(status.st_mode):
        target = os.path.realpath(path)
        if Path(target).is_relative_to(directory):
            return ProjectFile(name, 0, link=os.path.relpath(target, os.path.dirname(path)))
        return ProjectFile(name, 0, link=target)
    if stat.S_ISREG(status.st_mode):
        return ProjectFile(name, status.st_size, bool(status.st_mode & stat.S_IXUSR))
    return None


def list_project(directory: str, program: str | None) -> Iterator[ProjectFile]:
    """What the ignore files let through, and the program itself in any case."""
    program_path = os.path.normpath(os.path.join(directory, program or "."))
    try:
        is_inside = Path(program_path).is_relative_to(directory) and os.path.isfile(program_path)
        links = set()
        for entry in _walk(directory, _inherited_rules(Path(directory)), is_top=True):
            if file := _describe(directory, entry.path):
                is_inside &= entry.path != program_path
                links |= {entry.path} if file.link else set()
                yield file
        is_behind_link = any(str(parent) in links for parent in Path(program_path).parents)
        if is_inside and not is_behind_link and (file := _describe(directory, program_path, follow=True)):
            yield file
    except OSError as error:
        raise _unreadable(error) from None


def _unreadable(error: OSError) -> UsageError:
    return UsageError(
        f"cannot copy {error.filename}: {error.strerror}", "mend that, or list it in .fanoutignore"
    )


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


def stored_contents(content_hash: str) -> Path:
    return fanout_home() / "contents" / content_hash


def _keep(path: str, store: Path) -> tuple[str, int]:
    content_hash = hash_file(path)
    if not (store / content_hash).exists():
        draft = store / f".{os.urandom(8).hex()}"
        try:
            shutil.copyfile(path, draft)
            # Of the copy, in case the file has just been saved again.
            content_hash = hash_file(str(draft))
            draft.replace(store / content_hash)
        finally:
            draft.unlink(missing_ok=True)
    # `fanout clean` spares recent contents, which a job that is starting may not have listed yet.
    os.utime(store / content_hash)
    return content_hash, (store / content_hash).stat().st_size


def take_snapshot(directory: str, program: str | None, limit: int, *, keep: bool = True) -> Snapshot:
    files, total = [], 0
    for file in list_project(directory, program):
        files.append(file)
        total += file.size
        if total > limit or len(files) > _MOST_FILES:
            raise _too_large(files, limit)
    if keep:
        store = private_folder("contents")
        try:
            for place, file in enumerate(files):
                if not file.link:
                    content_hash, size = _keep(os.path.join(directory, file.path), store)
                    files[place] = ProjectFile(file.path, size, file.is_executable, hash=content_hash)
        except OSError as error:
            raise _unreadable(error) from None
    return Snapshot(project_name(directory), tuple(files))
