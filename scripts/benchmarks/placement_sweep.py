"""Tries placements by hand, as an expert would, and races the best of them against the planner's."""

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
from benchmarks.emulated_link import Link
from benchmarks.workers import FAR, NEAR, WIFI, workers
from benchmarks.workloads import SAMPLING, document
from llmrun.store.gguf_header import read_header

# At this context the planner's typical turn is 512 tokens in and 128 out, which keeps a sweep to minutes.
_CONTEXT, _PROMPT_TOKENS, _REPLY_TOKENS = 1024, 512, 128
_FINALISTS = 2


@dataclass(frozen=True)
class Cluster:
    links: dict[str, Link]
    host: bool  # whether it may take blocks
    caps: dict[str, float] = field(default_factory=dict)  # as shares of the model's file
    steps: int = 5  # in which the blocks are dealt out


CLUSTERS = {
    "near and far": Cluster({"near": NEAR, "far": FAR}, host=False, steps=4),
    "host and near": Cluster({"near": NEAR}, host=True),
    "two capped on Wi-Fi": Cluster({"small": WIFI, "large": WIFI}, False, {"small": 0.55, "large": 0.9}, steps=15),
    "capped host, capped near, far": Cluster({"near": NEAR, "far": FAR}, True, {"CPU": 0.7, "near": 0.7}, steps=4),
}


@dataclass(frozen=True)
class ByHand:
    stages: tuple[tuple[str, int], ...]
    ubatch_size: int = 128
    output_on_host: bool = True

    def __str__(self) -> str:
        stages = " ".join(f"{name}={count}" for name, count in self.stages)
        return f"{stages}, ubatch {self.ubatch_size}, output {'on the host' if self.output_on_host else 'last'}"

    def options(self, names: dict[str, str]) -> dict[str, Any]:
        shares = {names[name]: count for name, count in self.stages if name != "CPU"}
        options: dict[str, Any] = {"ubatch_size": self.ubatch_size, "devices": list(shares), "gpu_layers": 0}
        if shares:
            shares[next(reversed(shares))] += 1
            options |= {"tensor_split": list(shares.values()), "gpu_layers": sum(shares.values())}
            options["tensor_overrides"] = (
                {r"^output\.|^output_norm\.|^token_embd\.": "CPU"} if self.output_on_host else {}
            )
        return options


def sweep(name: str, model: Path, laps: int, rng: random.Random) -> dict[str, Any]:
    cluster, seconds = CLUSTERS[name], {}
    print(f"\n{name}", flush=True)

    def try_out(placement: ByHand) -> None:
        with contextlib.suppress(llmrun.ModelError), _loaded(model, cluster, placement) as (loaded, _):  # over a cap
            seconds[placement] = _turn_s(loaded, _prompt(loaded, rng))
            print(f"  {seconds[placement]:5.1f} s  {placement}", flush=True)

    for placement in _splits(cluster, read_header(model).of_architecture("block_count")):
        try_out(placement)
    best = min(seconds, key=seconds.__getitem__)
    for variant in (*(replace(best, ubatch_size=size) for size in (64, 256, 512)), replace(best, output_on_host=False)):
        try_out(variant)

    # Single laps are noisy, and their winner is partly lucky. So the best few race again, in turns.
    finalists = sorted(seconds, key=seconds.__getitem__)[:_FINALISTS]
    with contextlib.ExitStack() as stack:
        *rivals, (planned, plan) = (stack.enter_context(_loaded(model, cluster, each)) for each in (*finalists, None))
        assert plan and plan.predicted and plan.predicted.turn
        runners = [planned, *(loaded for loaded, _ in rivals)]
        times: dict[llmrun.Model, list[float]] = {runner: [] for runner in runners}
        for lap in range(laps):
            prompt = _prompt(planned, rng)
            for runner in reversed(runners) if lap % 2 else runners:
                times[runner].append(_turn_s(runner, prompt))
        real = planned.status()["plan"]["devices"]
    ours, *theirs = times.values()
    ratios = {
        str(each): statistics.median(b / a for a, b in zip(ours, own, strict=True))
        for each, own in zip(finalists, theirs, strict=True)
    }
    result = {
        "plan": plan.to_dict(),
        "sweep_s": {str(each): value for each, value in seconds.items()},
        "final_s": dict(zip(["planned", *ratios], times.values(), strict=True)),
        "against_best": min(ratios.values()),
        "predicted_over_measured": statistics.median(ours) / plan.predicted.turn.total_s,
        "bytes_error": max(
            abs(each.used_bytes / (now["weights_bytes"] + now["kv_bytes"] + now["compute_bytes"]) - 1)
            for each, now in zip(plan.devices, real, strict=True)
        ),
    }
    print(f"  Planned: {plan}; ubatch {plan.ubatch_size}; {statistics.median(ours):.1f} s a turn")
    print(*(f"  {ratio:.2f} of the speed of {each}" for each, ratio in ratios.items()), sep="\n")
    print("  Predicted / measured {predicted_over_measured:.2f}; bytes off by {bytes_error:.2%}".format(**result))
    return result


def _splits(cluster: Cluster, blocks: int) -> Iterator[ByHand]:
    """Every choice and order of the devices, with the host first if at all."""
    names = [*["CPU"] * cluster.host, *cluster.links]
    cuts = sorted({blocks * step // cluster.steps for step in range(1, cluster.steps)} - {0})
    for count in range(1, len(names) + 1):
        for order, edges in itertools.product(
            itertools.permutations(names, count), itertools.combinations(cuts, count - 1)
        ):
            if "CPU" not in order[1:]:
                counts = (end - start for start, end in itertools.pairwise((0, *edges, blocks)))
                yield ByHand(tuple(zip(order, counts, strict=True)))


@contextlib.contextmanager
def _loaded(model: Path, cluster: Cluster, by_hand: ByHand | None) -> Iterator[tuple[llmrun.Model, llmrun.Plan | None]]:
    with workers(list(cluster.links.values())) as addresses:
        names = {"CPU": "CPU", **dict(zip(cluster.links, addresses, strict=True))}
        memory = {names[name]: int(share * model.stat().st_size) for name, share in cluster.caps.items()}
        options: dict[str, Any] = {"rpc": addresses, "memory": memory, "context": _CONTEXT, "threads": 1}
        options |= by_hand.options(names) if by_hand else {"devices": [*["CPU"] * cluster.host, *addresses]}
        plan = None if by_hand else llmrun.plan(model, retime=True, local=True, **options)
        with llmrun.load(plan) if plan else llmrun.load(model, local=True, **options) as loaded:
            loaded.complete([1] * 200, max_tokens=2)
            yield loaded, plan


def _prompt(model: llmrun.Model, rng: random.Random) -> list[int]:
    return model.tokenize(document(_PROMPT_TOKENS, rng, lambda text: len(model.tokenize(text))))[:_PROMPT_TOKENS]


def _turn_s(model: llmrun.Model, prompt: list[int]) -> float:
    settings: dict[str, Any] = {**SAMPLING, "max_tokens": _REPLY_TOKENS, "seed": 1}
    started = time.perf_counter()
    model.complete(prompt, **settings)
    return time.perf_counter() - started
