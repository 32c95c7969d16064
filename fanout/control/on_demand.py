"""Calling an agent function that is not among those which every node is sent."""

from __future__ import annotations

from functools import cache
from importlib import resources


@cache
def source_of(function: str) -> str:
    """For the `source` field of a call to `module.function`."""
    module = function.partition(".")[0]
    return resources.files("fanout.agent.on_demand").joinpath(f"{module}.py").read_text(encoding="utf-8")
