"""What a launch needs of `typing` and `signal`, without their imports of `re` and `enum`.

With `lean_json` and `lean_socket` this halves a node's start. Parts that load later may import anything.
"""

from __future__ import annotations

from collections import namedtuple

__all__ = ["TYPE_CHECKING", "NamedTuple", "signal"]

TYPE_CHECKING = False

if TYPE_CHECKING:
    import signal
    from typing import NamedTuple
else:
    # The same functions and numbers, which `signal` only wraps in enums.
    import _signal as signal

    class _FieldsOnly(type):
        def __new__(cls, name: str, bases: tuple[type, ...], body: dict) -> type:
            if not bases:
                return super().__new__(cls, name, bases, body)
            fields = body["__annotations__"]
            defaults = [body[field] for field in fields if field in body]
            return namedtuple(name, fields, defaults=defaults, module=body["__module__"])

    class NamedTuple(metaclass=_FieldsOnly):
        pass
