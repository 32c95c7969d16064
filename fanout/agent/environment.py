"""The variables that a node's ranks start from: the SSH session's, the user's, and what --setup adds."""

from __future__ import annotations

import os

from fanout.agent.refusal import Refusal

_SETUP_TIMEOUT = 600.0
_BEGIN, _END = "<fanout-setup-begins>", "<fanout-setup-ended>"
_SHELL_BOOKKEEPING = ("_", "SHLVL", "PWD", "OLDPWD", "PS1")

# Where the login shell is not bash, conda may be on PATH without its `activate` function.
_SETUP_SCRIPT = """
unset FANOUT_SETUP HISTFILE
printf '%s' '{begin}'; printf '%s' '{begin}' >&2
{exports}
if [ "$(type -t conda)" = file ]; then
    conda() {{ unset -f conda; eval "$(command conda shell.bash hook)"; conda "$@"; }}
fi
eval {setup} || exit
printf '%s' '{end}'
command -p cat /proc/self/environ
printf '%s' '{end}'
"""


def _parse(block: str) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in block.split("\0"))
    return {name: value for name, equals, value in pairs if name and equals}


def session_environment() -> dict[str, str]:
    """From /proc, since Python adds a locale of its own to os.environ."""
    with open("/proc/self/environ", "rb") as file:
        return _parse(os.fsdecode(file.read()))


def run_setup(setup: str, variables: dict[str, str], workdir: str | None, head: int) -> dict[str, str]:
    import shlex

    from fanout.agent.programs import run_program

    session = session_environment()
    # After the start-up files and before the setup, so that each can build on the one before.
    exports = [
        f"export {name}={shlex.quote(value)}" for name, value in variables.items() if name.isidentifier()
    ]
    if "PATH" not in variables:
        exports.append(f'PATH="$PATH":{shlex.quote(session.get("PATH", os.defpath))}')
    if workdir:
        exports.append(f"cd -- {shlex.quote(workdir)}")
    script = _SETUP_SCRIPT.format(
        begin=_BEGIN, end=_END, exports="\n".join(exports), setup=shlex.quote(setup)
    )

    # Most .bashrc files define conda only for an interactive shell. Some start another shell there.
    for flags in ("-lic", "-lc"):
        try:
            outcome = run_program(
                ["bash", flags, 'eval "$FANOUT_SETUP"'],
                {**session, **variables, "FANOUT_SETUP": script},
                _SETUP_TIMEOUT,
                head,
            )
        except FileNotFoundError:
            raise Refusal("--setup needs bash, which is not installed") from None
        if _BEGIN in outcome.stdout or outcome.code is None:
            break

    printed, *rest = outcome.stdout.rpartition(_BEGIN)[2].split(_END)
    if len(rest) < 2:
        complaints = outcome.stderr.rpartition(_BEGIN)[2].splitlines()
        said = [line for line in printed.splitlines() + complaints if line not in ("logout", "exit")]
        if outcome.code is None:
            what = f"--setup did not finish in {_SETUP_TIMEOUT:.0f} s"
        else:
            what = f"--setup ended with status {outcome.code}"
        raise Refusal(what, "\n".join(said[-20:]), "it runs in bash, and must come to its end with status 0")
    return {name: value for name, value in _parse(rest[0]).items() if name not in _SHELL_BOOKKEEPING}
