"""Describes devices as the search sees them: their memory, their speed and their link to the host."""

import math
from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Speed:
    """Seconds per unit of the work that a `Block` lists. The profile cache stores these fields by name."""

    per_node: float  # for each operation of the graph
    per_byte: float  # of weights read
    per_mac: float  # for each further token of a step, which reads no more weights
    per_attention_mac: float  # in decoding on a CPU, which is bound by arithmetic
    per_kv_byte: float  # in decoding on a GPU, which is bound by memory bandwidth
    per_prompt_attention_mac: float
    # The share of the time for reading weights in which further tokens are computed too. At 0 the two times add up,
    # and at 1 a step takes the longer of them.
    shared_read_time: float = 0


@dataclass(frozen=True)
class Link:
    """The connection from the host to a device. The default costs nothing, as the host's own does."""

    round_trip_s: float = 0
    up_bytes_per_s: float = math.inf  # towards the device
    down_bytes_per_s: float = math.inf


# For a device that has not been timed.
DEFAULT_SPEED = Speed(1e-6, 1e-10, 1e-11, 0, 0, 0)

# Nominal figures stand in for timings where noise must not decide. Only their ratios matter.
_NOMINAL_CPU_SPEED = Speed(2e-6, 1.6e-11, 1.7e-12, 0, 1.6e-11, 1.7e-12)  # a desktop's: 60 GB/s and 1.2 TFLOPS
_NOMINAL_GPU_SPEED = Speed(2e-6, 2.5e-12, 7e-14, 0, 2.5e-12, 7e-14)  # a mid-range card's: 400 GB/s and 30 TFLOPS
_NOMINAL_LOCAL_LINK = Link(2e-5, 25e9, 25e9)  # PCIe 4
_NOMINAL_WORKER_LINK = Link(5e-4, 117e6, 117e6)  # gigabit Ethernet


@dataclass(frozen=True)
class Node:
    """One device that may hold a part of the model."""

    name: str
    room_bytes: float  # what is free, less a margin
    cap_bytes: float = math.inf  # bounds weights, KV cache and compute buffers, but not a worker's cached graphs
    speed: Speed = DEFAULT_SPEED
    link: Link = Link()
    remote: bool = False
    bytes_per_graph_node: float = 0  # of the graphs that a worker caches, where they come out of `room_bytes`
    # Nodes with the same pool share the least of their rooms, and the rest of a node's room is its own.
    memory_pool: str | None = None
    takes_op_offload: bool = False  # ggml sends it the host's weights for a prompt, as to any local discrete GPU
    penalty_s: float = 0  # added to a turn that uses this node at all
    extra_bytes: float = 0  # that a dry load found beyond the estimate
    is_cpu: bool = False
    worker: str | None = None  # the name of the worker that lends it, which its other devices have too
    sends_top_logits: bool = False  # in place of whole rows

    @property
    def runner(self) -> str:
        """The name that it shares with the devices that never compute at the same time as it does."""
        return self.worker or self.name

    @property
    def limit_bytes(self) -> float:
        return min(self.room_bytes, self.cap_bytes)


@dataclass(frozen=True)
class Cluster:
    """This machine's CPU, which always holds the embeddings, and the other devices on offer."""

    host: Node
    others: tuple[Node, ...] = ()
    host_takes_blocks: bool = True
    host_overlaps: bool = True  # whether it can compute while the others do, which it can't if they share its cores

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.host, *self.others)

    @property
    def local_gpus(self) -> list[Node]:
        return [node for node in self.others if not node.remote]

    def node(self, name: str) -> Node:
        return next(node for node in self.nodes if node.name == name)

    def with_nodes(self, *changed: Node) -> Self:
        """Returns a cluster in which these nodes replace those of the same name. New names are added at the end."""
        host, *others = {node.name: node for node in (*self.nodes, *changed)}.values()
        return replace(self, host=host, others=tuple(others))

    def with_nominal_speeds(self) -> Self:
        """Returns the cluster with the figures of typical hardware of each kind, in place of any measured ones."""
        nodes = [replace(self.host, speed=_NOMINAL_CPU_SPEED)]
        for node in self.others:
            speed = _NOMINAL_CPU_SPEED if node.is_cpu else _NOMINAL_GPU_SPEED
            link = _NOMINAL_WORKER_LINK if node.remote else _NOMINAL_LOCAL_LINK
            nodes.append(replace(node, speed=speed, link=link))
        return self.with_nodes(*nodes)
