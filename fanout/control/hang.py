"""`--hang-timeout`: noticing that all ranks have fallen silent."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fanout.control.controller import Controller

# A longer pause between two looks means that the head was not running.
_ASLEEP_SECONDS = 5.0


class HangDetector:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._limits = controller.request.spec.limits
        self._heard_at = self._last_look = time.monotonic()

    def look(self) -> None:
        """While an attempt runs. Only time in which we could have heard every node counts."""
        limit, now = self._limits.hang_timeout, time.monotonic()
        was_asleep, self._last_look = now - self._last_look > _ASLEEP_SECONDS, now
        if limit is None:
            return
        followers = self._controller.current_followers()
        running = (one for one in followers if not one.node.is_drained)
        if was_asleep or any(
            not one.link or not one.has_caught_up or one.mirror.is_stalled for one in running
        ):
            self._heard_at = now
        self._heard_at = max([self._heard_at, *(one.last_output for one in followers)])
        if now - self._heard_at > limit:
            detail = f"no rank printed anything for {limit:g} s"
            self._controller.record(
                {"kind": "stop", "reason": "hang", "grace": self._limits.grace, "detail": detail}
            )
