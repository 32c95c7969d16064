"""Compact ASCII JSON, straight from the C half of `json`. See `lean` for why.

That half is private, so whatever fails there is done again by `json` itself, which also words the errors.
"""

from __future__ import annotations

from fanout.agent.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Any


class _Defaults:
    strict = True
    object_hook = object_pairs_hook = array_hook = None
    parse_int = int
    parse_float = parse_constant = float


def _make_codec() -> tuple[Any, Any]:
    try:
        fast: Any = __import__("_json")
        encoder = fast.make_encoder(
            None, None, fast.encode_basestring_ascii, None, ":", ",", False, False, True
        )
        return encoder, fast.make_scanner(_Defaults)
    except (ImportError, AttributeError, TypeError):
        return None, None


_encode, _scan = _make_codec()


def dumps(value: object) -> bytes:
    try:
        text = "".join(_encode(value, 0))
    except Exception:
        import json

        text = json.dumps(value, separators=(",", ":"))
    return text.encode("ascii")


def loads(data: bytes) -> Any:
    try:
        value, end = _scan(data.decode("ascii"), 0)
    except Exception:
        value, end = None, -1
    if end == len(data):
        return value
    import json

    return json.loads(data)
