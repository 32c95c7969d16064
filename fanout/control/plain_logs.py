"""`--log-dir`: the plain files that Paddle's launchers write, made from the mirrored output."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from fanout.agent.folders import TABLES_FILE
from fanout.agent.frames import RESULTS, Chunk
from fanout.control.state import AttemptState, JobState, NodeState
from fanout.plan.spec import JobSpec
from fanout.store.job_folder import JobFolder, read_json, write_json
from fanout.store.log_reader import LogReader, Source

_NAMES = {"trainer": "workerlog", "server": "serverlog", "heter": "heterlog", "coordinator": "coordinator"}
# At one go, on the controller's own thread.
_BATCH_BYTES = 8 << 20


class PlainLogs:
    """Files are appended to, as Paddle does. A new controller skips what the last one wrote."""

    def __init__(
        self, folder: JobFolder, spec: JobSpec, state: JobState, warn: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._directory = Path(spec.log_dir) if spec.log_dir else None
        self._state = state
        self._warn = warn
        self._reader = LogReader()
        self._names: list[dict[int, str]] = []
        self._growing: list[tuple[int, NodeState]] = []
        self._already_written: dict[str, int] = {}

    def write_some(self) -> None:
        if self._directory is None:
            return
        try:
            for attempt in self._state.attempts[len(self._names) :]:
                self._begin(self._directory, attempt)
            self._look_for_more()
            self._append(self._directory)
        except OSError as error:
            self._warn(
                f"--log-dir: cannot write in {self._directory} ({error.strerror}); `fanout logs` has it all"
            )
            self._directory = None

    def write_all(self) -> None:
        self.write_some()
        while self._directory and self._reader.has_more:
            self.write_some()

    def _look_for_more(self) -> None:
        """Not everywhere: after a thousand restarts that would be all that the controller does."""
        for attempt, node in self._growing:
            self._reader.look_again(attempt, node.index)
        self._growing = [(attempt, node) for attempt, node in self._growing if not node.is_drained]

    def _begin(self, directory: Path, attempt: AttemptState) -> None:
        is_search = attempt.is_mapping_search
        names = {
            rank.rank: f"{'prelaunchlog' if is_search else _NAMES[rank.role]}.{rank.role_rank}"
            for rank in attempt.ranks.values()
        }
        starts = read_json(self._folder.plain_log_starts) or {}
        for name in set(names.values()) - self._already_written.keys():
            (directory / name).touch()
            size = (directory / name).stat().st_size
            self._already_written[name] = max(size - starts.setdefault(name, size), 0)
        write_json(self._folder.plain_log_starts, starts)
        endpoints = "\n".join(self._trainer_endpoints(attempt))
        (directory / "endpoints.log").write_text(f"PADDLE_TRAINER_ENDPOINTS: \n{endpoints}")
        if self._state.mapping:
            (directory / "auto_parallel_rank_mapping.json").write_text(self._state.mapping)
        self._names.append(names)
        self._growing += [(attempt.number, node) for node in attempt.nodes.values()]
        for node in attempt.nodes:
            self._reader.add(Source(attempt.number, node, self._folder.output(attempt.number, node)))

    def _trainer_endpoints(self, attempt: AttemptState) -> list[str]:
        """Without SSH, the state has only this node's ranks, and the nodes may share the folder."""
        if not attempt.has_all_trainers and (plan := read_json(self._folder.plan(attempt.number))):
            return list(json.loads(plan["files"][TABLES_FILE])["endpoints"]["trainer"])
        return [rank.endpoint for rank in attempt.ranks.values() if rank.role == "trainer"]

    def _append(self, directory: Path) -> None:
        pieces = defaultdict(list)
        for source, entry in self._reader.read(_BATCH_BYTES):
            if isinstance(entry, Chunk) and entry.stream != RESULTS:
                pieces[self._names[source.attempt][entry.rank]].append(entry.data)
        for name, parts in pieces.items():
            data = b"".join(parts)
            skipped = min(self._already_written[name], len(data))
            self._already_written[name] -= skipped
            with (directory / name).open("ab") as file:
                file.write(data[skipped:])
