"""Builds stand-ins for llama.cpp's archives, installs llmrun from them with no compiler, and times that.

It takes the committed files, and needs Linux on x86-64. The installations fetch their Python packages anew.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.comparison import median_with_range

from llmrun.errors import Error
from llmrun.store.fetch import fetch_model
from stand_in_release import first_answer, speed
from stand_in_release.build import build, release_folder
from stand_in_release.server import serving


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/prebuilt", description=__doc__)
    parser.add_argument("--vulkan", action="store_true", help="also build Vulkan's archive, which needs its SDK")
    parser.add_argument("--ways", nargs="*", choices=first_answer.WAYS, default=first_answer.WAYS, help="to install in")
    parser.add_argument("--starts", type=int, default=0, help="compare the clone's speed, over this many starts")
    arguments = parser.parse_args()
    build(arguments.vulkan)
    print(f"The archives are in {release_folder()}.")
    fetch_model(first_answer.MODEL)  # into the Hugging Face cache
    for way in arguments.ways:
        _try(way, arguments.starts)


def _try(way: str, starts: int) -> None:
    with tempfile.TemporaryDirectory(prefix="llmrun-") as scratch, serving(release_folder()) as mirror:
        installed = first_answer.install_and_ask(way, Path(scratch), mirror.url)
        print(f"{way}: {installed.seconds:.1f} s to the first answer, {installed.answer!r}", flush=True)
        print(f"{way}: over a worker, {first_answer.ask_over_a_worker(installed)!r}", flush=True)
        if starts and way == "clone":
            for title, ratios in speed.ratios(installed.python, starts, random.Random(0)).items():
                print(f"{title}: {median_with_range(ratios)} of the native build's speed, over {len(ratios)} laps")


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"error: {error}")
