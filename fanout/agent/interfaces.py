"""A node's network addresses, asked of the kernel: `ip` may not be installed."""

from __future__ import annotations

import _socket
import os
import struct

from fanout.agent.frames import Message
from fanout.agent.lean import Iterator
from fanout.agent.lean_socket import Socket
from fanout.agent.processes import read_text

_HEADER = struct.Struct("=IHHII")
_ADDRESS = struct.Struct("=BBBBI")
_ATTRIBUTE = struct.Struct("=HH")
_NEW_ADDRESS, _GET_ADDRESS = 20, 22
_DUMP_REQUEST = 0x301
_PEER_OR_OWN, _OWN = 1, 2
_GLOBAL_SCOPE = 0
# IPv6 addresses that are temporary, failed, deprecated or still being checked.
_UNSTABLE = 0x01 | 0x08 | 0x20 | 0x40


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    while len(data) >= header.size:
        length, kind = header.unpack_from(data)[:2]
        yield kind, data[header.size : length]
        data = data[max((length + 3) & ~3, header.size) :]


def _address_records() -> Iterator[bytes]:
    with Socket(_socket.AF_NETLINK, _socket.SOCK_RAW) as kernel:
        size = _HEADER.size + _ADDRESS.size
        kernel.send(_HEADER.pack(size, _GET_ADDRESS, _DUMP_REQUEST, 1, 0) + bytes(_ADDRESS.size))
        while True:
            for kind, body in _records(kernel.recv(1 << 16), _HEADER):
                if kind != _NEW_ADDRESS:
                    return
                yield body


def find_interfaces() -> list[Message]:
    names = dict(_socket.if_nameindex())
    found = []
    for body in _address_records():
        family, prefix, flags, scope, index = _ADDRESS.unpack_from(body)
        if scope != _GLOBAL_SCOPE or index not in names or (family == _socket.AF_INET6 and flags & _UNSTABLE):
            continue
        device = f"/sys/class/net/{names[index]}"
        if read_text(f"{device}/operstate") in ("down", "lowerlayerdown"):
            continue
        attributes = dict(_records(body[_ADDRESS.size :], _ATTRIBUTE))
        speed = read_text(f"{device}/speed")
        found.append(
            {
                "name": names[index],
                "address": _socket.inet_ntop(family, attributes.get(_OWN) or attributes[_PEER_OR_OWN]),
                "prefix": prefix,
                "mbits": int(speed) if speed.isdigit() else 0,
                "is_hardware": os.path.exists(f"{device}/device") or os.path.exists(f"{device}/bonding"),
            }
        )
    return found
