"""Where the launchers run: Docker nodes, and one more container on their network as the head."""

import contextlib
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness.cluster import in_parallel
from tests.harness.docker_cluster import DockerCluster
from tests.harness.keys import make_key
from tests.harness.machine import CHECKOUT


class Rig:
    def __init__(self, cluster, folder):
        self.head, *self.nodes = cluster.nodes
        self.folder = folder
        """The working directory, which all containers share."""

    def time(self, command):
        """Seconds from start to exit, by a clock on the head, so that `docker exec` is not counted."""
        self.wait_until_idle()
        script = f"""
            cd {self.folder}
            start=$EPOCHREALTIME
            {shlex.join(command)} </dev/null >/tmp/output 2>&1 || {{ cat /tmp/output; exit 1; }}
            echo $start $EPOCHREALTIME
        """
        start, end = map(float, self.head.run(script).stdout.split())
        return end - start

    def wait_until_idle(self):
        """What one launcher leaves winding down must not be charged to the next."""
        in_parallel(lambda node: node.wait_until_idle(), [self.head, *self.nodes])


@contextlib.contextmanager
def start_rig(node_count, packages):
    with tempfile.TemporaryDirectory(prefix="fanout-bench-") as name:
        folder = Path(name)
        shared = folder / "shared"
        shared.mkdir()
        shared.chmod(0o777)
        key = make_key(folder / "client_key")
        with DockerCluster(
            folder, 1 + node_count, client_key=key, shared=shared, packages=packages
        ) as cluster:
            _let_all_log_in(cluster, key, shared / "ssh")
            _install_fanout(cluster.nodes[0], shared / "site")
            work = shared / "work"
            work.mkdir()
            work.chmod(0o777)
            yield Rig(cluster, work)


def _let_all_log_in(cluster, key, folder):
    """On the nodes too: with many of them, mpirun has nodes start other nodes."""
    folder.mkdir()
    shutil.copy(key, folder / "id_ed25519")
    (folder / "known_hosts").write_text("".join(node.known_hosts_line for node in cluster.nodes))
    script = f"cp -r {folder} ~alice/.ssh && chown -R alice: ~alice/.ssh"
    in_parallel(lambda node: node.run(script, "root"), cluster.nodes)


def _install_fanout(head, site):
    """The head has no route to a package index, so its wheels are chosen from out here."""
    version = head.run("python3 -c 'import sys; print(*sys.version_info[:2], sep=\".\")'").stdout.strip()
    glibc, machine = head.run("getconf GNU_LIBC_VERSION | cut -d. -f2; uname -m").stdout.split()
    platforms = [f"--platform=manylinux_2_{minor}_{machine}" for minor in range(17, int(glibc) + 1)]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--root-user-action=ignore"]
    wheels = [f"--python-version={version}", *platforms, "--only-binary=:all:"]
    subprocess.run([*pip, *wheels, f"--target={site}", CHECKOUT], check=True)
    packages = f"/usr/local/lib/python{version}/dist-packages"
    head.run(
        f"mkdir -p {packages} && cp -r {site}/. {packages} && python3 -m compileall -qq {packages}", "root"
    )
    _, script = (site / "bin/fanout").read_text().split("\n", 1)
    head.install("fanout", f"#!/usr/bin/python3\n{script}")
