"""Kills, freezes and cuts off workers and engines under load, and checks that every reply still arrives whole."""

import argparse
import collections
import logging
import random
import signal
import statistics
import sys

from chaos.faults import Fault, fault_injector
from llmrun.errors import Error
from llmrun.store.fetch import fetch_model


def main() -> int:
    """Runs the faults, prints a table of the gaps that they caused, and returns the exit status."""
    parser = argparse.ArgumentParser(prog="scripts/faults", description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2:135m")
    parser.add_argument("--count", type=int, default=100, help="of faults")
    parser.add_argument("--seed", type=int, default=random.randrange(2**31), help="by default new")
    parser.add_argument("--verbose", action="store_true", help="show llmrun's warnings")
    args = parser.parse_args()
    logging.basicConfig(format="    %(message)s", level=logging.WARNING if args.verbose else logging.ERROR)
    print(f"Seed {args.seed}")
    rng = random.Random(args.seed)
    failures = 0
    gaps_s: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    with fault_injector(fetch_model(args.model)) as cluster:
        for number in range(1, args.count + 1):
            fault = Fault.draw(rng)
            outcome = cluster.run(fault)
            print(f"{number}: {fault}: {outcome.gap_s:.1f} s", *outcome.problems, sep="; ", flush=True)
            gaps_s[fault.phase, fault.kind].append(outcome.gap_s)
            if outcome.problems:
                failures += 1
    print("\n| Phase | Fault | Count | Median gap, s | Longest, s |\n|---|---|---|---|---|")
    for (phase, kind), gaps in sorted(gaps_s.items()):
        print(f"| {phase} | {kind} | {len(gaps)} | {statistics.median(gaps):.1f} | {max(gaps):.1f} |")
    print(f"\n{failures} of {args.count} faults had a problem. No process was left behind.")
    return 1 if failures else 0


if __name__ == "__main__":
    # Exiting by an exception stops the workers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"error: {error}")
