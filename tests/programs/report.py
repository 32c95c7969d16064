"""Prints what this process was given, as one line of JSON. With HOLD set, it then waits for that file."""

import json
import os
import resource
import signal
import sys
import time


def exact(data):
    return data.decode("utf-8", "surrogateescape")


with open("/proc/self/environ", "rb") as file:
    variables = dict(exact(entry).split("=", 1) for entry in file.read().split(b"\0") if entry)
with open(os.environ.get("FANOUT_TABLES", os.devnull)) as file:
    tables = json.loads(file.read() or "null")

report = {
    "argv": [exact(os.fsencode(word)) for word in sys.argv[1:]],
    "env": variables,
    "tables": tables,
    "cwd": os.getcwd(),
    "python": sys.executable,
    "pid": os.getpid(),
    "session": os.getsid(0),
    "cpus": sorted(os.sched_getaffinity(0)),
    "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
    "locked_memory": resource.getrlimit(resource.RLIMIT_MEMLOCK),
    "descriptors": len(os.listdir("/proc/self/fd")) - 1,
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "hangup_ignored": signal.getsignal(signal.SIGHUP) == signal.SIG_IGN,
}
print(json.dumps(report))
while "HOLD" in os.environ and not os.path.exists(os.environ["HOLD"]):
    time.sleep(0.05)
