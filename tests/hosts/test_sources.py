import io
import os
import subprocess

import pytest

from fanout.errors import UsageError
from fanout.hosts.host import Host
from fanout.hosts.sources import load_hosts


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def slots(source, **environ):
    return [(host.label, host.slots) for host in load_hosts(source, environ=environ)]


@pytest.mark.parametrize(
    ("source", "hosts"),
    [
        ("a:4,b:4", [("a", 4), ("b", 4)]),
        ("gpu[01-03/2]", [("gpu01", None), ("gpu03", None)]),
        ("localhost", [("localhost", None)]),
        ("host1", [("host1", None)]),
        ("gpu1.nodes.example.com", [("gpu1.nodes.example.com", None)]),
        ("nodes1,nodes2", [("nodes1", None), ("nodes2", None)]),
        ("hosts.txt,", [("hosts.txt", None)]),
        ("ssh://a:2201,ssh://a:2202", [("a:2201", None), ("a:2202", None)]),
        ("a,b slots=2 python=/opt/python", [("a", 2), ("b", 2)]),
    ],
)
def test_inline(source, hosts):
    assert slots(source) == hosts


@pytest.mark.parametrize(
    "source",
    [
        "hosts.txt",
        "./hosts",
        "hostfile",
        "hosts",
        "HOSTS",
        "my_hosts",
        "hostfle",
        "machinefile",
        "nodelist",
        "hosts.prod",
        "prod.hosts",
        "cluster.TXT",
        "conf/a",
        "/job/hostfile",
        "~/a",
        ".cluster",
        "a.txt,b.txt",
    ],
)
def test_a_missing_file_is_not_a_host(source):
    with pytest.raises(UsageError) as caught:
        slots(source)
    assert caught.value.message == f"no such hostfile: {source}"


def test_the_hint_for_a_host_named_like_a_file_works(tmp_path):
    (tmp_path / "gpu01").mkdir()
    for name in ["hosts", "gpu01"]:
        with pytest.raises(UsageError) as caught:
            slots(name)
        assert slots(caught.value.hint.split("-H ")[1]) == [(name, None)]


def test_a_broken_link_is_not_a_host():
    os.symlink("gone", "cluster")
    with pytest.raises(UsageError, match="no such hostfile"):
        slots("cluster")


def test_files(tmp_path):
    (tmp_path / "cluster").write_text("a:2\n")
    assert slots("cluster") == slots("~/cluster", HOME=str(tmp_path)) == [("a", 2)]


def test_a_pipe_is_read_to_its_end():
    with subprocess.Popen(["seq", "-f", "node%g", "20000"], stdout=subprocess.PIPE) as writer:
        hosts = slots(f"/dev/fd/{writer.stdout.fileno()}")
    assert hosts == [(f"node{number}", None) for number in range(1, 20001)]


def test_standard_input():
    assert load_hosts("-", environ={}, stdin=io.BytesIO("a:2".encode("utf-16"))) == [Host("a", slots=2)]
    with pytest.raises(UsageError, match="standard input names no hosts"):
        load_hosts("-", environ={}, stdin=io.BytesIO())


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (" ", "-H is empty"),
        ("/dev/zero", "larger than 10 MB"),
        (".", "is a directory"),
        ("a:22", "^-H: in 'a:22'"),
    ],
)
def test_bad_sources(source, said):
    with pytest.raises(UsageError, match=said):
        slots(source)


@pytest.mark.parametrize(
    ("environ", "counts"),
    [
        ({}, [None] * 4),
        ({"SLURM_TASKS_PER_NODE": "64(x4)"}, [None] * 4),
        ({"SLURM_TASKS_PER_NODE": "1(x4)", "SLURM_NTASKS": "4"}, [None] * 4),
        ({"SLURM_TASKS_PER_NODE": "2(x3),1", "SLURM_NTASKS": "7"}, [2, 2, 2, 1]),
        ({"SLURM_TASKS_PER_NODE": "8(x4)", "SLURM_NTASKS_PER_NODE": "8"}, [8] * 4),
    ],
)
def test_slurm(environ, counts):
    hosts = slots("slurm", SLURM_JOB_NODELIST="n[09-10,12],big", **environ)
    assert hosts == list(zip(["n09", "n10", "n12", "big"], counts, strict=True))


def test_a_heterogeneous_slurm_job():
    hosts = slots(
        "slurm",
        SLURM_JOB_NODELIST="cpu1",
        SLURM_JOB_NODELIST_HET_GROUP_0="cpu1",
        SLURM_JOB_NODELIST_HET_GROUP_1="gpu[1-2]",
        SLURM_NTASKS_HET_GROUP_1="8",
        SLURM_TASKS_PER_NODE_HET_GROUP_1="4(x2)",
    )
    assert hosts == [("cpu1", None), ("gpu1", 4), ("gpu2", 4)]


@pytest.mark.parametrize(("counts", "said"), [("2(x3)", "counts for 3 nodes"), ("2(x999999)", "cannot read")])
def test_bad_slurm_counts(counts, said):
    with pytest.raises(UsageError, match=said):
        slots("slurm", SLURM_NODELIST="a,b", SLURM_NTASKS="6", SLURM_TASKS_PER_NODE=counts)


def test_pbs(tmp_path):
    (tmp_path / "123.server").write_text("b\na\nb\na\n")
    assert slots("pbs", PBS_NODEFILE="123.server") == [("b", 2), ("a", 2)]
    with pytest.raises(UsageError, match="no such hostfile: gone"):
        slots("pbs", PBS_NODEFILE="gone")


@pytest.mark.parametrize(("source", "variable"), [("slurm", "SLURM_JOB_NODELIST"), ("pbs", "PBS_NODEFILE")])
def test_outside_an_allocation(source, variable):
    with pytest.raises(UsageError, match=f"{variable} is not set"):
        slots(source)
