"""Races llmrun against llama-server over HTTP, in alternating laps."""

import argparse
import random
import shlex
import signal
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks import comparison, report, servers
from benchmarks.client import Lap
from benchmarks.contests import CONTESTS, run_contest
from benchmarks.draft_model import race_drafts
from benchmarks.embedding import race_embedding
from benchmarks.empty_device_cache import measure_emptying
from benchmarks.placement import SPLITS, race_split
from benchmarks.placement_sweep import CLUSTERS, sweep
from benchmarks.prefix_cache import race_shared, race_turns
from benchmarks.reference import ensure_reference
from benchmarks.request_limits import measure_limits
from benchmarks.structured_output import measure_structure
from benchmarks.tunnel import race_tunnel
from llmrun.errors import Error
from llmrun.planning.device_list import local_devices
from llmrun.store.fetch import fetch_model
from llmrun.system.machine import default_threads
from llmrun.system.stored_json import write_json

FORMAT_VERSION = 1
_PENALTY_COST = "penalty-cost"
_LOCAL = ("chat", "crowd", "long", _PENALTY_COST)
_SWEEP, _EMPTY, _DRAFTS, _TUNNEL = "sweep", "empty", "drafts", "tunnel"
_STRUCTURE, _EMBEDDING, _LIMITS = "structure", "embedding", "limits"
_PREFIXES = {"shared": race_shared, "turns": race_turns}
_SHORT_LAPS_PER_LAP = 8  # an effect of 1% takes many laps to see


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    choices = [*_LOCAL, *_PREFIXES, _EMPTY, _DRAFTS, _TUNNEL, _STRUCTURE, _EMBEDDING, _LIMITS, *SPLITS, _SWEEP]
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument(
        "--workload", action="append", choices=choices, help="may be repeated; by default the full race"
    )
    parser.add_argument("--contest", action="append", choices=CONTESTS, help="of the full race; by default all")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the full race here, as SVG or PNG")
    parser.add_argument("--cluster", action="append", choices=CLUSTERS, help="of the sweep; by default all")
    parser.add_argument("--penalties", choices=("off", "on", "both"), default="both")
    parser.add_argument("--laps", type=int, help="of each race; by default 6, or each contest's own number")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--flags", default="", help="more for both servers, such as --flags='-fa off'")
    parser.add_argument("--seed", type=int, default=random.randrange(2**31), help="of the prompts; by default new")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every lap here")
    args = parser.parse_args()
    if args.laps is not None and args.laps < 1:
        parser.error("--laps must be at least 1")
    if not args.workload:
        if args.models or args.flags or args.cluster or (args.threads, args.penalties) != (default_threads(), "both"):
            parser.error("the full race has its own models and flags; choose a --workload to set them")
        _run_contests(ensure_reference(), args)
        return
    if args.contest or args.plot:
        parser.error("--contest and --plot are for the full race; leave out --workload")
    args.laps = args.laps or 6
    if not args.models:
        args.models = ["smollm2:135m" if {*args.workload} <= {*SPLITS, _SWEEP} else "smollm2:360m"]
        args.models += ["smollm2:1.7b"] * bool({*args.workload} & {*_LOCAL})

    _run(ensure_reference(), args)


def _run_contests(programs: Path, args: argparse.Namespace) -> None:
    devices, rng = [device.description for device in local_devices()], random.Random(args.seed)
    print(f"{', '.join(devices)}; seed {args.seed}\n\n{report.HEADING}")
    results = {}
    for name in args.contest or CONTESTS:
        results[name] = run_contest(name, programs, args.laps, rng)
        print(*report.table_rows({name: results[name]}), sep="\n", flush=True)
        if args.json:
            write_json(args.json, FORMAT_VERSION, {"devices": devices, "seed": args.seed, "contests": results})
    if args.plot:
        report.plot(results, args.plot)


def _run(programs: Path, args: argparse.Namespace) -> None:
    flags = ["-t", str(args.threads), "-np", "8", "-c", "8192", *shlex.split(args.flags)]
    devices = [device.description for device in local_devices()]
    print(f"{', '.join(devices)}; {shlex.join(flags)}; seed {args.seed}")
    results: dict[str, Any] = {}
    for model in args.models:
        results[model] = _race_model(model, programs, flags, args) if {*args.workload} & {*_LOCAL} else {}
        rng = random.Random(args.seed)
        for name in (each for each in args.workload if each in _PREFIXES):
            results[model][name] = _PREFIXES[name](fetch_model(model), programs, flags, args.laps, rng)
        if _DRAFTS in args.workload and model == args.models[0]:  # it has its own pair
            results[model][_DRAFTS] = race_drafts(args.laps, rng)
        if _TUNNEL in args.workload:
            results[model][_TUNNEL] = race_tunnel(fetch_model(model), args.laps, rng)
        if _STRUCTURE in args.workload:
            results[model][_STRUCTURE] = measure_structure(fetch_model(model), args.laps, rng)
        if _EMBEDDING in args.workload and model == args.models[0]:  # it has its own models
            results[model][_EMBEDDING] = race_embedding(programs, args.laps, rng)
        if _LIMITS in args.workload:
            results[model][_LIMITS] = measure_limits(fetch_model(model))
        if _EMPTY in args.workload:
            results[model][_EMPTY] = measure_emptying(fetch_model(model), rng)
        for name in (each for each in args.workload if each in SPLITS):
            results[model][name] = race_split(name, fetch_model(model), programs, flags, args.laps, rng)
        if _SWEEP in args.workload:
            results[model][_SWEEP] = {
                name: sweep(name, fetch_model(model), args.laps, rng) for name in args.cluster or CLUSTERS
            }
        if args.json:
            write_json(
                args.json, FORMAT_VERSION, {"devices": devices, "flags": flags, "seed": args.seed, "models": results}
            )


def _race_model(model: str, programs: Path, flags: list[str], args: argparse.Namespace) -> dict[str, Any]:
    path, rng = fetch_model(model), random.Random(args.seed)
    print(f"\n{model}: llmrun / llama-server\n")
    print("| Workload | Speed ratio | Range | Tokens/s | First token, ms | Per token, ms |\n|---|---|---|---|---|---|")
    done = []
    with servers.llmrun(path, flags) as ours, servers.llama_server(programs, path, flags) as theirs:
        for server in (ours, theirs):
            comparison.warm_up(server)
        for workload in (each for each in args.workload if each in _LOCAL):
            if workload == _PENALTY_COST:
                done.append(_show(comparison.penalty_cost(ours, args.laps * _SHORT_LAPS_PER_LAP, rng)))
                continue
            for penalties in {"off": [False], "on": [True], "both": [False, True]}[args.penalties]:
                done.append(_show(comparison.against(ours, theirs, workload, penalties, args.laps, rng)))
        memory = {server.name: server.memory_bytes() for server in (ours, theirs)}
    print("\nResident memory: " + ", ".join(f"{name} {count / 1e6:.0f} MB" for name, count in memory.items()))
    return {"races": [race.to_dict() for race in done], "memory_bytes": memory}


def _show(race: comparison.Race) -> comparison.Race:
    def both(field: str, scale: float, digits: int) -> str:
        def median(laps: list[Lap]) -> float:
            return scale * statistics.median(float(getattr(lap, field)) for lap in laps)

        return f"{median(race.ours):.{digits}f} / {median(race.theirs):.{digits}f}"

    ratios = f"{race.ratio:.3f} | {min(race.ratios):.2f}-{max(race.ratios):.2f}"
    times = f"{both('tokens_per_s', 1, 1)} | {both('first_token_s', 1000, 0)} | {both('per_token_s', 1000, 2)}"
    print(f"| {race.name} | {ratios} | {times} |", flush=True)
    return race


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that servers and workers are stopped
    try:
        main()
    except Error as error:
        sys.exit(f"error: {error}")
