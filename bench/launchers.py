"""How each launcher is told to run a script. All read the same hostfile, of `ADDRESS slots=N` lines."""

PACKAGES = ("openmpi-bin",)
# The default key exchange would double the launch time of whatever uses the system ssh.
FAST_SSH = "-o KexAlgorithms=curve25519-sha256"


def fanout(row, hostfile, script):
    return ["fanout", "run", "-H", hostfile, "--nproc-per-node", str(row.per_node), script]


def mpirun(row, hostfile, script):
    placement = ["--hostfile", hostfile, "-n", str(row.nodes * row.per_node), "--bind-to", "none"]
    return ["mpirun", "--mca", "plm_rsh_args", FAST_SSH, *placement, "python3", script]


LAUNCHERS = {"fanout": fanout, "mpirun": mpirun}
