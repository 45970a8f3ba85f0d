"""Checks llmrun on a tiny random model of each architecture that llama-server runs, and prints how many pass."""

import argparse
import contextlib
import fnmatch
import logging
import os
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.reference import ensure_reference
from benchmarks.workers import workers

from architectures.checks import CHECKS, Examination
from architectures.tiny_models import DEFAULT_STDEV, WRITER, llama_servers_reply, tiny_model, write_models
from llmrun.engine.pipeline.warm_up import DEPTH_VARIABLE
from llmrun.errors import Error


def main() -> int:
    """Prints a line for each model and then the count, and returns the exit status."""
    args = _parse_arguments()
    logging.basicConfig(level=logging.ERROR)
    programs = ensure_reference(WRITER)
    paths = write_models(programs, args.stdev)
    chosen = [path for path in paths if any(_is_named(path, name) for name in args.names)]
    if not chosen:
        raise Error(f"No model has such a name. They are: {', '.join(path.stem for path in paths)}.")

    passed = 0
    examined = 0
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as running:
        os.environ["LLMRUN_HOME"] = home  # which has no paired workers
        os.environ[DEPTH_VARIABLE] = "3"
        addresses = running.enter_context(workers([None, None]))
        for path in chosen:
            model = tiny_model(path)
            try:
                reply = llama_servers_reply(programs, model)
            except Error:
                print(f"{path.stem}: llama-server doesn't run it", flush=True)
                continue
            examination = Examination(model, args.check or CHECKS, addresses)
            examination.run(reply)
            verdict = "FAILED" if examination.problems else f"ok, at {examination.largest_error:.0%} of the tolerance"
            print(f"{path.stem}: {verdict}", *examination.problems, sep="\n    ", flush=True)
            examined += 1
            if examination.problems:  # the failure may have taken a worker with it
                running.close()
                addresses = running.enter_context(workers([None, None]))
            else:
                passed += 1
    print(f"\nllama-server runs {examined} of {len(chosen)} models. llmrun passes on {passed} of those {examined}.")
    return 0 if passed == examined else 1


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/archs", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="such as gemma3, llama-moe or 'qwen*'; by default all")
    checks = "; ".join(f"{name}: {meaning}" for name, meaning in CHECKS.items()).replace("%", "%%")
    parser.add_argument("--check", action="append", choices=CHECKS, help=f"by default all. {checks}")
    parser.add_argument("--stdev", type=float, default=DEFAULT_STDEV, help="of the models' weights")
    return parser.parse_args()


def _is_named(path: Path, pattern: str) -> bool:
    """A file is named for its architecture, with -dense or -moe added."""
    architecture, _, _ = path.stem.rpartition("-")
    return fnmatch.fnmatch(path.stem, pattern) or fnmatch.fnmatch(architecture, pattern)


if __name__ == "__main__":
    # Exiting by an exception stops the workers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"error: {error}")
