"""From options and a command to a request that a controller can run. All of a wrong call fails here."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from fanout.api import cluster
from fanout.api.files import read_text_file
from fanout.api.options import Options, flag
from fanout.api.recovery import find_pool, recovery_for
from fanout.api.server_options import is_server_job, parse_role_args, role_groups, server_job
from fanout.api.variables import collect_variables
from fanout.control.request import JobRequest
from fanout.errors import UsageError
from fanout.hosts.host import Host
from fanout.plan.commands import PLACEHOLDERS, unknown_placeholders
from fanout.plan.mapping import apply_mapping, topology_addresses
from fanout.plan.planner import LONGEST_VARIABLE
from fanout.plan.roles import assign_roles, host_at, hosts_named_by
from fanout.plan.spec import (
    DEFAULT_SYNC_LIMIT,
    AutoMapping,
    Command,
    Devices,
    JobSpec,
    Limits,
    Member,
    Network,
)

# Where Paddle starts counting when every node must arrive at the same ports by itself.
_AGREED_START_PORT = 6070
_EXCLUSIVE = (("module", "no_python"), ("gpus", "xpus"), ("start_port", "port_range"))


def build_request(words: Sequence[str], options: Options, environ: Mapping[str, str]) -> JobRequest:
    for first, second in _EXCLUSIVE:
        if getattr(options, first) and getattr(options, second):
            raise UsageError(f"{flag(first)} and {flag(second)} contradict each other")
    if options.workdir and options.sync == "always":
        raise UsageError("--workdir and --sync always contradict each other", "--workdir sends no code")
    try:
        directory = os.getcwd()
    except OSError:
        raise UsageError("the current directory has been removed") from None

    limits = ("grace", "timeout", "hang_timeout", "lease", "node_timeout", "log_cap")
    spec = JobSpec(
        _command(words, options, directory),
        (),
        directory,
        name=options.name,
        nproc_per_node=options.nproc_per_node,
        devices=Devices(
            "xpu" if options.xpus else "gpu",
            options.xpus or options.gpus,
            options.gpus_per_proc or 1,
            options.isolate_devices,
            not options.no_device_check,
            options.bind == "numa",
        ),
        network=_network(options, environ),
        limits=Limits(**{name: value for name in limits if (value := getattr(options, name)) is not None}),
        python=options.python,
        head_python=_active_python(environ),
        setup=options.setup,
        workdir=options.workdir,
        sync=options.sync or "auto",
        sync_limit=options.sync_limit or DEFAULT_SYNC_LIMIT,
        backend=None if options.backend == "auto" else options.backend,
        template=options.template,
        with_coverage=environ.get("WITH_COVERAGE") == "ON",
        log_dir=options.log_dir,
    )
    pool, candidates = find_pool(options, environ) or (None, ())
    spec = replace(spec, hosts=candidates) if pool else _with_places(spec, options, environ)
    spec = replace(
        spec,
        env=collect_variables(options, environ, is_remote=spec.local_node is None),
        role_args=parse_role_args(options.role_args, {"trainer", *(member.role for member in spec.members)}),
    )
    arguments = [*spec.command.words, *(word for words in spec.role_args.values() for word in words)]
    if spec.template and (unknown := unknown_placeholders(arguments)):
        known = " ".join(f"{{{name}}}" for name in PLACEHOLDERS)
        raise UsageError(f"--template knows no {{{unknown[0]}}}", f"it fills in {known}")
    ssh = cluster.ssh_options(options) if spec.local_node is None else None
    return JobRequest(spec, ssh, recovery_for(options, spec, pool))


def _active_python(environ: Mapping[str, str]) -> str | None:
    found = (shutil.which(name, path=environ.get("PATH")) for name in ("python", "python3"))
    return next((os.path.abspath(path) for path in found if path), None)


def _command(words: Sequence[str], options: Options, directory: str) -> Command:
    if not words or not words[0]:
        raise UsageError("there is nothing to run", "name a script: fanout run -H hosts.txt train.py")
    if any("\0" in word or len(os.fsencode(word)) > LONGEST_VARIABLE for word in words):
        raise UsageError("an argument holds a NUL character, or is over the kernel's limit of 128 KiB")
    # The nodes read text as UTF-8, whatever the head's locale made of these bytes.
    target, *arguments = (os.fsencode(word).decode("utf-8", "surrogateescape") for word in words)
    kind: Literal["script", "module", "program"] = "module" if options.module else "script"
    # Paddle's launcher runs shell scripts as they are.
    if options.no_python or (kind == "script" and target.endswith(".sh")):
        kind = "program"
        target = target if "/" in target or not os.path.isfile(target) else f"./{target}"
    if kind != "module" and Path(target).is_relative_to(directory) and not options.workdir:
        # So that it means the copy, on a node that is sent the project.
        target = f"./{os.path.relpath(target, directory)}"
    return Command(kind, target, tuple(arguments))


def _network(options: Options, environ: Mapping[str, str]) -> Network:
    start_port = options.start_port
    if environ.get("FLAGS_START_PORT") and not (start_port or options.port_range):
        start_port = cluster.number_from(environ, "FLAGS_START_PORT", 1, 65535)
    return Network(
        options.interface, options.port_range, start_port, options.master_addr, options.master_port
    )


def _with_places(spec: JobSpec, options: Options, environ: Mapping[str, str]) -> JobSpec:
    """Fills in the hosts, who runs on them, and which of them is this machine."""
    listed = cluster.listed_hosts(options, environ, options.nnodes)
    own_rank = cluster.node_rank(options, environ)
    has_servers = is_server_job(options, listed or ())
    groups = role_groups(options) if has_servers else []
    is_mapped = options.enable_auto_mapping or options.cluster_topo_path or options.rank_mapping_path

    if not (listed or options.standalone or is_mapped) and (cloud := cluster.find_cloud(environ)):
        if has_servers or environ.get("PADDLE_PSERVERS_IP_PORT_LIST"):
            return replace(spec, hosts=(cluster.THIS_MACHINE,), local_node=0, nproc_per_node=1, is_bare=True)
        network = replace(spec.network, start_port=None, granted_ports=cloud.ports)
        return replace(spec, hosts=cloud.hosts, local_node=cloud.node_rank, network=network)

    if is_mapped:
        spec = _with_topology(spec, options, listed, has_servers)
    else:
        hosts = listed or hosts_named_by(groups) or _unlisted_hosts(options, own_rank)
        spec = replace(spec, hosts=tuple(hosts))
    if options.nnodes and options.nnodes != len(spec.hosts):
        raise UsageError(f"--nnodes is {options.nnodes}, but {len(spec.hosts)} hosts are named")

    if own_rank is not None:
        if own_rank >= len(spec.hosts):
            raise UsageError(
                f"--node-rank is {own_rank}, but the nodes are numbered 0 to {len(spec.hosts) - 1}"
            )
        spec = _with_fixed_ports(
            replace(spec, local_node=own_rank), options, are_peers_known=bool(listed or spec.members)
        )
    elif not options.hosts and cluster.is_this_machine(spec.hosts):
        spec = replace(spec, local_node=0)

    if has_servers:
        per_node = spec.nproc_per_node if isinstance(spec.nproc_per_node, int) else None
        members = assign_roles(groups, spec.hosts, per_node)
        spec = _without_idle_hosts(replace(spec, servers=server_job(options, environ)), members)
    if options.rank_mapping_path:
        spec = apply_mapping(spec, read_text_file(options.rank_mapping_path), options.rank_mapping_path)
    return spec


def _unlisted_hosts(options: Options, own_rank: int | None) -> list[Host]:
    if (options.nnodes or 1) == 1:
        return [cluster.THIS_MACHINE]
    if own_rank is None:
        raise UsageError(
            f"--nnodes {options.nnodes} needs hosts", "add -H hosts.txt; one command starts them all"
        )
    if not options.master_addr:
        raise UsageError(
            "--node-rank needs to know the other nodes", "add -H hosts.txt, --ips or --master-addr"
        )
    return [host_at(options.master_addr), *(Host(f"node-{node}") for node in range(1, options.nnodes or 1))]


def _with_fixed_ports(spec: JobSpec, options: Options, *, are_peers_known: bool) -> JobSpec:
    if len(spec.hosts) == 1:
        return spec
    if options.port_range:
        raise UsageError(
            "with --node-rank, nodes cannot agree on picked ports", "use --start-port, not --port-range"
        )
    are_peers_known = are_peers_known or all(host.addr for host in spec.hosts)
    if not are_peers_known and (options.server_num or options.worker_num):
        raise UsageError("servers and workers need every node's address", "add -H hosts.txt or --ips")
    start_port = spec.network.start_port or _AGREED_START_PORT
    return replace(
        spec, network=replace(spec.network, start_port=start_port, peers_are_known=are_peers_known)
    )


def _with_topology(spec: JobSpec, options: Options, listed: list[Host] | None, has_servers: bool) -> JobSpec:
    if not (options.enable_auto_mapping and options.cluster_topo_path):
        raise UsageError("auto mapping needs both --enable-auto-mapping and --cluster-topo-path")
    if has_servers or options.gpus or options.xpus or options.nproc_per_node or options.gpus_per_proc:
        raise UsageError(
            "with auto mapping, the topology decides the processes and their devices",
            "leave those options out",
        )
    topology = read_text_file(options.cluster_topo_path)
    known = {name: host for host in listed or () for name in (host.name, host.addr)}
    hosts = []
    for address in topology_addresses(topology, options.cluster_topo_path):
        if listed and address not in known:
            raise UsageError(
                f"{options.cluster_topo_path}: {address} is not among the hosts", "give one of them addr="
            )
        hosts.append(replace(known[address], addr=address) if listed else host_at(address))
    members = tuple(Member("trainer", node) for node in range(len(hosts)))
    return replace(spec, hosts=tuple(hosts), members=members, mapping=AutoMapping(topology, is_mapped=False))


def _without_idle_hosts(spec: JobSpec, members: list[Member]) -> JobSpec:
    place = {node: index for index, node in enumerate(sorted({member.node for member in members}))}
    if spec.local_node is not None and spec.local_node not in place:
        raise UsageError(f"node {spec.local_node} has no process in this job")
    return replace(
        spec,
        hosts=tuple(spec.hosts[node] for node in place),
        local_node=None if spec.local_node is None else place[spec.local_node],
        members=tuple(replace(member, node=place[member.node]) for member in members),
    )
