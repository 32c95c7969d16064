"""A socket on the C half of `socket`, with what the Python half would add. See `lean` for why."""

from __future__ import annotations

import _socket


class Socket(_socket.socket):
    def __enter__(self) -> Socket:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def accept(self) -> Socket:
        descriptor, _ = self._accept()  # type: ignore[attr-defined]
        return Socket(self.family, self.type, self.proto, descriptor)
