"""Asking a node's ranks for their Python stacks. The other side is in stack_hook.py."""

from __future__ import annotations

import ast
import contextlib
import itertools
import os
import re
import time

from fanout.agent.folders import HOOK_FOLDER
from fanout.agent.frames import Message
from fanout.agent.live_ranks import rank_processes, run_at_most
from fanout.agent.processes import Process, read_process, read_text
from fanout.agent.stack_hook import ANSWER_PREFIX, STACK_SIGNAL, THREAD_NAME

# The relay does nothing else meanwhile, so these add up to about two seconds.
_THREAD_SECONDS = 1.0
_HANDLER_SECONDS = 0.6
_SOURCE_SECONDS = 0.4
_POLL_SECONDS = 0.02
_MOST_FRAMES = 200

_FAULTHANDLER_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_FAULTHANDLER_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_LIBRARY = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python3\.\d+t?)/")


def take(request: Message, _: bytes) -> Message:
    askings, answers = [], []
    for rank, family in rank_processes(request).items():
        if found := _askable(rank, family):
            askings += found
        else:
            answers.append({"rank": rank, "pid": family[0].pid, "why_not": _why_unaskable(family)})
    for asking in askings:
        asking.ask_thread()
    _await([asking for asking in askings if asking.was_asked], _THREAD_SECONDS)
    silent = [asking for asking in askings if not asking.threads]
    for asking in silent:
        asking.ask_main_thread()
    _await([asking for asking in silent if not asking.why_not], _HANDLER_SECONDS)

    frames = [frame for asking in askings for thread in asking.threads for frame in thread["frames"]]
    run_at_most(_SOURCE_SECONDS, lambda: _add_sources(frames))
    return {"stacks": answers + [asking.answer() for asking in askings]}


def _status(pid: int) -> dict[str, str]:
    lines = (line.partition(":") for line in read_text(f"/proc/{pid}/status").splitlines())
    return {name: value.strip() for name, _, value in lines}


def _has(status: dict[str, str], mask: str, number: int = STACK_SIGNAL) -> bool:
    return bool(int(status.get(mask, "0"), 16) >> (number - 1) & 1)


def _answer_file(pid: int) -> str | None:
    """It is closed on exec, so whoever has it still runs the Python that opened it."""
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if f"/{HOOK_FOLDER}/{ANSWER_PREFIX}" in os.readlink(f"/proc/{pid}/fd/{name}"):
                    return f"/proc/{pid}/fd/{name}"
    return None


def _askable(rank: int, family: list[Process]) -> list[_Asking]:
    """The topmost Pythons: the rank itself or what its shell started, without their workers."""
    found, covered = [], set()
    for process in family:
        if process.parent in covered:
            covered.add(process.pid)
        elif path := _answer_file(process.pid):
            covered.add(process.pid)
            found.append(_Asking(rank, process, path))
    return found


def _why_unaskable(family: list[Process]) -> str:
    if any("python" in process.name for process in family):
        return "its Python lacks fanout's hook (-I, -E, -S, an exec, a replaced PYTHONPATH, or just starting)"
    return f"it runs {family[-1].name}, not Python"


def _why_unsafe(status: dict[str, str]) -> str:
    if status.get("State", "")[:1] in ("T", "t"):
        return "it is suspended, by a signal or a debugger"
    # Whoever catches the next signal too has put a handler on all of them, and ours is gone.
    if not _has(status, "SigCgt") or _has(status, "SigCgt", STACK_SIGNAL + 1):
        return "the script has taken over the signal that asks for a stack"
    return ""


class _Asking:
    def __init__(self, rank: int, process: Process, path: str) -> None:
        self.threads: list[Message] = []
        self.was_asked = False
        self.why_not = ""
        self._rank = rank
        self._process = process
        self._path = path
        self._text = ""
        self._folder = ""
        with contextlib.suppress(OSError):
            self._folder = os.readlink(f"/proc/{process.pid}/cwd")

    def ask_thread(self) -> None:
        with contextlib.suppress(OSError):
            os.truncate(self._path, 0)
            tasks = f"/proc/{self._process.pid}/task"
            for name in os.listdir(tasks):
                if read_text(f"{tasks}/{name}/comm") == THREAD_NAME:
                    self._signal(int(name))
                    return

    def ask_main_thread(self) -> None:
        self.why_not = self._signal(self._process.pid)

    def _signal(self, thread: int) -> str:
        """Linux gives a signal to the thread that `kill` names, unless that thread blocks it."""
        now, status = read_process(self._process.pid), _status(thread)
        if not now or now.started != self._process.started or not status:
            return "it has just ended"
        if why := _why_unsafe(status):
            return why
        if _has(status, "SigBlk") or _has(status, "ShdPnd"):
            return self._why_silent()
        with contextlib.suppress(OSError):
            os.kill(thread, STACK_SIGNAL)
            self.was_asked = True
        return ""

    def look(self) -> bool:
        """faulthandler marks no end, so an answer is complete once it has stopped growing."""
        before, self._text = self._text, read_text(self._path)
        if self._text and self._text == before:
            self.threads = [
                {"name": name, "frames": [self._frame(*one) for one in reversed(frames[:_MOST_FRAMES])]}
                for name, frames in _parse(self._text)
            ]
        return bool(self.threads)

    def _frame(self, file: str, line: int, function: str) -> Message:
        """File names are shortened, which also makes them equal on nodes with different folders."""
        path = os.path.join(self._folder, file)
        short, is_library = _LIBRARY.subn("", file)
        if short.startswith(f"{self._folder}/"):
            short = short[len(self._folder) + 1 :]
        is_own = not is_library and not file.startswith("<frozen")
        return {"path": path, "file": short, "line": line, "function": function, "is_own": is_own, "code": ""}

    def _why_silent(self) -> str:
        if _status(self._process.pid).get("State", "").startswith("D"):
            where = read_text(f"/proc/{self._process.pid}/wchan").strip("0")
            return f"it is stuck in the kernel ({where or 'a driver or a file system'})"
        return "it did not answer"

    def answer(self) -> Message:
        why_not = "" if self.threads else self.why_not or self._why_silent()
        return {"rank": self._rank, "pid": self._process.pid, "threads": self.threads, "why_not": why_not}


def _await(askings: list[_Asking], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (askings := [asking for asking in askings if not asking.look()]) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _parse(text: str) -> list[tuple[str, list[tuple[str, int, str]]]]:
    """Each thread's name, empty for the main one, and its frames from the innermost."""
    for line in text.splitlines():
        if line.startswith("["):
            with contextlib.suppress(SyntaxError, ValueError):
                return sorted(ast.literal_eval(line))
    found = _FAULTHANDLER_FRAME.findall(text)
    frames = [(_unescape(file), int(line), _unescape(function)) for file, line, function in found]
    return [("", frames)] if frames else []


def _unescape(text: str) -> str:
    return _FAULTHANDLER_ESCAPE.sub(lambda match: chr(int(match[0][2:], 16)), text)


def _add_sources(frames: list[Message]) -> None:
    known: dict[tuple[str, int], str] = {}
    for frame in sorted(frames, key=lambda frame: not frame["is_own"]):
        place = (frame["path"], frame["line"])
        if place not in known:
            known[place] = _source_line(*place)
        frame["code"] = known[place]


def _source_line(path: str, number: int) -> str:
    # Opening a pipe, as in `python /dev/stdin`, would wait for a writer.
    if number < 1 or not os.path.isfile(path):
        return ""
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return next(itertools.islice(file, number - 1, None), "").strip()[:200]
    return ""
