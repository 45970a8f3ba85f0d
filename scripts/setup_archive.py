"""Gives .venv's llama-cpp-python the libraries of a published archive. The arguments name the archives to try.

setup_venv.py runs it in .venv, with the set-up's lock held. The exit status is 1 if none of them works.
"""

import csv
import shutil
import sys
import sysconfig
from pathlib import Path

from setup_venv import INTERRUPTED

from llmrun.toolchain import archives, builds, prebuilt
from llmrun.toolchain.source import VERSION


def main(names: list[str]) -> int:
    """Returns the exit status."""
    site = prebuilt.first_working_site([each for each in archives.release().archives if each.name in names])
    if not site:
        return 1
    install_libraries(builds.libraries_of(site), Path(sysconfig.get_path("purelib")))
    return 0


def install_libraries(source: Path, packages: Path) -> None:
    """Copies the libraries into the installed package, where they appear whole or not at all.

    They are added to the package's list of files, so that an installer removes them with it.
    """
    libraries = builds.libraries_of(packages)
    unfinished = libraries.with_name("unfinished-lib")
    for folder in (libraries, unfinished):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source, unfinished, symlinks=True)
    with (packages / f"llama_cpp_python-{VERSION}.dist-info" / "RECORD").open("a", newline="") as record:
        names = ((libraries / each.name).relative_to(packages).as_posix() for each in unfinished.iterdir())
        csv.writer(record).writerows((name, "", "") for name in names)
    unfinished.rename(libraries)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
