"""Compares llmrun with no flags against llama-server on a model with an MTP head, at each of its draft lengths."""

import contextlib
import random
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.comparison import median_with_range, run_in_turn, warm_up
from benchmarks.contests import DEFAULTS, OURS, SLOT_FLAGS
from benchmarks.head_model import LIFE_SIZE, SMALL, head_model
from benchmarks.pacing import Pace
from benchmarks.workers import OUTPUT_TENSORS, WIRED, workers
from benchmarks.workloads import WORKLOADS
from llmrun.planning.device_list import local_devices

# The model's step takes 65 ms on it, which one real core keeps up with for up to eight tokens.
_PACE = Pace("paced like a GPU", megabytes_per_s=1800, gigaflops=80)
_LENGTHS = (2, 3, 4, 6)
_TEMPERATURES = (0.8, 0)
# The random model starts every reply alike. This keeps llmrun's n-gram lookup from finding the earlier laps' replies.
_FRESH = {"cache_prompt": False}
_OUTPUT_ON_HOST = ("-t", "1", "-ot", f"{OUTPUT_TENSORS}=CPU")


def compare_with_head(model: Path | None, programs: Path, laps: int, rng: random.Random) -> dict[str, Any]:
    """Prints a table, and returns the laps by temperature. Without a GPU, each server gets a paced worker.

    `model` must have an MTP head inside. By default it is a random one, which on a GPU has 7 GB.
    """
    is_paced = not any(device.default for device in local_devices())
    model = model or head_model(SMALL if is_paced else LIFE_SIZE)
    print(f"\n{model.name}, on {f'a worker {_PACE} at {WIRED}' if is_paced else 'the GPU'}\n")
    print("| Temperature | llmrun, tokens/s | Against | Ratio |\n|---|---|---|---|")
    results = {}
    with contextlib.ExitStack() as stack:

        def placement() -> list[str]:
            return ["--rpc", *stack.enter_context(workers([WIRED], _PACE))] if is_paced else []

        def theirs(*flags: str) -> servers.Server:
            return stack.enter_context(
                servers.llama_server(programs, model, [*placement(), *flags], match_llmrun=False)
            )

        our_flags = placement()
        if is_paced:  # or the planner would keep so small a model on the host
            our_flags += ["-dev", our_flags[1]]
        running = {DEFAULTS: theirs(), OURS: stack.enter_context(servers.llmrun(model, our_flags))}
        for length in _LENGTHS:
            flags = [
                "--spec-type",
                "draft-mtp",
                "--spec-draft-n-max",
                str(length),
                "--spec-draft-sampling",
                "probabilistic",
            ]
            running[f"drafts of {length}"] = theirs(*flags, *SLOT_FLAGS, *(_OUTPUT_ON_HOST if is_paced else ()))
        for server in running.values():
            warm_up(server)

        for temperature in _TEMPERATURES:
            bodies = (WORKLOADS["chat"].bodies(rng, len, penalties=False)[0] for _ in range(laps))
            by_server = run_in_turn(running, [[each | {"temperature": temperature, **_FRESH}] for each in bodies])
            ours = [lap.tokens_per_s for lap in by_server[OURS]]
            for name in (name for name in running if name != OURS):
                ratios = [own / lap.tokens_per_s for own, lap in zip(ours, by_server[name], strict=True)]
                print(f"| {temperature} | {median_with_range(ours, 1)} | {name} | {median_with_range(ratios)} |")
            results[str(temperature)] = {name: [asdict(lap) for lap in own] for name, own in by_server.items()}
    return results
