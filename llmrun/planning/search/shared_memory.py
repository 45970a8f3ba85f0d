"""Handles memory that several nodes share. The search knows only a limit per node, so an overdrawn pool is divided."""

from dataclasses import replace

from llmrun.planning.search.budgets import unshared_bytes
from llmrun.planning.search.placement import Placement
from llmrun.planning.search.placement_cost import Costs
from llmrun.planning.search.topology import Cluster, Node


def divisions(costs: Costs, placement: Placement) -> list[Cluster]:
    """Returns clusters that each divide the first memory pool that the placement overdraws, or none if all hold."""
    used_bytes = {
        node: float(costs.bytes_on(node, start, end, last) + costs.graph_cache_bytes(node, start, end))
        for node, start, end, last in costs.holdings(placement)
    }
    for pool in dict.fromkeys(node.memory_pool for node in used_bytes if node.memory_pool):
        members = [node for node in used_bytes if node.memory_pool == pool]
        drawn_bytes = sum(max(0, used_bytes[node] - unshared_bytes(node, members)) for node in members)
        if drawn_bytes <= min(node.room_bytes for node in members):
            continue
        placed = placement.spans()
        # Those with blocks are served first, and among them the fastest.
        members.sort(key=lambda node: (node.name not in placed, float(costs.decode_s(node, 0, 1))))
        as_placed = {node: used_bytes[node] if node.name in placed else node.cap_bytes for node in members}
        # Each node that is used needs buffers too, so one alone may fit where several don't.
        alone = [{each: node.room_bytes if each is node else 0 for each in members} for node in members]
        return [_divided(costs, wanted_bytes) for wanted_bytes in (as_placed, *alone)]
    return []


def _divided(costs: Costs, wanted_bytes: dict[Node, float]) -> Cluster:
    """Gives each node in order what it wants of their pool, once the host has what it needs even without blocks."""
    host = costs.cluster.host
    host_bytes = float(costs.bytes_on(host, 0, 0)) if host in wanted_bytes else 0
    left_bytes = min(node.room_bytes for node in wanted_bytes) - host_bytes
    nodes = []
    for node, wanted in wanted_bytes.items():
        reserved_bytes = host_bytes if node is host else unshared_bytes(node, wanted_bytes)
        granted_bytes = max(0, min(left_bytes, wanted - reserved_bytes))
        deficit_bytes = max(0, -left_bytes)  # where the pool can't even hold the host's part
        nodes.append(replace(node, room_bytes=reserved_bytes + granted_bytes - deficit_bytes, memory_pool=None))
        left_bytes -= granted_bytes
    return costs.cluster.with_nodes(*nodes)
