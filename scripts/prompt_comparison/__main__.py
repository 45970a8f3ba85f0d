"""Compares llmrun's prompts with llama-server's on each template in llama.cpp's source.

It fails on a difference that isn't listed as deliberate, and on a listed one that no longer occurs.
"""

import argparse
import collections
import difflib
import itertools
import signal
import sys
from collections.abc import Sequence

from benchmarks.reference import ensure_reference

from llmrun.errors import Error
from llmrun.store.fetch import fetch_model
from llmrun.store.gguf_header import read_header
from llmrun.toolchain.source import VERSION
from llmrun.toolchain.steps import toolchain_folder
from prompt_comparison.chats import CHATS, THOUGHT, Body, lost_parts
from prompt_comparison.differences import DIFFERENCES, Comparison, Difference
from prompt_comparison.renderers import Renderers

_EQUAL = "are equal"
_REFUSED = "are refused by both"
_DELIBERATE = "differ on purpose"
_UNEXPLAINED = "differ otherwise"


def main() -> int:
    """Prints a line for each template, then the differences and the counts, and returns the exit status."""
    args = _parse_arguments()
    programs = ensure_reference()
    model = read_header(fetch_model(args.model))
    folder = toolchain_folder() / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp" / "models" / "templates"
    paths = [path for path in sorted(folder.glob("*.jinja")) if any(name in path.stem for name in args.names)]
    if not paths:
        raise Error(f"No template in {folder} has such a name.")

    verdicts = collections.Counter(dict.fromkeys((_EQUAL, _REFUSED, _DELIBERATE, _UNEXPLAINED), 0))
    templates_by_difference = collections.defaultdict(list)
    has_stale = False
    for path in paths:
        listed = [each for each in DIFFERENCES if any(name in path.stem for name in each.templates.split())]
        seen: set[Difference] = set()
        with Renderers(programs, model, path) as renderers:
            for chat, body in CHATS.items():
                verdict, needed = _judge(renderers, body, listed)
                verdicts[verdict] += 1
                seen.update(needed)
                if verdict == _UNEXPLAINED:
                    _print_difference(f"{path.stem}, {chat}", renderers.llmrun(body), renderers.llama_server(body))
        for difference in seen:
            templates_by_difference[difference].append(path.stem)
        notes = [each.name if each in seen else f"{each.name} (LISTED, BUT NOT SEEN)" for each in listed]
        has_stale |= len(seen) < len(listed)
        print(f"{path.stem}: {'; '.join(notes) or 'no deliberate difference'}", flush=True)

    for difference in DIFFERENCES:
        if templates := templates_by_difference[difference]:
            print(f"\n{difference.name} ({len(templates)} templates): {difference.reason}")
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    print(f"\nOf {len(CHATS)} chats on each of {len(paths)} templates, {counts}.")
    return 1 if verdicts[_UNEXPLAINED] or has_stale else 0


def _judge(renderers: Renderers, body: Body, listed: Sequence[Difference]) -> tuple[str, Sequence[Difference]]:
    """Returns the verdict on one chat, and the fewest of the listed differences that explain it."""
    llmruns = renderers.llmrun(body)
    llama_servers = renderers.llama_server(body)
    if llmruns == llama_servers:
        return (_REFUSED if llmruns is None else _EQUAL), ()
    if llmruns is None:
        return _UNEXPLAINED, ()
    lost = lost_parts(body, llmruns)
    if not (lost <= {THOUGHT} and lost < lost_parts(body, llama_servers or "")):  # templates drop reasoning on purpose
        listed = [each for each in listed if not each.mends_a_loss]
    for count in range(1, len(listed) + 1):
        for differences in itertools.combinations(listed, count):
            comparison = Comparison(renderers.template.stem, renderers.analysis, body, body)
            for difference in differences:
                comparison = difference.undo(comparison)
            prompts = renderers.llmrun(comparison.for_llmrun), renderers.llama_server(comparison.for_llama_server)
            if comparison.holds(*prompts):
                return _DELIBERATE, differences
    return _UNEXPLAINED, ()


def _print_difference(title: str, llmruns: str | None, llama_servers: str | None) -> None:
    sides = [["(refused)"] if each is None else each.splitlines(keepends=True) for each in (llama_servers, llmruns)]
    print(f"DIFFERENT: {title}; - is llama-server, + is llmrun")
    for line in difflib.ndiff(sides[0], sides[1]):
        if line.startswith(("-", "+")):
            print(f"    {line[0]} {line[2:]!r}")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/templates", description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="parts of names, such as Qwen3.5; by default all")
    parser.add_argument("--model", default="smollm2:360m", help="any small model, for llama-server to start with")
    return parser.parse_args()


if __name__ == "__main__":
    # Exiting by an exception stops llama-server.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"error: {error}")
