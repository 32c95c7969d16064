"""What follows from a job's state: when to release, stop or launch again. No I/O."""

from __future__ import annotations

import re
from dataclasses import dataclass

from fanout.agent.frames import Message
from fanout.agent.supervisor import CULPRIT_PATIENCE
from fanout.control.state import AttemptState, JobState
from fanout.control.verdict import SERVER_HEAD_START, Verdict
from fanout.plan.spec import JobSpec

RESTART_STATUS = 102

_MOST_PORT_RELAUNCHES = 3
# Frameworks bind their ports as they start. A later clash is about some other port.
_START_UP_SECONDS = 600.0
_PORT_IN_USE = re.compile(r"address already in use|EADDRINUSE|fail(ed)? to (listen|bind)", re.IGNORECASE)


@dataclass(frozen=True)
class Due:
    """An intent, and the time from which it holds."""

    at: float
    event: Message


def next_intent(attempt: AttemptState, spec: JobSpec) -> Due | None:
    """For an attempt that is under way."""
    if attempt.stop:
        return None

    def stop(at: float, reason: str) -> Due:
        return Due(at, {"kind": "stop", "reason": reason, "grace": spec.limits.grace})

    if attempt.has_all_trainers and not attempt.unfinished_trainers:
        # A collective job's nodes end by themselves, and may give a rank's children their grace.
        return stop(0, "done") if spec.servers else None
    if attempt.first_fault_at is not None:
        return stop(0, "failure")
    waits = [rank.exit.time + CULPRIT_PATIENCE for rank in attempt.failures[:1] if rank.exit]
    for rank in attempt.early_servers[:1] if attempt.unfinished_trainers else ():
        waits.append(rank.exit.time + SERVER_HEAD_START if rank.exit and attempt.is_released else 0)
    if waits:
        return stop(min(waits), "failure")
    if not attempt.is_released and not attempt.unheard_servers:
        return Due(0, {"kind": "released", "attempt": attempt.number})
    return None


def lost_port(state: JobState, verdict: Verdict) -> str | None:
    """Why to launch again on fresh ports, if another program took one between our check and the bind."""
    attempt = state.attempts[-1]
    relaunches = sum(earlier.restarts == attempt.restarts for earlier in state.attempts) - 1
    if verdict.outcome != "failed" or relaunches >= _MOST_PORT_RELAUNCHES:
        return None
    for rank in (*attempt.failures, *attempt.early_servers):
        node, exit = attempt.nodes[rank.node], rank.exit
        if exit is None or exit.time - attempt.time > _START_UP_SECONDS:
            continue
        lines = f"{exit.stderr}\n{exit.stdout}".splitlines()
        complaints = "\n".join(filter(_PORT_IN_USE.search, lines))
        says_so = bool(complaints)
        for port in node.picked_ports:
            is_taken = port in node.taken_ports
            is_named = re.search(rf"\b{port}\b", complaints)
            if (is_taken and (says_so or rank.role == "server")) or is_named:
                return f"another program took port {port} on {node.host.label}"
    return None
