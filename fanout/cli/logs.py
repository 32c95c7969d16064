"""`fanout logs`."""

from __future__ import annotations

import click

from fanout.api import jobs
from fanout.cli.arguments import checked_by, job_argument
from fanout.cli.job_view import JobView, OutputView
from fanout.cli.log_view import LabelledView, RawView
from fanout.cli.problems import problem_lines, show_lines
from fanout.cli.prompts import prompter
from fanout.cli.screen import say
from fanout.control.client import Client
from fanout.control.state import AttemptState, RankState
from fanout.errors import Problem, UsageError
from fanout.hosts.ranges import fold_numbers, parse_numbers
from fanout.store.home import find_job


def _check_choice(client: Client, ranks: list[int] | None, attempt: int | None, *, raw: bool) -> None:
    attempts = client.state.attempts
    if attempt is not None and attempt >= max(len(attempts), 1):
        raise UsageError(
            f"job {client.folder.id} has no attempt {attempt}", f"its last is {len(attempts) - 1}"
        )
    present = {rank for one in attempts for rank in one.ranks}
    if present and (unknown := sorted(set(ranks or ()) - present)):
        raise UsageError(
            f"job {client.folder.id} has no rank {fold_numbers(unknown)}",
            f"its ranks are {fold_numbers(sorted(present))}",
        )
    if raw and present and len(set(ranks or present)) > 1:
        raise UsageError("--raw gives one rank's bytes", "choose it with --rank")


def _tell_of_incomplete(client: Client) -> None:
    nodes = (
        node for attempt in client.state.attempts for node in attempt.nodes.values() if not node.is_drained
    )
    problems = [
        Problem(node.host.label, node.unreachable.what if node.unreachable else "the head has no room for it")
        for node in nodes
        if node.unreachable or node.is_set_aside
    ]
    if problems:
        say("fanout: warning: the latest output of some nodes is not here yet", "yellow")
        show_lines(problem_lines(problems))


@click.command("logs")
@job_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends. Ctrl-C ends only this view.")
@click.option(
    "--rank", "ranks", metavar="RANKS", callback=checked_by(parse_numbers), help="Only these: 0,4-7."
)
@click.option("--attempt", type=click.IntRange(0), metavar="N", help="Only this attempt, counted from 0.")
@click.option("--raw", is_flag=True, help="One rank's bytes exactly, without labels.")
def command(job: str | None, follow: bool, ranks: list[int] | None, attempt: int | None, raw: bool) -> None:
    """Show the output of JOB, or of the newest job, from its start."""
    chosen = set(ranks or ())

    def selection(its_attempt: AttemptState, rank: RankState) -> bool:
        return attempt in (None, its_attempt.number) and (not chosen or rank.rank in chosen)

    with Client(find_job(job), prompter()) as client:
        if follow:
            JobView(client).follow(until=lambda: bool(client.state.attempts))
        if not follow or client.state.ended_at is not None:
            jobs.catch_up(client, with_output=True)
        _check_choice(client, ranks, attempt, raw=raw)
        output: OutputView = RawView(client, selection) if raw else LabelledView(client, selection)
        if not follow:
            output.finish()
            _tell_of_incomplete(client)
            return
        view = JobView(client, output)
        view.follow()
        if not raw:
            _tell_of_incomplete(client)
            view.conclude()
