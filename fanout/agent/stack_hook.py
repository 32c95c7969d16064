"""What lets a rank's Python be asked for its stack: a `sitecustomize` that then steps out of the way.

A sleeping thread takes the signal, so that no system call of the script is interrupted. That thread needs
the GIL. Where native code holds it, the same signal sent to the main thread reaches faulthandler.
"""

from __future__ import annotations

import os
import sys

from fanout.agent.folders import HOOK_FOLDER
from fanout.agent.lean import signal

# Libraries that want a real-time signal count up from SIGRTMIN, or take the very last ones.
STACK_SIGNAL = signal.SIGRTMAX - 7
THREAD_NAME = "fanout-stacks"
ANSWER_PREFIX = "answer-"
OFF_SWITCH = "FANOUT_NO_STACKS"
# The rest of a .pyc header (PEP 552): there is a hash of the source, and it is not to be checked.
_NEVER_STALE = b"\1" + bytes(11)

# Any Python that a rank starts may read this, so it keeps to the oldest syntax and imports only built-ins.
_SITECUSTOMIZE = f"""\
import os, sys

here = os.path.dirname(__file__)


def restore_paths():
    sys.path[:] = [entry for entry in sys.path if entry != here]
    sys.path_importer_cache.pop(here, None)
    entries = os.environ.get("PYTHONPATH", "").split(":")
    if entries == [here]:
        del os.environ["PYTHONPATH"]
    elif "PYTHONPATH" in os.environ:
        os.environ["PYTHONPATH"] = ":".join(entry for entry in entries if entry.rstrip("/") != here)


def describe_threads(main, myself):
    known = getattr(sys.modules.get("threading"), "_active", dict())
    threads = []
    for ident, frame in sys._current_frames().items():
        frames = []
        while frame:
            frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
            frame = frame.f_back
        if ident != myself:
            name = "" if ident == main else getattr(known.get(ident), "name", "unnamed")
            threads.append((name, frames))
    return threads


def listen():
    import _signal, _thread, faulthandler

    def serve():
        try:
            with open("/proc/thread-self/comm", "wb", 0) as name:
                name.write(b"{THREAD_NAME}")
        except OSError:
            return
        finally:
            named.release()
        while _signal.sigwait([{STACK_SIGNAL}]):
            try:
                os.write(answers, (ascii(describe_threads(main, _thread.get_ident())) + "\\n").encode())
            except Exception:
                pass

    path = os.path.join(here, "{ANSWER_PREFIX}%d" % os.getpid())
    answers = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.unlink(path)
    # At exit faulthandler puts back what it found, and that must not be fatal.
    _signal.signal({STACK_SIGNAL}, _signal.SIG_IGN)
    faulthandler.register({STACK_SIGNAL}, answers, all_threads=False)
    main, named = _thread.get_ident(), _thread.allocate_lock()
    named.acquire()
    # The thread inherits this mask, and so never takes a signal that is meant for the script.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        _thread.start_new_thread(serve, ())
        named.acquire()
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


restore_paths()
try:
    listen()
except Exception:
    pass
# Now the user's own. If there is none, `site` expects this very ImportError.
this_module = sys.modules.pop("sitecustomize")
import sitecustomize
"""


def write_hook(attempt_folder: str) -> None:
    folder = os.path.join(attempt_folder, HOOK_FOLDER)
    os.mkdir(folder, 0o700)
    with open(os.path.join(folder, "sitecustomize.py"), "w", encoding="ascii") as file:
        file.write(_SITECUSTOMIZE)
    # Or every rank would compile it. A rank with another Python than ours still does.
    os.mkdir(cache := os.path.join(folder, "__pycache__"), 0o700)
    with open(os.path.join(cache, f"sitecustomize.{sys.implementation.cache_tag}.pyc"), "wb") as compiled:
        bytecode = __spec__.loader.bytecode("fanout-hook", _SITECUSTOMIZE)  # type: ignore[union-attr]
        compiled.write(sys.modules["_frozen_importlib_external"].MAGIC_NUMBER + _NEVER_STALE + bytecode)


def hook_variables(attempt_folder: str, environment: dict[str, str]) -> dict[str, str]:
    folder, own = os.path.join(attempt_folder, HOOK_FOLDER), environment.get("PYTHONPATH")
    if environment.get(OFF_SWITCH) or ":" in folder:
        return {}
    # An empty entry would mean the working directory, so a slash stands for "set, but empty".
    return {"PYTHONPATH": folder if own is None else f"{folder}:{own}" if own else f"{folder}/"}
