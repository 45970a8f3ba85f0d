"""Memory that several nodes share. The search knows only a limit per node, so an overdrawn pool is divided up."""

from dataclasses import replace

from llmrun.planning.search.placement_cost import Costs, Placement
from llmrun.planning.search.topology import Cluster, Node


def divisions(costs: Costs, placement: Placement) -> list[Cluster]:
    """Ways to give each node a part of its own, of the first pool that the placement overdraws, if any."""
    used = {
        node: float(costs.bytes_on(node, start, end, last) + costs.graph_cache_bytes(node, start, end))
        for node, start, end, last in costs.holdings(placement)
    }
    for pool in dict.fromkeys(node.pool for node in used if node.pool):
        members = [node for node in used if node.pool == pool]
        if sum(used[node] for node in members) > members[0].room_bytes:
            members.sort(key=lambda node: (node.name not in placement.spans(), float(costs.decode_s(node, 0, 1))))
            as_placed = {node: used[node] if node.name in placement.spans() else node.cap_bytes for node in members}
            # Each node that is used needs buffers too, so one alone may fit where several don't.
            alone = ({each: node.room_bytes * (each is node) for each in members} for node in members)
            return [_divided(costs, wanted) for wanted in (as_placed, *alone)]
    return []


def _divided(costs: Costs, wanted: dict[Node, float]) -> Cluster:
    """First come, first served, once the host has what it needs even without blocks."""
    host = costs.cluster.host
    reserved = float(costs.bytes_on(host, 0, 0)) * (host in wanted)
    left, parts = next(iter(wanted)).room_bytes - reserved, []
    for node, amount in wanted.items():
        own = reserved * (node is host)
        part = max(0, min(left, amount - own))
        parts.append(replace(node, room_bytes=own + part + min(0, left), pool=None))
        left -= part
    return costs.cluster.with_nodes(*parts)
