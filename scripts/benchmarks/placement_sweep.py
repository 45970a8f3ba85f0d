"""Times a grid of placements by hand, and compares the planner's choice with the best of them."""

import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import llmrun
from benchmarks.comparison import running_order
from benchmarks.emulated_link import Link
from benchmarks.workers import FAR, NEAR, OUTPUT_TENSORS, WIFI, block_count, workers
from benchmarks.workloads import SAMPLING, document

# At this context the planner's typical turn is 512 tokens in and 128 out, which keeps a sweep to minutes.
_CONTEXT = 1024
_PROMPT_TOKENS = 512
_REPLY_TOKENS = 128
_OTHER_UBATCH_SIZES = (64, 256, 512)
_FINALISTS = 2


@dataclass(frozen=True)
class Cluster:
    """Describes the host and the emulated workers that a sweep may use."""

    links: dict[str, Link]  # by worker
    host_takes_blocks: bool
    caps: dict[str, float] = field(default_factory=dict)  # by device, as shares of the model's file size
    grid_steps: int = 5  # a split is tried at each multiple of 1 / grid_steps of the blocks

    @property
    def devices(self) -> list[str]:
        """Returns the names of the devices that may take blocks."""
        return ["CPU", *self.links] if self.host_takes_blocks else list(self.links)


CLUSTERS = {
    "near and far": Cluster({"near": NEAR, "far": FAR}, host_takes_blocks=False, grid_steps=4),
    "host and near": Cluster({"near": NEAR}, host_takes_blocks=True),
    "two capped on Wi-Fi": Cluster(
        {"small": WIFI, "large": WIFI}, host_takes_blocks=False, caps={"small": 0.55, "large": 0.9}, grid_steps=15
    ),
    "capped host, capped near, far": Cluster(
        {"near": NEAR, "far": FAR}, host_takes_blocks=True, caps={"CPU": 0.7, "near": 0.7}, grid_steps=4
    ),
}


@dataclass(frozen=True)
class ManualPlacement:
    """Describes a placement that llama.cpp's own flags can express."""

    stages: tuple[tuple[str, int], ...]  # each device and its number of blocks, in order
    ubatch_size: int = 128
    output_on_host: bool = True

    def __str__(self) -> str:
        stages = " ".join(f"{name}={count}" for name, count in self.stages)
        return f"{stages}, ubatch {self.ubatch_size}, output {'on the host' if self.output_on_host else 'last'}"

    def options(self, addresses: dict[str, str]) -> dict[str, Any]:
        """Returns the keywords of `llmrun.load`, given each worker's address by its name."""
        layers = {addresses[name]: count for name, count in self.stages if name != "CPU"}
        options: dict[str, Any] = {"ubatch_size": self.ubatch_size, "devices": list(layers), "gpu_layers": 0}
        if layers:
            last_worker = list(layers)[-1]
            layers[last_worker] += 1  # llama.cpp counts the output layer as the last layer
            options["tensor_split"] = list(layers.values())
            options["gpu_layers"] = sum(layers.values())
            options["tensor_overrides"] = {OUTPUT_TENSORS: "CPU"} if self.output_on_host else {}
        return options


def sweep(name: str, model: Path, laps: int, rng: random.Random) -> dict[str, Any]:
    """Sweeps the named cluster, prints how the planner's choice compares, and returns the times and the plan."""
    cluster = CLUSTERS[name]
    print(f"\n{name}", flush=True)
    sweep_s = _time_placements(model, cluster, rng)

    # Single laps are noisy, so the fastest is partly lucky. The best few therefore run again, beside the planner's.
    finalists = sorted(sweep_s, key=sweep_s.__getitem__)[:_FINALISTS]
    with contextlib.ExitStack() as stack:
        rivals = {str(each): stack.enter_context(_load_by_hand(model, cluster, each)) for each in finalists}
        planned, plan = stack.enter_context(_load_as_planned(model, cluster))
        assert plan.predicted and plan.predicted.turn
        models = {"planned": planned, **rivals}
        final_s: dict[str, list[float]] = {title: [] for title in models}
        for lap in range(laps):
            prompt = _prompt(planned, rng)
            for title in running_order(models, lap):
                final_s[title].append(_turn_s(models[title], prompt))
        real_devices = planned.status()["plan"]["devices"]

    ratios = {}
    for title in rivals:
        pairs = zip(final_s["planned"], final_s[title], strict=True)
        ratios[title] = statistics.median(rival_s / planned_s for planned_s, rival_s in pairs)
    turn_s = statistics.median(final_s["planned"])
    predicted_over_measured = turn_s / plan.predicted.turn.total_s  # of speed, which is the inverse of time
    bytes_error = max(
        abs(device.used_bytes / (real["weights_bytes"] + real["kv_bytes"] + real["compute_bytes"]) - 1)
        for device, real in zip(plan.devices, real_devices, strict=True)
    )
    print(f"  Planned: {plan}; ubatch {plan.ubatch_size}; {turn_s:.1f} s a turn")
    for title, ratio in ratios.items():
        print(f"  {ratio:.2f} of the speed of {title}")
    print(f"  Predicted / measured {predicted_over_measured:.2f}; bytes off by {bytes_error:.2%}")
    return {
        "plan": plan.to_dict(),
        "sweep_s": {str(placement): seconds for placement, seconds in sweep_s.items()},
        "final_s": final_s,
        "against_best": min(ratios.values()),
        "predicted_over_measured": predicted_over_measured,
        "bytes_error": bytes_error,
    }


def _time_placements(model: Path, cluster: Cluster, rng: random.Random) -> dict[ManualPlacement, float]:
    """Times one turn of each split in the grid, and then of variants of the fastest. Those over a cap are left out."""
    seconds: dict[ManualPlacement, float] = {}

    def time_one(placement: ManualPlacement) -> None:
        with contextlib.suppress(llmrun.ModelError), _load_by_hand(model, cluster, placement) as loaded:
            seconds[placement] = _turn_s(loaded, _prompt(loaded, rng))
            print(f"  {seconds[placement]:5.1f} s  {placement}", flush=True)

    for placement in _splits(cluster, block_count(model)):
        time_one(placement)
    best = min(seconds, key=seconds.__getitem__)
    for ubatch_size in _OTHER_UBATCH_SIZES:
        time_one(replace(best, ubatch_size=ubatch_size))
    time_one(replace(best, output_on_host=False))
    return seconds


def _splits(cluster: Cluster, blocks: int) -> Iterator[ManualPlacement]:
    """Yields every choice and order of the devices, with every split in the grid."""
    grid = sorted({blocks * step // cluster.grid_steps for step in range(1, cluster.grid_steps)} - {0})
    for device_count in range(1, len(cluster.devices) + 1):
        for order in itertools.permutations(cluster.devices, device_count):
            if "CPU" in order[1:]:  # llama.cpp's flags can give the host only the first blocks
                continue
            for cuts in itertools.combinations(grid, device_count - 1):
                counts = (end - start for start, end in itertools.pairwise((0, *cuts, blocks)))
                yield ManualPlacement(tuple(zip(order, counts, strict=True)))


@contextlib.contextmanager
def _load_by_hand(model: Path, cluster: Cluster, placement: ManualPlacement) -> Iterator[llmrun.Model]:
    with (
        _new_workers(model, cluster) as (addresses, options),
        llmrun.load(model, **options, **placement.options(addresses)) as loaded,
    ):
        _warm_up(loaded)
        yield loaded


@contextlib.contextmanager
def _load_as_planned(model: Path, cluster: Cluster) -> Iterator[tuple[llmrun.Model, llmrun.Plan]]:
    with _new_workers(model, cluster) as (addresses, options):
        plan = llmrun.plan(model, retime=True, devices=[addresses[name] for name in cluster.devices], **options)
        with llmrun.load(plan) as loaded:
            _warm_up(loaded)
            yield loaded, plan


@contextlib.contextmanager
def _new_workers(model: Path, cluster: Cluster) -> Iterator[tuple[dict[str, str], dict[str, Any]]]:
    """Starts the cluster's workers. Yields each device's address by its name, and the options that all loads share."""
    with workers(list(cluster.links.values())) as rpc:
        addresses = {"CPU": "CPU", **dict(zip(cluster.links, rpc, strict=True))}
        memory = {addresses[name]: int(share * model.stat().st_size) for name, share in cluster.caps.items()}
        yield addresses, {"rpc": rpc, "memory": memory, "context": _CONTEXT, "threads": 1, "local": True}


def _warm_up(model: llmrun.Model) -> None:
    model.complete([1] * 200, max_tokens=2)


def _prompt(model: llmrun.Model, rng: random.Random) -> list[int]:
    prompt = document(_PROMPT_TOKENS, rng, lambda text: len(model.tokenize(text)))
    return model.tokenize(prompt)[:_PROMPT_TOKENS]


def _turn_s(model: llmrun.Model, prompt: list[int]) -> float:
    settings: dict[str, Any] = {**SAMPLING, "max_tokens": _REPLY_TOKENS, "seed": 1}
    started = time.perf_counter()
    model.complete(prompt, **settings)
    return time.perf_counter() - started
