"""Between attempts: preparing the next one, or ending the job."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from fanout.agent.folders import MAPPING_FILE
from fanout.control import policy
from fanout.control.fleet import gather
from fanout.control.prepare import Prepared, prepare, spec_secrets
from fanout.control.state import AttemptState
from fanout.control.verdict import RankEnd, Verdict, judge
from fanout.errors import FanoutError, LaunchError, Problem
from fanout.plan.mapping import apply_mapping
from fanout.plan.model import Attempt
from fanout.plan.secrets import mask_text
from fanout.plan.spec import JobSpec
from fanout.store.job_folder import write_json

if TYPE_CHECKING:
    from fanout.control.controller import Controller


class Attempts:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._state = controller.state
        self._is_busy = False

    def resume(self, *, may_launch: bool) -> None:
        """`fanout status`, days after a launch was cut short, must not start the job."""
        state = self._state
        if not (may_launch or state.attempts or state.ended_at or state.launch_problems):
            self._fail([Problem("", "its controller ended during the launch", hint="run the job again")])

    def advance(self) -> None:
        """Called while no attempt is under way."""
        state, controller = self._state, self._controller
        is_between = state.attempt is None or state.next_attempt is not None
        if is_between and (state.user_stop or state.launch_problems):
            self._end(judge(state))
        elif self._is_busy:
            return
        elif is_between:
            self._is_busy = True
            restarts = state.next_attempt["restarts"] if state.next_attempt else 0
            attempt = Attempt(state.id, len(state.attempts), restarts)
            controller.in_background(partial(self._prepare, self._spec(), attempt))
        else:
            self._conclude(state.attempts[-1], judge(state))

    def _spec(self) -> JobSpec:
        spec = self._controller.request.spec
        return apply_mapping(spec, self._state.mapping, "the mapping") if self._state.mapping else spec

    def _conclude(self, attempt: AttemptState, verdict: Verdict) -> None:
        spec = self._spec()
        if self._state.user_stop or verdict.leftovers:
            self._end(verdict)
        elif reason := policy.lost_port(self._state, verdict):
            self._again(f"{reason}; starting again on fresh ports", attempt.restarts)
        elif verdict.outcome == "succeeded" and spec.mapping and not spec.mapping.is_mapped:
            self._is_busy = True
            self._controller.in_background(partial(self._fetch_mapping, spec, attempt))
        else:
            self._end(verdict)

    def _again(self, reason: str, restarts: int, **more: object) -> None:
        self._is_busy = False
        verdict = msgspec.to_builtins(self._masked(judge(self._state)))
        self._controller.record(
            {"kind": "again", "reason": reason, "restarts": restarts, "verdict": verdict, **more}
        )

    def _prepare(self, spec: JobSpec, attempt: Attempt) -> Callable[[], None]:
        controller = self._controller
        try:
            prepared = prepare(
                spec, attempt, controller.fleet, controller.folder.code, controller.viewers.show_progress
            )
        except LaunchError as error:
            return partial(self._fail, list(error.problems))
        except FanoutError as error:
            return partial(self._fail, [Problem("", error.message, hint=error.hint)])
        except OSError as error:
            return partial(self._fail, [Problem("", f"on the head: {error}")])
        with contextlib.suppress(OSError):
            write_json(controller.folder.plan(attempt.number), msgspec.to_builtins(prepared.plan))
        return partial(self._start, prepared)

    def _start(self, prepared: Prepared) -> None:
        self._is_busy = False
        self._controller.viewers.show_progress(None)
        if self._state.ended_at is None and not self._state.user_stop:
            self._controller.start_attempt(prepared)

    def _fail(self, problems: list[Problem]) -> None:
        self._is_busy = False
        if self._state.ended_at is None:
            self._controller.record({"kind": "launch_failed", "problems": [asdict(one) for one in problems]})

    def _fetch_mapping(self, spec: JobSpec, attempt: AttemptState) -> Callable[[], None]:
        node = attempt.nodes[min(attempt.nodes)]
        folder = attempt.address_of(node)
        path = f"{folder['root']}/{folder['name']}/{MAPPING_FILE}"
        links, problems = self._controller.fleet.connect_all([node.host])
        answers = gather({0: links[0].call("outputs.read", path=path, offset=0)} if links else {}, problems)
        try:
            if not answers:
                hint = "Paddle writes it when a static-graph script with semi_auto set calls minimize()"
                said = problems[0].what
                raise LaunchError(
                    [Problem(node.host.label, "the first phase left no rank mapping", said, hint)]
                )
            mapping = answers[0]["blob"].decode("utf-8", "replace")
            apply_mapping(spec, mapping, f"the mapping from {node.host.label}")
        except LaunchError as error:
            return partial(self._end, Verdict("not_started", problems=error.problems))
        except FanoutError as error:
            return partial(self._end, Verdict("not_started", problems=(Problem("", error.message),)))
        return partial(self._again, "the ranks are mapped; starting them", attempt.restarts, mapping=mapping)

    def _end(self, verdict: Verdict) -> None:
        self._controller.end(self._masked(verdict))

    def _masked(self, verdict: Verdict) -> Verdict:
        secrets = spec_secrets(self._controller.request.spec)

        def mask(ends: tuple[RankEnd, ...]) -> tuple[RankEnd, ...]:
            return tuple(replace(end, words=mask_text(end.words, secrets)) for end in ends)

        return replace(verdict, culprits=mask(verdict.culprits), also_failed=mask(verdict.also_failed))
