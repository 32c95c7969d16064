"""`fanout status`."""

from __future__ import annotations

import time
from dataclasses import asdict

import click

from fanout.api import jobs
from fanout.api.status import JobStatus, RankStatus, job_status
from fanout.cli import wording
from fanout.cli.arguments import job_argument, json_option
from fanout.cli.problems import problem_lines
from fanout.cli.prompts import prompter
from fanout.cli.ps import STATE_STYLES
from fanout.cli.screen import show, show_json
from fanout.cli.tables import Cell, show_table
from fanout.cli.verdicts import verdict_json, verdict_lines
from fanout.control.client import Client
from fanout.errors import Problem
from fanout.store.home import find_job


def _row(rank: RankStatus) -> list[Cell]:
    ending = rank.signal or ("" if rank.code in (None, 0) else f"code {rank.code}")
    state = f"{rank.state} ({ending})" if ending and rank.state == "failed" else rank.state
    return [
        str(rank.rank),
        rank.host,
        f"{rank.role} {rank.role_rank}",
        ",".join(rank.devices),
        str(rank.pid or ""),
        (state, STATE_STYLES.get(rank.state, "")),
    ]


def _show(status: JobStatus) -> None:
    took = (status.ended or time.time()) - status.created
    name = f" ({status.name})" if status.name else ""
    attempt = f", attempt {status.attempt}" if status.attempt else ""
    show(
        f"job {status.id}{name}: {status.state.replace('_', ' ')}, {wording.duration(took)}{attempt}", "bold"
    )
    if status.ranks:
        show_table(["RANK", "HOST", "ROLE", "DEVICES", "PID", "STATE"], map(_row, status.ranks))
    if status.verdict:
        lines = (
            verdict_lines(status.id, status.verdict, took)
            if status.state != "succeeded" or status.verdict.leftovers
            else ()
        )
    else:
        lines = problem_lines(
            Problem(n.host, f"{n.state.replace('_', ' ')}: {n.problem}") for n in status.nodes if n.problem
        )
    for text, style in lines:
        show(text, style)


@click.command("status")
@job_argument
@json_option
def command(job: str | None, as_json: bool) -> None:
    """Show the ranks of JOB, or of the newest job, and how it ended."""
    with Client(find_job(job), prompter()) as client:
        jobs.catch_up(client)
        status = job_status(client)
    if as_json:
        show_json({**asdict(status), "verdict": verdict_json(status.verdict) if status.verdict else None})
    else:
        _show(status)
