"""What a launch needs of the standard library's helpers, without their imports of `re`, `enum` and more.

`lean_json` and `lean_socket` do the same. Such imports take longer than Python's own start, on every node.
Parts that load later may import anything.
"""

from __future__ import annotations

__all__ = [
    "TYPE_CHECKING",
    "Callable",
    "Collection",
    "Iterable",
    "Iterator",
    "NamedTuple",
    "partial",
    "signal",
    "suppress",
]

TYPE_CHECKING = False

if TYPE_CHECKING:
    import signal
    from contextlib import suppress
    from functools import partial
    from typing import Callable, Collection, Iterable, Iterator, NamedTuple
else:
    # The very objects that `signal`, `collections.abc`, `functools` and `operator` pass on.
    import _signal as signal
    from _collections_abc import Callable, Collection, Iterable, Iterator
    from _functools import partial
    from _operator import itemgetter

    class NamedTuple(tuple):
        """Takes all its fields, in order. It has no defaults and no keywords."""

        def __init_subclass__(cls) -> None:
            cls._fields = tuple(cls.__annotations__)
            for index, name in enumerate(cls._fields):
                setattr(cls, name, property(itemgetter(index)))

        def __new__(cls, *values: object) -> NamedTuple:
            return tuple.__new__(cls, values)

        def _replace(self, **changes: object) -> NamedTuple:
            return type(self)(*map(changes.get, self._fields, self))

    class suppress:
        def __init__(self, *errors: type[BaseException]) -> None:
            self._errors = errors

        def __enter__(self) -> None:
            pass

        def __exit__(self, _kind: object, error: object, _traceback: object) -> bool:
            return isinstance(error, self._errors)
