"""Parses the flags of scripts/bench, runs the benchmarks that they select, and stores the laps."""

import argparse
import random
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

from benchmarks import baseline, pipeline, report, scaling, vision
from benchmarks.contests import CONTESTS, run_contest
from benchmarks.disk_cache import measure_restart
from benchmarks.draft_head import compare_with_head
from benchmarks.draft_model import measure_draft_model
from benchmarks.embedding import compare_embedding
from benchmarks.empty_device_cache import measure_emptying
from benchmarks.equal_flags import LOCAL_WORKLOADS, compare_with_equal_flags
from benchmarks.idle_cells import compare_after_long_chat
from benchmarks.pipeline_rows import ROWS
from benchmarks.placement import SPLITS, compare_placement
from benchmarks.placement_sweep import CLUSTERS, sweep
from benchmarks.prefix_cache import compare_conversations, compare_shared_prompt
from benchmarks.reference import ensure_reference
from benchmarks.relay_cost import measure_relay_cost
from benchmarks.request_limits import measure_limits
from benchmarks.structured_output import measure_structured_output
from benchmarks.tunnel import measure_own_files, measure_tunnel
from llmrun.errors import Error
from llmrun.planning.device_list import local_devices
from llmrun.store.fetch import fetch_model
from llmrun.system.machine import default_threads
from llmrun.system.stored_json import read_json, write_json

FORMAT_VERSION = 1  # of the file that --json writes

_DEFAULT_LAPS = 6
_PREFIX_WORKLOADS = {"shared": compare_shared_prompt, "turns": compare_conversations, "idle": compare_after_long_chat}
_FEATURE_WORKLOADS = (
    "empty",
    "restart",
    "head",
    "drafts",
    "tunnel",
    "own-files",
    "relay",
    "structure",
    "embedding",
    "limits",
    "vision",
)
_PLACEMENT_WORKLOADS = (*SPLITS, "sweep")
_PIPELINE_WORKLOADS = {"pipeline": ROWS, "scaling": scaling.POINTS}


def main() -> None:
    args = _parse_arguments()
    programs = ensure_reference()
    if args.rows:
        _run_rows(programs, args)
    elif args.workload:
        _run_workloads(programs, args)
    else:
        _run_contests(programs, args)


def _parse_arguments() -> argparse.Namespace:
    """Returns the checked flags. With --workload, the rows, or else the laps and models, have defaults filled in."""
    parser = argparse.ArgumentParser(
        prog="scripts/bench", description="Compares llmrun with llama-server over HTTP, in alternating laps."
    )
    choices = [*LOCAL_WORKLOADS, *_PREFIX_WORKLOADS, *_FEATURE_WORKLOADS, *_PLACEMENT_WORKLOADS, *_PIPELINE_WORKLOADS]
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument(
        "--workload", action="append", choices=choices, help="may be repeated; by default the contests run instead"
    )
    parser.add_argument("--contest", action="append", choices=CONTESTS, help="may be repeated; by default all")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the contests or the scaling here, as SVG or PNG"
    )
    parser.add_argument(
        "--row",
        action="append",
        dest="rows",
        choices=ROWS | scaling.POINTS,
        help="of pipeline or scaling; may be repeated; by default all",
    )
    parser.add_argument(
        "--baseline",
        default=baseline.DEFAULT_COMMIT,
        metavar="COMMIT",
        help="the earlier llmrun in pipeline's rows; by default %(default)s",
    )
    parser.add_argument(
        "--stored",
        type=Path,
        metavar="FILE",
        help="an earlier --json of pipeline or scaling; its rows are not run again",
    )
    parser.add_argument("--cluster", action="append", choices=CLUSTERS, help="of the sweep; by default all")
    parser.add_argument("--penalties", choices=("off", "on", "both"), default="both")
    parser.add_argument(
        "--laps", type=int, help="of each comparison; by default 6, or each contest's or row's own number"
    )
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--flags", default="", help="more for both servers, such as --flags='-fa off'")
    parser.add_argument("--seed", type=int, default=random.randrange(2**31), help="of the prompts; by default new")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every lap here")
    args = parser.parse_args()

    if args.laps is not None and args.laps < 1:
        parser.error("--laps must be at least 1")
    has_settings = (
        args.models or args.flags or args.cluster or args.threads != default_threads() or args.penalties != "both"
    )
    if _PIPELINE_WORKLOADS.keys() & set(args.workload or ()):
        if has_settings or args.contest or not _PIPELINE_WORKLOADS.keys() >= set(args.workload):
            parser.error("pipeline and scaling have their own models and flags, and go with no other workload")
        if args.plot and (args.rows or "scaling" not in args.workload):
            parser.error("--plot needs every row of --workload scaling")
        args.rows = args.rows or [name for workload in args.workload for name in _PIPELINE_WORKLOADS[workload]]
    elif args.rows or args.stored or args.baseline != baseline.DEFAULT_COMMIT:
        parser.error("--row, --stored and --baseline need --workload pipeline or --workload scaling")
    elif args.workload:
        if args.contest or args.plot:
            parser.error("--contest and --plot don't go with this --workload; leave it out")
        args.laps = args.laps or _DEFAULT_LAPS
        args.has_models = bool(args.models)
        args.models = args.models or _default_models(set(args.workload))
    elif has_settings:
        parser.error("the contests have their own models and flags; choose a --workload to set them")
    return args


def _default_models(workloads: set[str]) -> list[str]:
    if workloads.issubset(_PLACEMENT_WORKLOADS):
        return ["smollm2:135m"]
    if workloads == {"vision"}:
        return [vision.DEFAULT_MODEL]
    if workloads.intersection(LOCAL_WORKLOADS):
        return ["smollm2:360m", "smollm2:1.7b"]
    return ["smollm2:360m"]


def _run_contests(programs: Path, args: argparse.Namespace) -> None:
    devices = [device.description for device in local_devices()]
    rng = random.Random(args.seed)
    print(f"{', '.join(devices)}; seed {args.seed}\n\n{report.HEADING}")
    results = {}
    for name in args.contest or CONTESTS:
        results[name] = run_contest(name, programs, args.laps, rng)
        print(*report.table_rows({name: results[name]}), sep="\n", flush=True)
        if args.json:  # after each contest, so that an interrupted run keeps what it has measured
            write_json(args.json, FORMAT_VERSION, {"devices": devices, "seed": args.seed, "contests": results})
    if args.plot:
        report.plot(results, args.plot)


def _run_rows(programs: Path, args: argparse.Namespace) -> None:
    """Runs each selected row once, unless it is stored. A row's prompts depend only on its name and the seed."""
    devices = [device.description for device in local_devices()]
    print(f"{', '.join(devices)}; seed {args.seed}", flush=True)
    results = _stored_rows(args.stored) if args.stored else {}
    for name in dict.fromkeys(args.rows):
        row = (ROWS | scaling.POINTS)[name]
        if name not in results:
            rng = random.Random(f"{args.seed} {name}")
            measured = pipeline.measure_row(row, programs, args.baseline, args.laps, rng)
            results[name] = {"devices": devices, "seed": args.seed, **measured}
        if args.json:
            write_json(args.json, FORMAT_VERSION, {"rows": results})
        print(f"\n## {name}\n", *pipeline.describe(row, results[name]), sep="\n", flush=True)
    if args.plot:
        scaling.plot(results, args.plot)


def _stored_rows(path: Path) -> dict[str, pipeline.Result]:
    try:
        return dict(read_json(path, FORMAT_VERSION)["rows"])
    except OSError as error:
        raise Error(f"Can't read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise Error(f"{path} {error}.") from None
    except KeyError:
        raise Error(f"{path} has no rows of pipeline or scaling.") from None


def _run_workloads(programs: Path, args: argparse.Namespace) -> None:
    flags = ["-t", str(args.threads), "-np", "8", "-c", "8192", *shlex.split(args.flags)]
    devices = [device.description for device in local_devices()]
    print(f"{', '.join(devices)}; {shlex.join(flags)}; seed {args.seed}")
    results: dict[str, Any] = {}
    for model in args.models:
        results[model] = _measure_model(model, programs, flags, args)
        if args.json:
            stored = {"devices": devices, "flags": flags, "seed": args.seed, "models": results}
            write_json(args.json, FORMAT_VERSION, stored)


def _measure_model(model: str, programs: Path, flags: list[str], args: argparse.Namespace) -> dict[str, Any]:
    """Runs the selected workloads on one model, and returns their results by name."""
    selected: list[str] = args.workload
    results: dict[str, Any] = {}
    local = [name for name in selected if name in LOCAL_WORKLOADS]
    if local:
        penalties = {"off": [False], "on": [True], "both": [False, True]}[args.penalties]
        results = compare_with_equal_flags(
            model, programs, flags, local, penalties, args.laps, random.Random(args.seed)
        )

    rng = random.Random(args.seed)
    is_first_model = model == args.models[0]  # workloads that bring their own models run only once
    for name in selected:
        if name in _PREFIX_WORKLOADS:
            results[name] = _PREFIX_WORKLOADS[name](fetch_model(model), programs, flags, args.laps, rng)
    if "drafts" in selected and is_first_model:
        results["drafts"] = measure_draft_model(args.laps, rng)
    if "head" in selected:
        own_model = fetch_model(model) if args.has_models else None
        results["head"] = compare_with_head(own_model, programs, args.laps, rng)
    if "restart" in selected:
        results["restart"] = measure_restart(fetch_model(model), args.laps, rng)
    if "tunnel" in selected:
        results["tunnel"] = measure_tunnel(fetch_model(model), args.laps, rng)
    if "relay" in selected and is_first_model:
        results["relay"] = measure_relay_cost(args.laps)
    if "own-files" in selected:
        results["own-files"] = measure_own_files(fetch_model(model), args.laps)
    if "structure" in selected:
        results["structure"] = measure_structured_output(fetch_model(model), args.laps, rng)
    if "embedding" in selected and is_first_model:
        results["embedding"] = compare_embedding(programs, args.laps, rng)
    if "vision" in selected:
        results["vision"] = vision.compare_vision(fetch_model(model), programs, args.laps, rng)
    if "limits" in selected:
        results["limits"] = measure_limits(fetch_model(model))
    if "empty" in selected:
        results["empty"] = measure_emptying(fetch_model(model), rng)
    for name in selected:
        if name in SPLITS:
            results[name] = compare_placement(name, fetch_model(model), programs, flags, args.laps, rng)
    if "sweep" in selected:
        results["sweep"] = {name: sweep(name, fetch_model(model), args.laps, rng) for name in args.cluster or CLUSTERS}
    return results


if __name__ == "__main__":
    # Exiting by an exception stops the servers and workers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        main()
    except Error as error:
        sys.exit(f"error: {error}")
