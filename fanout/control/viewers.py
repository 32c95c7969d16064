"""The controller's side of its viewers: it tells them what happens, and asks its questions through them.

Output does not pass through here. Viewers read it from the job's folder, so a stalled one holds up nothing.
"""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import asdict

from fanout.agent.frames import PROTOCOL, Decoder, FrameError, Message, encode_message
from fanout.control.progress import Progress

_EVENTS_PER_MESSAGE = 500
# A viewer looks over the whole job after each message, so those of a large job come less often.
_PAUSE_SECONDS_PER_NODE = 0.0002


class Viewer:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.can_prompt = False
        self.owns_job = False
        self.is_gone = False
        self.events_sent = 0
        self.grown: set[tuple[int, int]] = set()
        self.progress: Progress | None = None
        self.outbox: list[Message] = []
        self.answers: queue.SimpleQueue[Message | None] = queue.SimpleQueue()


class Viewers:
    def __init__(
        self,
        listener: socket.socket,
        events: list[Message],
        on_command: Callable[[Viewer, Message], None],
        nodes: int,
    ) -> None:
        """`events` is the controller's own list, which only grows."""
        self._listener = listener
        self._events = events
        self._pause = nodes * _PAUSE_SECONDS_PER_NODE
        self._published = len(events)
        self._on_command = on_command
        self._viewers: list[Viewer] = []
        self._progress: Progress | None = None
        self._changed = threading.Condition()
        self._asking = threading.Lock()
        self.has_been_greeted = threading.Event()
        threading.Thread(target=self._accept, name="viewers", daemon=True).start()

    def publish_events(self) -> None:
        with self._changed:
            if self._published < len(self._events):
                self._published = len(self._events)
                self._changed.notify_all()

    def announce_output(self, attempt: int, node: int) -> None:
        with self._changed:
            for viewer in self._viewers:
                viewer.grown.add((attempt, node))
            self._changed.notify_all()

    def show_progress(self, progress: Progress | None) -> None:
        with self._changed:
            self._progress = progress
            self._changed.notify_all()

    def tell(self, viewer: Viewer, message: Message) -> None:
        """Arrives after all events that have been published."""
        with self._changed:
            viewer.outbox.append(message)
            self._changed.notify_all()

    def confirm(self, question: str) -> bool | None:
        answer = self._ask(question, is_secret=False)
        return None if answer is None else bool(answer)

    def secret(self, question: str) -> str | None:
        answer = self._ask(question, is_secret=True)
        return None if answer is None else str(answer)

    def finish(self, patience: float) -> None:
        """Give viewers a moment to take the last events. One that is late reads them from the folder."""
        with self._changed:
            self._changed.wait_for(lambda: not any(map(self._has_news, self._viewers)), patience)

    def _ask(self, question: str, *, is_secret: bool) -> object:
        with self._asking:
            for viewer in reversed(list(self._viewers)):
                if viewer.can_prompt and not viewer.is_gone:
                    self.tell(viewer, {"question": question, "is_secret": is_secret})
                    if (answer := viewer.answers.get()) is not None:
                        return answer["answer"]
        return None

    def _accept(self) -> None:
        while True:
            try:
                viewer = Viewer(self._listener.accept()[0])
            except OSError:
                time.sleep(0.1)  # Out of descriptors, for now.
                continue
            with self._changed:
                self._viewers.append(viewer)
            threading.Thread(target=self._read, args=(viewer,), daemon=True).start()
            threading.Thread(target=self._write, args=(viewer,), daemon=True).start()

    def _read(self, viewer: Viewer) -> None:
        decoder = Decoder()
        with contextlib.suppress(OSError, FrameError):
            while data := viewer.connection.recv(65536):
                for message, _ in decoder.messages(data):
                    self._hear(viewer, message)
        with self._changed:
            viewer.is_gone = True
            self._viewers.remove(viewer)
            self._changed.notify_all()
        viewer.answers.put(None)
        if viewer.owns_job:
            self._on_command(viewer, {"op": "stop", "grace": 0})

    def _hear(self, viewer: Viewer, message: Message) -> None:
        if message["op"] == "answer":
            viewer.answers.put(message)
            return
        if message["op"] == "hello":
            viewer.can_prompt = message["can_prompt"]
            viewer.owns_job = message["owns_job"]
            # The agent of the terminal that started the job may be long gone.
            if message["ssh_agent"]:
                os.environ["SSH_AUTH_SOCK"] = message["ssh_agent"]
            self.has_been_greeted.set()
        self._on_command(viewer, message)

    def _has_news(self, viewer: Viewer) -> bool:
        is_behind = viewer.events_sent < self._published or viewer.progress is not self._progress
        return is_behind or bool(viewer.grown or viewer.outbox)

    def _write(self, viewer: Viewer) -> None:
        with viewer.connection, contextlib.suppress(OSError):
            viewer.connection.sendall(encode_message({"protocol": PROTOCOL, "pid": os.getpid()}))
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: viewer.is_gone or self._has_news(viewer))
                    if viewer.is_gone:
                        return
                    end = min(self._published, viewer.events_sent + _EVENTS_PER_MESSAGE)
                    messages, is_up_to_date = self._take_news(viewer, end), end == self._published
                viewer.connection.sendall(b"".join(map(encode_message, messages)))
                with self._changed:
                    viewer.events_sent = end
                    self._changed.notify_all()
                if is_up_to_date:
                    time.sleep(self._pause)

    def _take_news(self, viewer: Viewer, end: int) -> list[Message]:
        news: Message = {"events": self._events[viewer.events_sent : end]}
        if end < self._published:
            return [news]
        viewer.progress = self._progress
        news |= {"grown": list(viewer.grown), "progress": asdict(self._progress) if self._progress else None}
        viewer.grown.clear()
        messages, viewer.outbox = [news, *viewer.outbox], []
        return messages
