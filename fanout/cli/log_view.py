"""Ranks' output on the screen: each line behind its label, on the stream that it came from."""

from __future__ import annotations

import shutil
from collections.abc import Iterable

import msgspec

from fanout.api.output import Item, LineOutput, Missing, RawOutput, Selection, Text
from fanout.cli import screen, wording
from fanout.cli.problems import show_lines
from fanout.cli.verdicts import verdict_lines
from fanout.control.client import Client
from fanout.control.verdict import Verdict

_LABEL_COLOURS = ("36", "32", "35", "34", "33", "96", "92", "95", "94", "93")
# How often a progress bar leaves a line, where it cannot be drawn in place.
_BAR_SECONDS = 10.0
_RESET = b"\x1b[0m"


def _tell(client: Client, item: Item) -> None:
    if isinstance(item, Missing):
        screen.say(f"fanout: {item.host}: {wording.size(item.size)} of the log are missing here", "yellow")
    elif not isinstance(item, Text):
        relaunch = client.state.relaunches[item.number - 1]
        verdict = msgspec.convert(relaunch["verdict"], Verdict)
        if verdict.outcome in ("failed", "lost", "timed_out"):
            show_lines(verdict_lines(client.folder.id, verdict, None, item.number - 1))
        screen.say(f"fanout: attempt {item.number}: {relaunch['reason']}", "bold")


class RawView:
    def __init__(self, client: Client, selection: Selection) -> None:
        self._client = client
        self._output = RawOutput(client, selection)

    def update(self) -> float | None:
        """Shows what is new, and returns how soon to be called again if nothing happens."""
        for item in self._output.read():
            if isinstance(item, Text):
                screen.write(item.stream, item.data)
            else:
                _tell(self._client, item)
        return 0 if self._output.has_more else None

    def live_lines(self) -> list[str]:
        return []

    def finish(self) -> None:
        while self.update() == 0:
            pass


class LabelledView:
    def __init__(self, client: Client, selection: Selection) -> None:
        self._client = client
        self._output = LineOutput(client, selection)
        self._labels: dict[tuple[int, int, int], bytes] = {}
        self._widths: dict[int, int] = {}
        self._has_colour = {stream: screen.has_colour(stream) for stream in (screen.STDOUT, screen.STDERR)}

    def update(self) -> float | None:
        self._print(self._output.read())
        if self._output.has_more:
            return 0
        self._print(self._output.overdue(float("inf") if screen.live_area.is_available else _BAR_SECONDS))
        return 0.25 if self._output.has_unfinished else None

    def live_lines(self) -> list[str]:
        bars = [bar for bar in self._output.progress_bars() if bar.data]
        most = max(shutil.get_terminal_size().lines // 3, 1)
        lines = [
            self._render(bar._replace(stream=screen.STDERR, data=bar.data + b"\n")) for bar in bars[:most]
        ]
        more = [f"and {wording.counted(len(bars) - most, 'more bar')}"] if len(bars) > most else []
        return [line.decode().rstrip("\n") for line in lines] + more

    def finish(self) -> None:
        while self.update() == 0:
            pass
        self._print(self._output.finish())

    def _print(self, items: Iterable[Item]) -> None:
        stream = screen.STDOUT
        pending: list[bytes] = []

        def flush() -> None:
            if pending:
                screen.live_area.clear()
                screen.write(stream, b"".join(pending))
                pending.clear()

        for item in items:
            if not isinstance(item, Text):
                flush()
                _tell(self._client, item)
                continue
            if item.stream != stream:
                flush()
                stream = item.stream
            pending.append(self._render(item))
        flush()

    def _render(self, text: Text) -> bytes:
        label = self._label(text)
        data = screen.harmless(text.data, keep_colour=self._has_colour[text.stream])
        # One rank's colour must not run on into another's line.
        end = _RESET + b"\n" if self._has_colour[text.stream] and b"\x1b" in data else b"\n"
        return label + data[:-1].replace(b"\n", end + label) + end

    def _label(self, text: Text) -> bytes:
        key = (text.attempt, text.rank.rank, text.stream)
        if key not in self._labels:
            label = screen.plain(f"[{text.host} {text.rank.role} {text.rank.role_rank}]")
            width = self._width(text.attempt) if screen.is_terminal(text.stream) else 0
            colour = _LABEL_COLOURS[text.rank.rank % len(_LABEL_COLOURS)]
            self._labels[key] = f"{screen.paint(label.ljust(width), colour, text.stream)} ".encode()
        return self._labels[key]

    def _width(self, number: int) -> int:
        if number not in self._widths:
            attempt = self._client.state.attempts[number]
            self._widths[number] = max(
                len(f"[{attempt.nodes[rank.node].host.label} {rank.role} {rank.role_rank}]")
                for rank in attempt.ranks.values()
            )
        return self._widths[number]
