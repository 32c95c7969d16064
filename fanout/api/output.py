"""A job's output as whole lines, in time order, while it runs and after it has ended."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fanout.agent.frames import STDERR, STDOUT, Chunk
from fanout.control.client import Client
from fanout.control.state import AttemptState, RankState
from fanout.store.lines import LineAssembler
from fanout.store.log_reader import Gap, LogReader, Source

# Read at one go, between looks at the job's state.
_BATCH_BYTES = 1 << 20
# How long a line may wait for its end before it is shown without.
_UNFINISHED_SECONDS = 1.0


class Text(NamedTuple):
    attempt: int
    rank: RankState
    host: str
    stream: int
    time: float
    data: bytes


@dataclass(frozen=True)
class Missing:
    host: str
    size: int


@dataclass(frozen=True)
class NewAttempt:
    number: int


Item = Text | Missing | NewAttempt
Selection = Callable[[AttemptState, RankState], bool]


def everything(attempt: AttemptState, rank: RankState) -> bool:
    return True


class RawOutput:
    """Chunks as the ranks wrote them."""

    def __init__(
        self, client: Client, selection: Selection = everything, streams: tuple[int, ...] = (STDOUT, STDERR)
    ) -> None:
        self._client = client
        self._streams = streams
        self._selection = selection
        self._reader = LogReader()
        self._selected: list[set[int]] = []
        self._attempt = 0

    @property
    def has_more(self) -> bool:
        return self._reader.has_more

    def read(self) -> Iterator[Item]:
        self._look_for_more()
        state = self._client.state
        for source, entry in self._reader.read(_BATCH_BYTES):
            yield from self._move_to(source.attempt)
            attempt = state.attempts[source.attempt]
            host = attempt.nodes[source.node].host.label
            if isinstance(entry, Gap):
                yield Missing(host, entry.size)
            elif entry.stream in self._streams and entry.rank in self._selected[source.attempt]:
                yield self._text(attempt, host, entry)
        if not self.has_more:
            yield from self._move_to(len(state.relaunches))

    def _text(self, attempt: AttemptState, host: str, chunk: Chunk) -> Text:
        return Text(attempt.number, attempt.ranks[chunk.rank], host, chunk.stream, chunk.time, chunk.data)

    def _move_to(self, attempt: int) -> Iterator[NewAttempt]:
        while self._attempt < attempt:
            self._attempt += 1
            yield NewAttempt(self._attempt)

    def _look_for_more(self) -> None:
        client = self._client
        for attempt in client.state.attempts[len(self._selected) :]:
            ranks = [rank for rank in attempt.ranks.values() if self._selection(attempt, rank)]
            self._selected.append({rank.rank for rank in ranks})
            for node in {rank.node for rank in ranks}:
                folder = client.folder.output(attempt.number, node)
                self._reader.add(Source(attempt.number, node, folder, attempt.nodes[node].clock_offset))
        grown, client.grown = client.grown, set()
        if grown is None or client.state.ended_at is not None:
            self._reader.look_everywhere()
        for key in grown or ():
            self._reader.look_again(*key)


@dataclass
class _Stream:
    last: Text
    assembler: LineAssembler
    waiting_since: float | None = None


class LineOutput:
    """Each Text holds whole lines of one rank, so that no two ranks ever share a line."""

    def __init__(self, client: Client, selection: Selection = everything) -> None:
        self._client = client
        self._raw = RawOutput(client, selection)
        self._streams: dict[tuple[int, int, int], _Stream] = {}
        self._waiting: dict[tuple[int, int, int], _Stream] = {}

    @property
    def has_more(self) -> bool:
        return self._raw.has_more

    @property
    def has_unfinished(self) -> bool:
        return bool(self._waiting)

    def read(self) -> Iterator[Item]:
        for item in self._raw.read():
            if isinstance(item, Text):
                if not self._is_shutdown_noise(item) and (lines := self._assemble(item)):
                    yield item._replace(data=lines)
                continue
            # A line must not be joined across a gap, or across attempts.
            yield from self.finish(item.host if isinstance(item, Missing) else None)
            yield item

    def overdue(self, bar_seconds: float) -> Iterator[Text]:
        """Unfinished lines that have waited long enough. A progress bar waits `bar_seconds`."""
        now = time.monotonic()
        for key, stream in list(self._waiting.items()):
            patience = bar_seconds if stream.assembler.is_redrawn else _UNFINISHED_SECONDS
            if now - (stream.waiting_since or now) >= patience:
                stream.waiting_since = None
                del self._waiting[key]
                if line := stream.assembler.flush():
                    yield stream.last._replace(data=line)

    def progress_bars(self) -> list[Text]:
        bars = (stream for _, stream in sorted(self._waiting.items()) if stream.assembler.is_redrawn)
        return [stream.last._replace(data=stream.assembler.unfinished) for stream in bars]

    def finish(self, host: str | None = None) -> Iterator[Text]:
        for key, stream in list(self._streams.items()):
            if host in (None, stream.last.host):
                del self._streams[key]
                self._waiting.pop(key, None)
                if line := stream.assembler.flush(is_last=True):
                    yield stream.last._replace(data=line)

    def _assemble(self, text: Text) -> bytes:
        key = (text.attempt, text.rank.rank, text.stream)
        stream = self._streams.get(key) or self._streams.setdefault(key, _Stream(text, LineAssembler()))
        lines = stream.assembler.feed(text.data)
        stream.last = text._replace(data=b"")
        if text.data.endswith(b"\n"):
            stream.waiting_since = None
            self._waiting.pop(key, None)
        elif lines or stream.waiting_since is None:
            stream.waiting_since = time.monotonic()
            self._waiting[key] = stream
        return lines

    def _is_shutdown_noise(self, text: Text) -> bool:
        """Paddle's servers answer the SIGTERM that ends a good job with a "FatalError" trace."""
        if text.stream != STDERR or text.rank.role == "trainer":
            return False
        attempt = self._client.state.attempts[text.attempt]
        stopping = attempt.nodes[text.rank.node].stopping
        return bool(attempt.stop and attempt.stop.reason == "done" and stopping and text.time >= stopping[1])
