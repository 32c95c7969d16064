"""Which of the head's variables reach the nodes, and the user's own."""

from __future__ import annotations

import fnmatch
import io
import os
import re
from collections.abc import Iterator, Mapping

from fanout.api.defaults import Default
from fanout.api.files import read_text_file
from fanout.api.options import Options
from fanout.errors import UsageError
from fanout.plan.planner import LONGEST_VARIABLE

# Tuning that is meant for the job. Paths and devices describe the head, and stay there.
FORWARDED = (
    "NCCL_*",
    "TORCH_NCCL_*",
    "TORCH_DISTRIBUTED_*",
    "PYTORCH_*",
    "GLOO_*",
    "UCX_*",
    "FLAGS_*",
    "GLOG_*",
)
_ONLY_BY_NAME = ("*_VISIBLE_DEVICES", "FLAGS_selected_*", "FLAGS_START_PORT", "FANOUT_*")

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")


def _matching(patterns: tuple[str, ...], environ: Mapping[str, str]) -> dict[str, str]:
    def fits(name: str, among: tuple[str, ...]) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in among)

    return {
        name: as_nodes_read(value)
        for name, value in environ.items()
        if fits(name, patterns) and not fits(name, _ONLY_BY_NAME)
    }


def _from_word(word: str, environ: Mapping[str, str]) -> dict[str, str]:
    name, equals, value = str(word).partition("=")
    if not equals and re.search(r"[*?\[]", name):
        if not re.search(r"[A-Za-z]", name):
            raise UsageError(
                f"-e {name} would copy the head's whole environment", "name a family, as in 'WANDB_*'"
            )
        return _matching((name,), environ)
    if not _NAME.fullmatch(name):
        # Not quoted: a value that lost its name may be a secret.
        raise UsageError("-e takes NAME, NAME=VALUE or a pattern, and one of its names is none of these")
    if not equals and name not in environ:
        raise UsageError(f"-e {name}: that variable is not set here", f"export it, or write -e {name}=VALUE")
    if equals and isinstance(word, Default):
        return {name: value}
    return {name: as_nodes_read(value if equals else environ[name])}


def as_nodes_read(value: str) -> str:
    """As UTF-8, whatever the head's locale made of these bytes."""
    return os.fsencode(value).decode("utf-8", "surrogateescape")


def _expects_expansion(name: str, binding: str, *, is_deepspeeds: bool) -> bool:
    """A bare $WORD in an ordinary file is more likely part of a password, unless it names itself."""
    value = re.split(r"\s#", binding[binding.index(name) :].partition("=")[2].strip())[0]
    reference = r"\$\{?[A-Za-z_]" if is_deepspeeds else rf"\$\{{[A-Za-z_]|\${re.escape(name)}\b"
    return not value.startswith("'") and bool(re.search(reference, value))


def read_env_file(
    path: str, environ: Mapping[str, str], *, is_deepspeeds: bool = False
) -> Iterator[tuple[str, str]]:
    """The dotenv format, with nothing expanded. Errors give no text, since it may be a secret."""
    from dotenv.parser import parse_stream

    for binding in parse_stream(io.StringIO(read_text_file(path))):
        text = binding.original.string
        line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
        if binding.error or (binding.key is not None and not _NAME.fullmatch(binding.key)):
            raise UsageError(f"{path}, line {line}: expected NAME=VALUE", "check its name and its quotes")
        if binding.key is None:
            continue
        if binding.value is None and binding.key not in environ:
            raise UsageError(f"{path}, line {line}: a name without a value, and no such variable is set here")
        if binding.value and _expects_expansion(binding.key, text, is_deepspeeds=is_deepspeeds):
            raise UsageError(
                f"{path}, line {line}: {binding.key} refers to a variable, and nothing is expanded here",
                "set it with --setup 'export ...', or put the value in single quotes to keep its $",
            )
        yield binding.key, as_nodes_read(environ[binding.key]) if binding.value is None else binding.value


def _names_the_project(search_path: str) -> bool:
    project = os.getcwd()
    entries = map(os.path.abspath, filter(None, search_path.split(":")))
    return any(os.path.commonpath([entry, project]) == project for entry in entries)


def collect_variables(options: Options, environ: Mapping[str, str], *, is_remote: bool) -> dict[str, str]:
    """Later sources win. A local run inherits the whole environment anyway."""
    variables = _matching(FORWARDED, environ) if is_remote else {}
    if is_remote and _names_the_project(environ.get("PYTHONPATH", "")):
        variables["PYTHONPATH"] = as_nodes_read(environ["PYTHONPATH"])
    name = environ.get("DS_ENV_FILE") or ".deepspeed_env"
    usual = dict.fromkeys(
        os.path.abspath(os.path.join(folder, name)) for folder in (os.path.expanduser("~"), ".")
    )
    for path in filter(os.path.isfile, usual) if is_remote else ():
        variables.update(read_env_file(path, environ, is_deepspeeds=True))
    for are_defaults in (True, False):
        for path in (one for one in options.env_file if isinstance(one, Default) == are_defaults):
            variables.update(read_env_file(path, environ))
        for word in (one for one in options.env if isinstance(one, Default) == are_defaults):
            variables.update(_from_word(word, environ))
    for name, value in variables.items():
        if len(name) + len(value.encode("utf-8", "surrogateescape")) > LONGEST_VARIABLE:
            raise UsageError(
                f"{name} is over the kernel's limit of 128 KiB for a variable", "pass it in a file"
            )
    return variables
