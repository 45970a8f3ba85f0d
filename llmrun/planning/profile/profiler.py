"""Gives a cluster's nodes their speeds and links: remembered, measured now, or as a last resort assumed."""

import platform
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from llmrun.config.context_params import ContextParams
from llmrun.errors import OutOfMemoryError
from llmrun.native.bench import time_transfers
from llmrun.native.library import llama
from llmrun.planning.profile.profile_cache import recall_figures, remember
from llmrun.planning.profile.timing import Alive, Trial, time_devices, trial_for
from llmrun.planning.search.topology import ANY_SPEED, Cluster, Link, Node, Speed
from llmrun.types.devices import Device, find

_ASSUMED_LINK = Link(0.002, 100e6, 100e6)  # gigabit Ethernet


@dataclass(frozen=True)
class Profiler:
    found: Sequence[Device]
    silent: Collection[str]  # the names of workers that can't be asked now
    shape: ContextParams
    weight_type: int
    width: int  # a `trial_width`
    alive: Alive
    say: Callable[[str], None]

    def timed(self, cluster: Cluster, afresh: bool) -> tuple[Cluster, list[str]]:
        """And the names of the nodes whose speed is a guess."""
        cluster = cluster.with_nodes(*(replace(node, link=self._link(node, afresh)) for node in cluster.others))
        speeds = {node.name: self._recall(cluster, node) for node in cluster.nodes}
        wanted = [node for node in cluster.nodes if (afresh or not speeds[node.name]) and self._reachable(node)]
        trials = [trial for node in wanted if (trial := self._trial(cluster, node))]
        if trials:
            self.say(f"Timing {', '.join(trial.device.name for trial in trials)}. This is done once.")
        while trials:
            try:
                for trial, speed in zip(trials, time_devices(trials, self.alive), strict=True):
                    speeds[trial.device.name] = speed
                    remember(self._speed_key(trial.device), speed, room_bytes=trial.room_bytes)
                break
            except OutOfMemoryError as error:
                others = [trial for trial in trials if trial.device.name != error.device]
                trials = others if len(others) < len(trials) else []
        guess = speeds[cluster.host.name] or next(filter(None, speeds.values()), ANY_SPEED)
        nodes = (replace(node, speed=speeds[node.name] or guess) for node in cluster.nodes)
        return cluster.with_nodes(*nodes), [name for name, speed in speeds.items() if not speed]

    def _reachable(self, node: Node) -> bool:
        worker = find(node.name, self.found).worker
        return not (worker and worker.name in self.silent)

    def _link(self, node: Node, afresh: bool) -> Link:
        known = recall_figures(self._link_key(node), Link)
        if not self._reachable(node):
            return known or _ASSUMED_LINK
        self.alive(device := find(node.name, self.found))
        try:
            rates = (known.up_bytes_per_s, known.down_bytes_per_s) if known and device.worker and not afresh else None
            link = Link(*time_transfers(device, node.limit_bytes, rates))
        except OutOfMemoryError:
            return _ASSUMED_LINK
        remember(self._link_key(node), link)
        return link

    def _trial(self, cluster: Cluster, node: Node) -> Trial | None:
        sharing = sum(each.pool == node.pool for each in cluster.nodes) if node.pool else 1
        limit_bytes = min(node.cap_bytes, node.room_bytes / sharing)
        return trial_for(find(node.name, self.found), node.link, self.shape, self.weight_type, self.width, limit_bytes)

    def _recall(self, cluster: Cluster, node: Node) -> Speed | None:
        """A figure from a much smaller model may owe its speed to a cache."""
        trial = self._trial(cluster, node)
        least_bytes = trial.room_bytes / 2 if trial and self._reachable(node) else 0
        return recall_figures(self._speed_key(find(node.name, self.found)), Speed, room_bytes=least_bytes)

    def _link_key(self, node: Node) -> dict[str, object]:
        return {"link": node.name, "from": platform.node()}

    def _speed_key(self, device: Device) -> dict[str, object]:
        shape = self.shape
        return {
            "device": device.name,
            "from": platform.node(),
            "description": device.description,
            "total_bytes": device.total_bytes,
            "build": llama.__version__,
            "threads": shape.threads if device.kind == "cpu" else None,
            "attention": [shape.flash_attention, shape.cache_type_k, shape.cache_type_v],
            "weight_type": self.weight_type,
            "width": self.width,
        }
