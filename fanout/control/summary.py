"""One line's worth about a job. An ended job's is saved, so that `ps` need not read its history."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from fanout.store.job_folder import JobFolder, read_json, write_json

if TYPE_CHECKING:
    from fanout.control.state import JobState
    from fanout.plan.spec import JobSpec


@dataclass(frozen=True)
class Summary:
    id: str
    name: str | None
    state: str
    created: float
    ended: float | None
    hosts: list[str]
    ranks: int
    command: list[str]
    is_settled: bool


def summarise(folder: JobFolder, spec: JobSpec, state: JobState) -> Summary:
    from fanout.plan.secrets import mask_text, spec_secrets

    attempt, secrets = state.attempt, spec_secrets(spec)
    hosts = [node.host for node in attempt.nodes.values()] if attempt else spec.hosts
    return Summary(
        folder.id,
        folder.name,
        state.phase,
        folder.created,
        state.ended_at,
        [host.label for host in hosts],
        len(attempt.ranks) if attempt else 0,
        [mask_text(word, secrets) for word in spec.command.words],
        state.is_settled,
    )


def save_summary(folder: JobFolder, spec: JobSpec, state: JobState) -> None:
    summary = asdict(summarise(folder, spec, state))
    if read_json(folder.summary) != summary:
        write_json(folder.summary, summary)


def saved_summary(folder: JobFolder) -> Summary | None:
    try:
        return Summary(**read_json(folder.summary))
    except TypeError:
        return None
