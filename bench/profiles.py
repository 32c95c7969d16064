"""Where the processors' time goes during a launch, sampled over the whole machine by `perf`."""

import re
import shutil
import signal
import statistics
import subprocess
import time
from collections import Counter
from functools import partial

from bench.launchers import LAUNCHERS
from bench.races import FLOOD
from bench.rows import Row, in_turns
from tests.harness.waiting import wait_until

_SAMPLES_PER_SECOND = 500
_PARTS = ("ranks", "sshd and login", "launcher on nodes", "launcher on head", "ssh on head", "other", "idle")
_LAUNCHER_PROGRAMS = ("fanout", "mpirun", "pdsh")
_FORK = re.compile(r"PERF_RECORD_FORK\((\d+):\1\):\((\d+):")
_EXEC = re.compile(r"PERF_RECORD_COMM exec: (.*):(\d+)/")
_SAMPLE = re.compile(r"\s*(.*?)\s+(\d+)\s+([\d.]+):\s*$")


def _record(rig, command):
    """The lines of `perf script`, and the run."""
    data = rig.folder.parent / "perf.data"
    data.unlink(missing_ok=True)
    options = f"-q -a -e cpu-clock -F {_SAMPLES_PER_SECOND} -k CLOCK_MONOTONIC --no-buildid".split()
    with subprocess.Popen(["perf", "record", *options, "-o", data]) as perf:
        try:
            wait_until(lambda: data.exists() and data.stat().st_size, "perf to start")
            run = rig.time(command)
        finally:
            perf.send_signal(signal.SIGINT)
    script = ["perf", "script", "-i", data, "-F", "comm,pid,time", "--show-task-events"]
    return subprocess.run(script, capture_output=True, text=True, check=True).stdout.splitlines(), run


def _part(name, pid, parents, programs):
    if pid == 0:
        return "idle"
    lineage = []
    while pid:
        lineage.append(programs.get(pid, ""))
        pid = parents.pop(pid, 0)
    if any(program.startswith(_LAUNCHER_PROGRAMS) for program in lineage):
        return "ssh on head" if name == "ssh" else "launcher on head"
    if "sshd" not in lineage and name != "sshd":
        return "other"
    if name.startswith(("python", "fanout-stacks")):
        # The relay is started by sh, and a rank by bash, by orted, or by a fork of the relay.
        return "ranks" if lineage[0] and lineage[1] != "sh" else "launcher on nodes"
    return "launcher on nodes" if name in ("fanout-super", "orted", "ssh") else "sshd and login"


def _seconds_by_part(rig, command):
    lines, run = _record(rig, command)
    end = run.end - (time.time() - time.monotonic())
    parents, programs, samples = {}, {}, Counter()
    for line in lines:
        if found := _FORK.search(line):
            parents[int(found[1])] = int(found[2])
        elif found := _EXEC.search(line):
            programs[int(found[2])] = found[1]
        elif (found := _SAMPLE.match(line)) and end - run.seconds <= float(found[3]) <= end:
            samples[found[1], int(found[2])] += 1
    seconds = Counter()
    for (name, pid), count in samples.items():
        seconds[_part(name, pid, dict(parents), programs)] += count / _SAMPLES_PER_SECOND
    return seconds


def profile(rig, row, rounds, text=""):
    if not shutil.which("perf"):
        yield "not measured: it needs perf (Debian's linux-perf), and root"
        return
    commands = {name: launcher(rig, row, rig.script(text)) for name, launcher in LAUNCHERS.items()}
    for command in commands.values():
        rig.time(command)
    found = in_turns(commands, rounds, lambda name: _seconds_by_part(rig, commands[name]))
    yield f"{'ms a node':18}" + "".join(f"{name:>8}" for name in found)
    for part in _PARTS:
        medians = (statistics.median(one[part] for one in runs) for runs in found.values())
        yield f"{part:18}" + "".join(f"{seconds * 1000 / row.nodes:8.0f}" for seconds in medians)


ROWS = [
    Row("profile-32", "Processor time of an empty launch, 32 nodes x 4", profile, 32, 4),
    Row("profile-128", "The same, 128 nodes x 2", profile, 128, 2),
    Row("profile-flood", "The same for the flood, 4 nodes x 2", partial(profile, text=FLOOD), 4, 2),
]
