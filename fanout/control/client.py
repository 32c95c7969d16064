"""A viewer's side of the controller: the job's live state, and a way to send commands.

It starts a controller whenever the job needs one and has none.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import socket
import time
from typing import Any

from fanout.agent.frames import PROTOCOL, Decoder, Message, encode_message
from fanout.control import sockets, standby
from fanout.control.progress import Progress
from fanout.control.state import JobState, apply, fold
from fanout.errors import FanoutError, UsageError
from fanout.store.event_log import read_events
from fanout.store.job_folder import JobFolder
from fanout.transport.base import Prompter

_MOST_CRASHES = 3
_TAKEOVER_SECONDS = 30.0
# poll takes milliseconds in a C int. Callers look at their own deadlines, and wait again.
_LONGEST_POLL = 86400.0


class Client:
    def __init__(
        self,
        folder: JobFolder,
        prompter: Prompter | None = None,
        *,
        may_launch: bool = False,
        owns_job: bool = False,
    ) -> None:
        """A job that is owned is killed when this client closes, or its process dies."""
        folder.check_format()
        self.folder = folder
        self.state = JobState(folder.id)
        self.events: list[Message] = []
        self.progress: Progress | None = None
        self.controller_pid: int | None = None
        self.grown: set[tuple[int, int]] | None = None
        """The nodes with new output since the reader last emptied this. None means any of them."""
        self._prompter = prompter
        self._may_launch = may_launch
        self._owns_job = owns_job
        self._connection: socket.socket | None = None
        self._decoder = Decoder()
        self._ids = itertools.count(1)
        self._unanswered: dict[int, Message] = {}
        self._answers: dict[int, Message] = {}
        self._stop: Message | None = None
        self._events_heard = 0
        self._crashes = 0
        self._open()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stop(self, grace: float | None) -> None:
        """Safe in a signal handler. It is said again to a controller that takes over."""
        self._stop = {"op": "stop", "grace": grace}
        self.send(self._stop)

    def send(self, command: Message) -> None:
        if self._connection:
            # If the controller has just died, reading will say so.
            with contextlib.suppress(OSError):
                self._connection.sendall(encode_message(command))

    def ask(self, op: str, *, timeout: float | None = None, **fields: Any) -> Message | None:
        """None if the job is over and done with, or the time is up."""
        request = {"op": op, "id": next(self._ids), **fields}
        self._unanswered[request["id"]] = request
        self.send(request)
        deadline = None if timeout is None else time.monotonic() + timeout
        while request["id"] not in self._answers and self._connection:
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                break
            self.poll(left)
        del self._unanswered[request["id"]]
        answer = self._answers.pop(request["id"], None)
        if answer and "refusal" in answer:
            raise UsageError(answer["refusal"])
        return answer

    def poll(self, timeout: float | None) -> None:
        """Take in what has happened, waiting up to `timeout` for something to."""
        if self._connection is None:
            return
        waiter = select.poll()
        waiter.register(self._connection, select.POLLIN)
        if not waiter.poll(None if timeout is None else min(max(timeout, 0), _LONGEST_POLL) * 1000):
            return
        try:
            data = self._connection.recv(1 << 20)
        except ConnectionError:
            data = b""
        for message, _ in self._decoder.messages(data):
            self._hear(message)
        if not data:
            self.close()
            self._count_crash()
            self._open()

    def _hear(self, message: Message) -> None:
        if "events" in message:
            for event in message["events"]:
                self._events_heard += 1
                if self._events_heard > len(self.events):
                    self.events.append(event)
                    apply(self.state, event)
            if self.grown is not None:
                self.grown.update(map(tuple, message.get("grown", ())))
            self.progress = Progress(**message["progress"]) if message.get("progress") else None
        elif "reply" in message:
            self._answers[message["reply"]] = message
        elif "question" in message and self._prompter:
            ask = self._prompter.secret if message["is_secret"] else self._prompter.confirm
            self.send({"op": "answer", "answer": ask(message["question"])})
        elif "protocol" in message:
            self.controller_pid = message["pid"]

    def _count_crash(self) -> None:
        """A controller that is killed says nothing. One with a bug would fail for ever."""
        with contextlib.suppress(OSError):
            said = self.folder.controller_log.read_text(errors="replace").strip()
            self._crashes = self._crashes + 1 if "Traceback" in said else 0
            if self._crashes >= _MOST_CRASHES:
                raise FanoutError(
                    f"the controller of job {self.folder.id} keeps failing: {said.splitlines()[-1]}",
                    f"its nodes carry on by themselves; the details are in {self.folder.controller_log}",
                )

    def _open(self) -> None:
        deadline = time.monotonic() + _TAKEOVER_SECONDS
        while True:
            if not self.folder.path.is_dir():
                raise FanoutError(f"job {self.folder.id} has been removed")
            self._read_history()
            if self.state.is_settled:
                return
            self._connection = self._connect() or self._start_controller()
            if self._connection:
                break
            if time.monotonic() > deadline:
                raise FanoutError(
                    f"the controller of job {self.folder.id} holds its lock and does not answer"
                )
            time.sleep(0.01)  # Another command is starting one, or the last is just leaving.
        self._decoder, self._events_heard = Decoder(), 0
        for command in (*filter(None, [self._stop]), *self._unanswered.values()):
            self.send(command)

    def _connect(self) -> socket.socket | None:
        connection = sockets.connect(self.folder.socket)
        hello = {
            "op": "hello",
            "protocol": PROTOCOL,
            "can_prompt": bool(self._prompter),
            "ssh_agent": os.environ.get("SSH_AUTH_SOCK"),
            "owns_job": self._owns_job,
        }
        if connection:
            with contextlib.suppress(OSError):
                connection.sendall(encode_message(hello))
        return connection

    def _read_history(self) -> None:
        self.events = read_events(self.folder.events)
        self.state = fold(self.folder.id, self.events)
        self.grown, self.progress, self.controller_pid = None, None, None

    def _start_controller(self) -> socket.socket | None:
        """The lock and the socket are made here and handed over, so nobody has to wait for either."""
        try:
            lock = self.folder.try_lock()
            if lock is None:
                return None
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(os.close, lock)
                listener = cleanup.enter_context(sockets.listen(self.folder.socket))
                log = cleanup.enter_context(self.folder.controller_log.open("wb"))
                connection = self._connect()
                descriptors = [lock, listener.fileno(), log.fileno()]
                standby.take().hand_over(str(self.folder.path), descriptors, may_launch=self._may_launch)
        except OSError as error:
            raise FanoutError(f"cannot start a controller for job {self.folder.id}: {error}") from None
        return connection
