"""Devices, as far as placing a model on them goes."""

import math
from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Speed:
    """Seconds per unit of the work that a `Block` lists."""

    per_node: float
    per_byte: float  # of weights read
    per_mac: float  # for each further token of a step, which reads no more weights
    per_attention_mac: float  # in decoding, where a CPU is bound by arithmetic...
    per_kv_byte: float  # ...and a GPU by memory
    per_prompt_attention_mac: float


@dataclass(frozen=True)
class Link:
    round_trip_s: float = 0
    up_bytes_per_s: float = math.inf  # towards the device
    down_bytes_per_s: float = math.inf


# For questions of memory alone.
ANY_SPEED = Speed(1e-6, 1e-10, 1e-11, 0, 0, 0)


@dataclass(frozen=True)
class Node:
    name: str
    room_bytes: float  # what is free, less a margin
    cap_bytes: float = math.inf
    speed: Speed = ANY_SPEED
    link: Link = Link()
    remote: bool = False
    bytes_per_graph_node: float = 0  # of the graphs that a worker keeps, where they take from that same room
    pool: str | None = None  # nodes that name the same one draw on one memory, and each has all of it as its room
    helps_host: bool = False  # it takes over the host's weights for a prompt, as a discrete GPU of this machine does
    toll_s: float = 0  # charged for using it at all
    extra_bytes: float = 0  # that a dry load found beyond the estimate

    @property
    def limit_bytes(self) -> float:
        return min(self.room_bytes, self.cap_bytes)


@dataclass(frozen=True)
class Cluster:
    host: Node
    others: tuple[Node, ...] = ()
    host_takes_blocks: bool = True
    host_overlaps: bool = True  # whether it can compute while the others do, which it can't if they share its cores

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.host, *self.others)

    def node(self, name: str) -> Node:
        return next(node for node in self.nodes if node.name == name)

    def with_nodes(self, *changed: Node) -> Self:
        """They replace those of the same name."""
        host, *others = {node.name: node for node in (*self.nodes, *changed)}.values()
        return replace(self, host=host, others=tuple(others))
