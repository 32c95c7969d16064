"""Time fanout and its peers on the same Docker nodes, in turns."""

import argparse
import os
import statistics
import sys
from collections import Counter

from bench.launchers import LAUNCHERS, PACKAGES
from bench.rig import start_rig
from bench.rows import ROWS
from tests.harness.images import why_no_docker

SIGN_IN = "import socket, tempfile; tempfile.mkstemp(prefix=socket.gethostname() + '.', dir='signed')"


def check_placement(rig, row, name):
    """A time means nothing unless the launcher starts the right processes. This also warms it up."""
    (rig.folder / "sign_in.py").write_text(SIGN_IN)
    rig.head.run(f"cd {rig.folder} && rm -rf signed && mkdir signed")
    rig.time(LAUNCHERS[name](row, "hosts.txt", "sign_in.py"))
    found = Counter(path.stem for path in (rig.folder / "signed").iterdir())
    if found != {node.hostname: row.per_node for node in rig.nodes[: row.nodes]}:
        sys.exit(
            f"{name} was to start {row.per_node} on each of {row.nodes} nodes, but started {dict(found)}"
        )


def measure(rig, row, names, rounds):
    lines = [f"{node.address} slots={row.per_node}\n" for node in rig.nodes[: row.nodes]]
    (rig.folder / "hosts.txt").write_text("".join(lines))
    (rig.folder / "work.py").write_text(row.script)
    for name in names:
        check_placement(rig, row, name)
    seconds = {name: [] for name in names}
    for turn in range(rounds):
        for name in reversed(names) if turn % 2 else names:
            seconds[name].append(rig.time(LAUNCHERS[name](row, "hosts.txt", "work.py")))
    return seconds


def report(row, seconds):
    print(f"\n{row.title}")
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, times in seconds.items():
        line = f"  {name:8} {medians[name]:6.2f} s  ({min(times):.2f} to {max(times):.2f})"
        if name != "fanout" and "fanout" in medians:
            line += f"  fanout takes {medians['fanout'] / medians[name]:.2f} x this"
        print(line)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--launchers", nargs="+", choices=LAUNCHERS, default=list(LAUNCHERS))
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if reason := why_no_docker():
        sys.exit(f"The benchmark needs Docker nodes, but {reason}.")
    with start_rig(max(row.nodes for row in ROWS), PACKAGES) as rig:
        print(f"Medians of {options.rounds} rounds on {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
        for row in ROWS:
            report(row, measure(rig, row, options.launchers, options.rounds))


if __name__ == "__main__":
    main()
