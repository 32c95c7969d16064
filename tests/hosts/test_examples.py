import re
from pathlib import Path

import pytest

from fanout.hosts.host import Host
from fanout.hosts.hostfile import parse_hostfile

ROOT = Path(__file__).parents[2]


def node(name, **fields):
    return Host(f"{name}.example.com", **fields)


EXAMPLES = {
    "bare.txt": [
        *(node(f"gpu0{number}") for number in (1, 2, 3)),
        node("gpu04", user="alice"),
        Host("192.0.2.15"),
        Host("2001:db8::16"),
    ],
    "deepspeed.txt": [node("worker-1", slots=8), node("worker-2", slots=8)],
    "horovod.txt": [Host("192.0.2.11", slots=4), Host("192.0.2.12", slots=4), Host("192.0.2.13", slots=2)],
    "mpich.txt": [
        node("gpu01", slots=4),
        node("gpu02", slots=4, user="alice"),
        node("gpu03", slots=2, addr="198.51.100.3"),
        node("gpu04", slots=2),
    ],
    "openmpi.txt": [
        node("gpu01", slots=4),
        node("gpu02", slots=4),
        node("gpu03", slots=2, user="alice", port=2222),
        node("spare2", slots=4),
    ],
    "parameter-server.txt": [
        node("cpu01", servers=2, workers=0, gpus="none"),
        node("gpu01", servers=0, workers=4),
        node("gpu02", servers=0, workers=4),
    ],
    "pbs.txt": [node("gpu01", slots=2), node("gpu02", slots=2)],
    "per-host.txt": [
        node("gpu01", slots=8, interface="ib0"),
        node("gpu02", slots=8, interface="ib0"),
        node("gpu03", gpus="4-7", addr="198.51.100.3", env={"NCCL_IB_HCA": "mlx5_1"}),
        node("gpu04", gpus="free:2", python="/opt/venv/bin/python", workdir="/data/run #2"),
        Host("203.0.113.9", user="alice", port=2201, slots=2),
        Host("203.0.113.9", user="alice", port=2202, slots=2),
    ],
}
SAVED_AS = {
    "as it is": str.encode,
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "code page": lambda text: ("#\u00a0caf\u00e9\n\u00a0" + text + "\x1a").encode("cp1252"),
    "joined files": lambda text: "# more\n".encode("utf-8-sig") + text.encode("utf-8-sig"),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", sorted({*EXAMPLES, *(path.name for path in ROOT.glob("hostfiles/*.txt"))}))
def test_example(name, saved_as):
    text = (ROOT / "hostfiles" / name).read_text(encoding="utf-8")
    assert parse_hostfile(SAVED_AS[saved_as](text), name) == EXAMPLES[name]


def test_the_manual_links_every_example():
    manual = (ROOT / "docs" / "hostfiles.md").read_text(encoding="utf-8")
    assert set(re.findall(r"\(\.\./hostfiles/(.+?)\)", manual)) == set(EXAMPLES)
