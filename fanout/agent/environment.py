"""The variables that a node's ranks start from: the SSH session's, the user's, and what --setup adds."""

from __future__ import annotations

import os

from fanout.agent.processes import read_text
from fanout.agent.refusal import Refusal

_SETUP_TIMEOUT = 600.0
_BEGIN, _END = "<fanout-setup-begins>", "<fanout-setup-ended>"
_SHELL_BOOKKEEPING = ("_", "SHLVL", "PWD", "OLDPWD", "PS1")

_PROFILES = ("~/.bash_profile", "~/.bash_login", "~/.profile")

# /etc/profile may reset PATH. What the session had goes back in, ahead of the system's folders.
_RESTORE_PATH = """
fanout_restore_path() {
    local IFS=: folder own= lost= system=
    for folder in $FANOUT_PATH; do [[ :$PATH: == *:"$folder":* ]] || lost+=$folder:; done
    for folder in $PATH; do
        if [[ $system || $folder =~ ^(/usr(/local)?)?/s?bin$ ]]; then system+=$folder:; else own+=$folder:; fi
    done
    PATH=$own$lost$system; PATH=${PATH%:}
}
fanout_restore_path; unset FANOUT_PATH
"""
# Where the login shell is not bash, conda may be on PATH without its `activate` function.
_DEFINE_CONDA = """
if [ "$(type -t conda)" = file ]; then
    conda() { unset -f conda; eval "$(command conda shell.bash hook)"; conda "$@"; }
fi
"""


def _parse(block: str) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in block.split("\0"))
    return {name: value for name, equals, value in pairs if name and equals}


def session_environment() -> dict[str, str]:
    """From /proc, since Python adds a locale of its own to os.environ."""
    with open("/proc/self/environ", "rb") as file:
        return _parse(os.fsdecode(file.read()))


def _profile_reads_bashrc() -> bool:
    profile = next(filter(os.path.exists, map(os.path.expanduser, _PROFILES)), os.devnull)
    return any(name in read_text(profile) for name in ("bashrc", "/.profile"))


def _setup_script(setup: str, names: list[str], workdir: str | None) -> str:
    import shlex

    return "\n".join(
        [
            "unset FANOUT_SETUP",
            "" if _profile_reads_bashrc() else "[ -r ~/.bashrc ] && . ~/.bashrc",
            f"unset HISTFILE; printf '{_BEGIN}'; printf '{_BEGIN}' >&2",
            _RESTORE_PATH,
            # After the start-up files and before the setup, so that each can build on the one before.
            *(f'export {name}="$FANOUT_SET_{name}"; unset FANOUT_SET_{name}' for name in names),
            f"cd -- {shlex.quote(workdir)}" if workdir else "",
            _DEFINE_CONDA,
            "fanout_earlier_path=$PATH",
            f"eval {shlex.quote(setup)} || exit",
            f"printf '{_END}%s{_END}' \"$fanout_earlier_path\"",
            f"command -p cat /proc/self/environ; printf '{_END}'",
        ]
    )


def run_setup(
    setup: str, variables: dict[str, str], workdir: str | None, head: int
) -> tuple[dict[str, str], str]:
    """The variables that it leaves, and the PATH that it began with."""
    from fanout.agent.programs import run_program

    session = session_environment()
    names = [name for name in variables if name.isascii() and name.isidentifier()]
    search_path = session.get("PATH", os.defpath)
    # All of it travels in variables, which unlike a command line only this user can read.
    environment = {
        **session,
        **variables,
        **{f"FANOUT_SET_{name}": variables[name] for name in names},
        "PATH": search_path,
        "FANOUT_PATH": search_path,
        "FANOUT_SETUP": _setup_script(setup, names, workdir),
    }

    # Most .bashrc files define conda only for an interactive shell. Some start another shell there.
    for flags in ("-lic", "-lc"):
        try:
            outcome = run_program(["bash", flags, 'eval "$FANOUT_SETUP"'], environment, _SETUP_TIMEOUT, head)
        except FileNotFoundError:
            raise Refusal("--setup needs bash, which is not installed") from None
        if _BEGIN in outcome.stdout or outcome.code is None:
            break

    printed, *rest = outcome.stdout.rpartition(_BEGIN)[2].split(_END)
    if len(rest) < 3:
        complaints = outcome.stderr.rpartition(_BEGIN)[2].splitlines()
        said = [line for line in printed.splitlines() + complaints if line not in ("logout", "exit")]
        if outcome.code is None:
            what = f"--setup did not finish in {_SETUP_TIMEOUT:.0f} s"
        else:
            what = f"--setup ended with status {outcome.code}"
        hint = "it runs in bash, and must come to its end with status 0"
        if workdir is None:
            hint += "; it ran in the home folder, since the project is not on this node"
        raise Refusal(what, "\n".join(said[-20:]), hint)
    left = {name: value for name, value in _parse(rest[1]).items() if name not in _SHELL_BOOKKEEPING}
    return left, rest[0]
