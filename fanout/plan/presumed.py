"""Without SSH only one node is seen. The others are taken to be like it, with fixed ports."""

from __future__ import annotations

from dataclasses import replace

from fanout.errors import LaunchError
from fanout.plan.addresses import Address
from fanout.plan.layout import Site
from fanout.plan.model import Unfit
from fanout.plan.placement import members_by_node, place
from fanout.plan.ports import port_needs, service_nodes
from fanout.plan.spec import JobSpec


def with_presumed_sites(spec: JobSpec, own: Site) -> list[Site]:
    """Every node's site, given that of `spec.local_node`."""
    services = service_nodes(spec)
    unchecked = replace(spec, devices=replace(spec.devices, check=False))
    sites = []
    for node, (host, members) in enumerate(zip(spec.hosts, members_by_node(spec), strict=True)):
        if node == spec.local_node:
            sites.append(own)
            continue
        # Devices that are named for another node need not exist on this one.
        names_devices = bool(host.gpus or spec.mapping)
        facts = replace(own.facts, env={}) if names_devices else own.facts
        try:
            placement = place(unchecked if names_devices else spec, node, members, facts)
            needs = port_needs(spec, node, placement, services)
        except Unfit as unfit:
            raise LaunchError([unfit.on(host.label)]) from None
        ports = [need.fixed or 0 for need in needs]
        sites.append(Site(facts, placement, needs, ports, Address(host.addr or host.name, None), own.workdir))
    return sites
