"""The jobs that have state on this node, for a head that knows nothing of them."""

from __future__ import annotations

import os

from fanout.agent.folders import AttemptFolder, check_root, root_candidates
from fanout.agent.frames import Message
from fanout.agent.places import directory_identity
from fanout.agent.refusal import Refusal


def list_jobs(request: Message, _: bytes) -> Message:
    found = []
    for root in filter(os.path.isdir, root_candidates()):
        try:
            check_root(root)
        except Refusal:
            continue
        for name in sorted(os.listdir(root)):
            folder = AttemptFolder(root, name)
            if not name.startswith(".") and (description := folder.describe()):
                found.append(
                    {**description, "root": root, "folder": name, "is_running": folder.is_supervised()}
                )
    return {"jobs": found}


def identify_workdir(request: Message, _: bytes) -> Message:
    return {"identity": directory_identity(request["workdir"])}
