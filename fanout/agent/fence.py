"""Noticing that this node is cut off, before the head may start the job again without it.

The head calls a node lost when neither it nor the node's peers have reached the node's sshd for the
node timeout. This is the same test from the other side, in half the time.
"""

from __future__ import annotations

import random
import time
from collections.abc import Callable

from fanout.agent.frames import Message
from fanout.agent.loop import Loop
from fanout.agent.probe import Call

_PEERS_AT_ONCE = 3


class Fence:
    def __init__(
        self, loop: Loop, order: Message, on_armed: Callable[[], None], on_cut_off: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._peers: list[list[Message]] = order["peers"]
        self._own_sshd: Message = order["own_sshd"]
        self._timeout: float = order["node_timeout"]
        self._on_armed = on_armed
        self._on_cut_off = on_cut_off
        # Where a firewall keeps nodes from each other's sshd, the test would fail whenever the head left.
        self._is_armed = False
        self._last_contact = time.monotonic()
        self._ask()

    def heard_head(self) -> None:
        self._last_contact = time.monotonic()

    def _look(self) -> None:
        silence = time.monotonic() - self._last_contact
        if silence >= self._timeout / 2 and self._is_armed:
            self._on_cut_off()
        elif silence >= self._timeout / 4:
            self._ask()
        else:
            self._loop.set_timer("fence", self._timeout / 4 - silence, self._look)

    def _ask(self) -> None:
        asked_at = time.monotonic()
        chosen = random.sample(self._peers, min(len(self._peers), _PEERS_AT_ONCE))
        targets = [self._own_sshd, *(target for peer in chosen for target in peer)]
        own, *peers = (Call(self._loop, {**target, "token": ""}) for target in targets)

        def conclude() -> None:
            is_in_contact = own.failure == "" and any(call.failure == "" for call in peers)
            if not is_in_contact and time.monotonic() < asked_at + self._timeout / 8:
                self._loop.set_timer("fence", 0.05, conclude)
                return
            for call in (own, *peers):
                call.settle("no answer")
            if is_in_contact or not self._is_armed:
                self._last_contact = max(self._last_contact, asked_at)
            if is_in_contact and not self._is_armed:
                self._is_armed = True
                self._on_armed()
            self._look()

        conclude()
