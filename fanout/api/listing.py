"""A summary of each job. `fanout ps` starts quickly only while this imports little for ended jobs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from fanout.control.summary import Summary, saved_summary, summarise
from fanout.errors import FanoutError
from fanout.store.job_folder import JobFolder

if TYPE_CHECKING:
    from fanout.transport.base import Prompter

# A listing must not hang on a node that does not answer. The state then says what is known so far.
CATCH_UP_SECONDS = 10.0


def summaries(
    folders: Sequence[JobFolder], prompter: Prompter | None, *, catch_up_above: int = 0
) -> list[Summary]:
    """The nodes are asked only if more than `catch_up_above` jobs may still be running."""
    found = {folder.id: saved_summary(folder) for folder in folders}
    if unsaved := [folder for folder in folders if found[folder.id] is None]:
        found.update({one.id: one for one in _live_summaries(unsaved, prompter, catch_up_above)})
    return [summary for summary in found.values() if summary]


def _live_summaries(
    folders: Sequence[JobFolder], prompter: Prompter | None, catch_up_above: int
) -> Iterator[Summary]:
    import msgspec

    from fanout.control.client import Client
    from fanout.plan.spec import JobSpec

    deadline = time.monotonic() + CATCH_UP_SECONDS
    with contextlib.ExitStack() as cleanup:
        clients = []
        for folder in folders:
            try:
                spec = msgspec.convert(folder.read_request()["spec"], JobSpec)
                clients.append((spec, cleanup.enter_context(Client(folder, prompter))))
            except (FanoutError, LookupError, TypeError, msgspec.ValidationError):
                yield Summary(folder.id, folder.name, "unknown", folder.created, None, [], 0, [], False)
        for spec, client in clients:
            if len(clients) > catch_up_above:
                client.ask("catch_up", timeout=deadline - time.monotonic())
            yield summarise(client.folder, spec, client.state)
