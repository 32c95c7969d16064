"""Asking a silent node's peers whether it is really gone.

The head alone cannot tell: it may have slept, or lost its own network. So time counts against a node
only while peers that the head can hear keep failing to reach it too.
"""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from fanout.agent.frames import Message
from fanout.control.fleet import answer_or_none
from fanout.control.follower import Follower, Owner
from fanout.control.link import Link

_WITNESSES = 3


class Inquiry:
    """Into one unreachable node."""

    def __init__(self, owner: Owner, follower: Follower, node_timeout: float) -> None:
        self._owner = owner
        self._follower = follower
        self._node_timeout = node_timeout
        self._interval = min(node_timeout / 4, 5.0)
        self._unseen_since: float | None = None
        self._asked_at = float("-inf")
        self._answers: list[Future[Message]] = []

    def pursue(self, peers: Callable[[], Sequence[Link]]) -> None:
        now = time.monotonic()
        if self._answers or now - self._asked_at < self._interval:
            return
        # A long pause between questions means that the head was not running.
        if now - self._asked_at > 4 * self._interval + 3:
            self._unseen_since = None
        self._asked_at = now
        links = peers()
        if not links:
            self._unseen_since = None
        node = self._follower.node
        ssh_address, port = node.ssh_endpoint
        targets = [{"address": one, "port": port, "token": ""} for one in {node.address, ssh_address} if one]
        self._answers = [
            link.request("probe", targets=targets, timeout=self._interval, patience=0)
            for link in random.sample(links, min(len(links), _WITNESSES))
        ]
        for answer in self._answers:
            answer.add_done_callback(lambda _: self._owner.post(self._conclude))

    def _conclude(self) -> None:
        if not self._answers or not all(answer.done() for answer in self._answers):
            return
        testimony = [answer["failures"] for answer in map(answer_or_none, self._answers) if answer]
        self._answers = []
        node = self._follower.node
        if not testimony or not all(map(all, testimony)) or not node.unreachable or node.needs_login:
            self._unseen_since = None
        elif self._unseen_since is None:
            self._unseen_since = self._asked_at
        elif self._asked_at - self._unseen_since >= self._node_timeout and not node.is_set_aside:
            why = f"neither the head nor its peers reached it for {self._node_timeout:g} s"
            self._follower.set_aside(why, is_lost=True)
