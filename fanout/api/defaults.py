"""`fanout.toml`: a project's defaults, under the names of the flags."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fanout.api.files import read_text_file
from fanout.api.options import OPTIONS, Options, nearest, parse_options
from fanout.errors import UsageError

FILE_NAME = "fanout.toml"

# A flag also wins over the defaults that it would contradict.
_OVERRULES = {
    "standalone": ("hosts", "ips", "include", "exclude", "nnodes"),
    "hosts": ("standalone", "ips"),
    "ips": ("standalone", "hosts", "include", "exclude"),
    "gpus": ("xpus",),
    "xpus": ("gpus",),
    "module": ("no_python",),
    "no_python": ("module",),
    "start_port": ("port_range",),
    "port_range": ("start_port",),
    "workdir": ("sync",),
}


def _read_defaults(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        table = tomllib.loads(read_text_file(str(path)))
        for name, value in table.items():
            if isinstance(value, dict) and name.lower().replace("-", "_") not in OPTIONS:
                close = nearest(name.lower(), (one for one, option in OPTIONS.items() if option.repeats))
                hint = f"did you mean [{close}]?" if close else "write the defaults without a heading"
                raise UsageError(f"there is no section [{name}]", hint)
        return parse_options(table, lambda name: name.replace("_", "-"))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{FILE_NAME}: {error}", 'write one default a line, like gpus = "0-7"') from None
    except UsageError as error:
        prefix = "" if str(path) in error.message else f"{FILE_NAME}: "
        raise UsageError(prefix + error.message, error.hint) from None


def with_defaults(given: Mapping[str, Any]) -> Options:
    """`given` has been through `parse_options`."""
    path = Path(FILE_NAME)
    merged = _read_defaults(path) if path.exists() or path.is_symlink() else {}
    overruled = {other for name, value in given.items() if value for other in _OVERRULES.get(name, ())}
    overruled |= {"workdir"} if given.get("sync") == "always" else set()
    merged = {name: value for name, value in merged.items() if name not in overruled}
    for name, value in given.items():
        merged[name] = (*merged.get(name, ()), *value) if OPTIONS[name].repeats else value
    return Options(**merged)
