"""Gives a cluster's nodes their speeds and links: from the profile cache, measured now, or as a last resort guessed."""

import platform
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from llmrun.config.units import KIB
from llmrun.errors import OutOfMemoryError
from llmrun.native.bench import time_transfers
from llmrun.native.library import llama
from llmrun.planning.profile.profile_cache import recall_figures, remember
from llmrun.planning.profile.timing import time_devices
from llmrun.planning.profile.trials import Benchmark, Trial, trial_for
from llmrun.planning.search.topology import DEFAULT_SPEED, Cluster, Link, Node, Speed
from llmrun.types.devices import Device, find

_ASSUMED_LINK = Link(0.002, 100e6, 100e6)  # gigabit Ethernet
_LINK_CHECK_BYTES = 256 * KIB  # the longest transfer over a link whose rates are cached
_LINK_CHANGE_FACTOR = 3  # beyond what a busy machine does to a rate, and less than a move from Ethernet to Wi-Fi


@dataclass(frozen=True)
class Profiler:
    """Profiles devices for one model, on the main thread of the planning child, and caches what it measures."""

    devices: Sequence[Device]
    silent: Collection[str]  # the names of workers that can't be asked now
    benchmark: Benchmark
    retime: bool  # measure even what is cached
    report: Callable[[str], None]

    def timed(self, cluster: Cluster) -> tuple[Cluster, list[str]]:
        """Returns the cluster with its figures, and the names of the nodes whose speed is a guess."""
        cluster = cluster.with_nodes(*(replace(node, link=self._link(node)) for node in cluster.others))
        speeds: dict[str, Speed | None] = {}
        trials = []
        for node in cluster.nodes:
            device = find(node.name, self.devices)
            trial = self._trial(cluster, node) if self._is_reachable(device) else None
            # A figure from a much smaller model than could be timed now may owe its speed to the processor's cache.
            least_room_bytes = trial.room_bytes / 2 if trial else 0
            speeds[node.name] = recall_figures(speed_key(device, self.benchmark), Speed, room_bytes=least_room_bytes)
            if trial and (self.retime or not speeds[node.name]):
                trials.append(trial)
        speeds.update(self._measure(trials))

        guess = next(filter(None, speeds.values()), DEFAULT_SPEED)  # the host's, if that is known
        nodes = [replace(node, speed=speeds[node.name] or guess) for node in cluster.nodes]
        return cluster.with_nodes(*nodes), [name for name, speed in speeds.items() if not speed]

    def _measure(self, trials: Sequence[Trial]) -> dict[str, Speed]:
        """Returns the speeds by device name, without those of devices that run out of memory."""
        if trials:
            self.report(f"Timing {', '.join(trial.device.name for trial in trials)}. This is done once.")
        while trials:
            try:
                speeds = time_devices(trials)
            except OutOfMemoryError as error:
                others = [trial for trial in trials if trial.device.name != error.device]
                if len(others) == len(trials):  # it isn't known which one to leave out
                    break
                trials = others
                continue
            for trial, speed in zip(trials, speeds, strict=True):
                remember(speed_key(trial.device, self.benchmark), speed, room_bytes=trial.room_bytes)
            return {trial.device.name: speed for trial, speed in zip(trials, speeds, strict=True)}
        return {}

    def _link(self, node: Node) -> Link:
        """Returns the node's link. A worker's is timed in full only once, since that sends it megabytes."""
        device = find(node.name, self.devices)
        cached = recall_figures(link_key(device.name), Link)
        if not self._is_reachable(device):
            return cached or _ASSUMED_LINK
        try:
            if cached and device.worker and not self.retime:
                rates = (cached.up_bytes_per_s, cached.down_bytes_per_s)
                check = Link(*time_transfers(device, min(node.limit_bytes, _LINK_CHECK_BYTES), rates))
                return checked_link(cached, check)
            link = Link(*time_transfers(device, node.limit_bytes))
        except OutOfMemoryError:
            return _ASSUMED_LINK
        remember(link_key(device.name), link)
        return link

    def _is_reachable(self, device: Device) -> bool:
        return not (device.worker and device.worker.name in self.silent)

    def _trial(self, cluster: Cluster, node: Node) -> Trial | None:
        # All devices hold their models at the same time, so those that share a memory each get a part.
        sharers = sum(each.memory_pool == node.memory_pool for each in cluster.nodes) if node.memory_pool else 1
        limit_bytes = min(node.cap_bytes, node.room_bytes / sharers)
        return trial_for(find(node.name, self.devices), node.link, self.benchmark, limit_bytes)


def checked_link(cached: Link, check: Link) -> Link:
    """Returns the link to plan with, given its cached figures and a short check of it.

    The round trip is today's. A cached rate holds unless the check is far from it, so that noise doesn't move weights
    between one load and the next. The result is not cached, as a short transfer gives only a rough rate.
    """

    def rate(cached_rate: float, check_rate: float) -> float:
        if check_rate < cached_rate / _LINK_CHANGE_FACTOR:
            return check_rate
        # The check's time is less a round trip. If that was overestimated, the rate can be any amount too high.
        least_rate = _LINK_CHECK_BYTES / (_LINK_CHECK_BYTES / check_rate + check.round_trip_s)
        return least_rate if least_rate > cached_rate * _LINK_CHANGE_FACTOR else cached_rate

    return Link(
        check.round_trip_s,
        rate(cached.up_bytes_per_s, check.up_bytes_per_s),
        rate(cached.down_bytes_per_s, check.down_bytes_per_s),
    )


def link_key(device_name: str) -> dict[str, object]:
    """Returns the profile cache's key for a link. It names this machine, since several may share a home folder."""
    return {"link": device_name, "from": platform.node()}


def speed_key(device: Device, benchmark: Benchmark) -> dict[str, object]:
    """Returns the profile cache's key for a speed: what it depends on, but for a worker's unknown threads."""
    params = benchmark.context_params
    return {
        "device": device.name,
        "from": platform.node(),
        "description": device.description,
        "total_bytes": device.total_bytes,
        "build": llama.__version__,
        "threads": params.threads if device.kind == "cpu" else None,
        "attention": [params.flash_attention, params.cache_type_k, params.cache_type_v],
        "weight_type": benchmark.weight_type,
        "width": benchmark.width,
    }
