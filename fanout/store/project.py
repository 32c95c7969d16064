"""Which files belong to the project on the head."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fanout.agent.contents import is_code
from fanout.errors import UsageError
from fanout.hosts.text import decode_text
from fanout.store.home import fanout_home

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

IGNORE_FILES = (".gitignore", ".fanoutignore")
_NEVER_SENT = {".git", ".hg", ".svn", "__pycache__"}
_SIGNS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
# A folder that is never sent may hold a whole data set, and a restart must not wait for its listing.
_MOST_CHECKED = 20_000

_Rules = list[tuple[str, "GitIgnoreSpec"]]


@dataclass(frozen=True)
class ProjectFile:
    path: str
    size: int
    is_executable: bool = False
    link: str | None = None
    hash: str = ""


def _read_rules(folder: Path) -> GitIgnoreSpec | None:
    from pathspec import GitIgnoreSpec

    lines = []
    for path in filter(Path.is_file, (folder / name for name in IGNORE_FILES)):
        lines += decode_text(path.read_bytes(), str(path), keep_stray_bytes=True).splitlines()
    patterns: list[Any] = []
    for line in lines:
        # To git, a malformed pattern is one that matches nothing.
        with contextlib.suppress(ValueError, re.error):
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(patterns) if patterns else None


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


def _is_fanouts_own(folder: str) -> bool:
    """The head may be a node too, and the project its whole home."""
    return folder == str(fanout_home()) or (folder.endswith("/fanout") and os.path.isdir(f"{folder}/.state"))


def _walk(folder: str, rules: _Rules, is_top: bool) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    if not is_top and _SIGNS_OF_AN_ENVIRONMENT & {entry.name for entry in entries}:
        return
    if spec := _read_rules(Path(folder)):
        rules = [*rules, (f"{folder.rstrip('/')}/", spec)]
    if folder == os.path.realpath(os.path.expanduser("~")):
        # Keys, tokens and histories are no part of a project.
        entries = [entry for entry in entries if not entry.name.startswith(".")]
    for entry in entries:
        is_folder = entry.is_dir(follow_symlinks=False)
        if entry.name in _NEVER_SENT or _is_ignored(entry.path + "/" * is_folder, rules):
            continue
        if not is_folder:
            yield entry
        elif not _is_fanouts_own(entry.path):
            yield from _walk(entry.path, rules, is_top=False)


def _describe(directory: str, path: str, *, follow: bool = False) -> ProjectFile | None:
    status = os.stat(path, follow_symlinks=follow)
    name = os.path.relpath(path, directory)
    if stat.S_ISLNK(status.st_mode):
        target = os.path.realpath(path)
        if Path(target).is_relative_to(directory):
            return ProjectFile(name, 0, link=os.path.relpath(target, os.path.dirname(path)))
        # Data outside the project is expected at the same path on the nodes. Code is not.
        if is_code(name) and os.path.isfile(target):
            return _describe(directory, path, follow=True)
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
            leads_out = entry.path == program_path and not Path(program_path).resolve().is_relative_to(
                directory
            )
            if file := _describe(directory, entry.path, follow=is_inside and leads_out):
                is_inside &= entry.path != program_path
                links |= {entry.path} if file.link else set()
                yield file
        is_behind_link = any(str(parent) in links for parent in Path(program_path).parents)
        if is_inside and not is_behind_link and (file := _describe(directory, program_path, follow=True)):
            yield file
    except OSError as error:
        raise unreadable(error) from None


def edited_since(directory: str, program: str | None, time: float) -> list[str]:
    """Only Python files and the program, since jobs often write out their settings."""
    edited = []
    with contextlib.suppress(OSError, UsageError):
        for file in itertools.islice(list_project(directory, program), _MOST_CHECKED):
            is_source = file.path.endswith(".py") or file.path == os.path.normpath(program or "")
            if is_source and os.lstat(os.path.join(directory, file.path)).st_mtime > time:
                edited.append(file.path)
    return edited


def unreadable(error: OSError) -> UsageError:
    return UsageError(
        f"cannot read {error.filename}: {error.strerror}", "mend that, or list it in .fanoutignore"
    )
