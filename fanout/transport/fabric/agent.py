"""A client of ssh-agent. paramiko's takes no socket path, is not thread-safe and mangles certificates."""

from __future__ import annotations

import socket

from paramiko import Message

_REQUEST_IDENTITIES, _IDENTITIES_ANSWER, _SIGN_REQUEST, _SIGN_RESPONSE = 11, 12, 13, 14
_RSA_FLAGS = {"rsa-sha2-256": 2, "rsa-sha2-512": 4}
# A forwarded agent whose connection has died accepts, and never answers.
LIST_TIMEOUT = 5.0


def list_keys(path: str) -> list[tuple[bytes, str]]:
    """Public keys and their comments. An agent that is gone has none."""
    reply = _ask(path, bytes([_REQUEST_IDENTITIES]), _IDENTITIES_ANSWER, LIST_TIMEOUT)
    if reply is None:
        return []
    return [(reply.get_binary(), reply.get_binary().decode(errors="replace")) for _ in range(reply.get_int())]


def sign(path: str, blob: bytes, data: bytes, algorithm: str, timeout: float) -> bytes | None:
    request = Message()
    request.add_byte(bytes([_SIGN_REQUEST]))
    request.add_string(blob)
    request.add_string(data)
    request.add_int(_RSA_FLAGS.get(algorithm, 0))
    reply = _ask(path, request.asbytes(), _SIGN_RESPONSE, timeout)
    return None if reply is None else reply.get_binary()


def _ask(path: str, request: bytes, expected: int, timeout: float) -> Message | None:
    try:
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(path)  # Blocking: with a timeout, a full queue would be an error.
            link.settimeout(timeout)
            link.sendall(len(request).to_bytes(4, "big") + request)
            with link.makefile("rb") as reader:
                reply = reader.read(min(int.from_bytes(reader.read(4), "big"), 1 << 18))
    except OSError:
        return None
    return Message(reply[1:]) if reply[:1] == bytes([expected]) else None
