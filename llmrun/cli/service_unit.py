"""Prints a systemd or launchd unit that runs `serve` or `worker` as a service."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from llmrun.cli.output import say
from llmrun.cli.parameters import value_flag
from llmrun.config import checks

PrintUnit = Annotated[
    str | None,
    value_flag("--print-unit", metavar="systemd|launchd", help="Print a unit that runs this command, and exit."),
]

# A service starts with a bare environment. These say where models, builds and libraries are.
_KEPT_VARIABLES = ("PATH", "HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "OLLAMA_MODELS", "LD_LIBRARY_PATH", "CMAKE_ARGS")
_KEPT_PREFIXES = (
    "LLMRUN_",
    "GGML_",
    "LLAMA_CPP_",
    "CUDA_",
    "HIP_",
    "XDG_DATA_HOME",
    "XDG_CONFIG_HOME",
    "XDG_CACHE_HOME",
)
_EXIT_S = 15  # how long the service manager waits after the drain, before it kills the process


def print_unit(kind: str, command: str, drain_s: float, keys: Sequence[str] = (), instance: str | None = None) -> None:
    """Prints a unit that runs the present command line in the present folder, and says how to install it.

    API keys go into the unit's environment, since any user can read a process's arguments. `instance` is added to
    the unit's name.
    """
    kind = checks.one_of("--print-unit", kind, ("systemd", "launchd"))
    arguments = [sys.executable, "-P", "-m", "llmrun", *_without_flags(sys.argv[1:], ("--print-unit", "--api-key"))]
    environment = {
        name: value for name, value in os.environ.items() if name in _KEPT_VARIABLES or name.startswith(_KEPT_PREFIXES)
    }
    if keys:
        environment["LLMRUN_API_KEY"] = ",".join(keys)
    name = f"llmrun-{command}-{instance}" if instance else f"llmrun-{command}"
    stop_s = round(drain_s) + _EXIT_S
    if kind == "systemd":
        print(_systemd(name, arguments, environment, stop_s))
        say(
            f"Save it as ~/.config/systemd/user/{name}.service, and run `systemctl --user enable --now {name}`. "
            "`loginctl enable-linger` starts it at boot."
        )
    else:
        print(_launchd(name, arguments, environment, stop_s), end="")
        say(f"Save it as ~/Library/LaunchAgents/{name}.plist, and run `launchctl load -w` on that file.")
    if "LLMRUN_API_KEY" in environment:
        say("It holds the API key, so make it readable by you alone: chmod 600.")


def _without_flags(arguments: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Returns the arguments without these flags and their values, whether written `--flag X` or `--flag=X`."""
    kept = []
    previous = ""
    for argument in arguments:
        is_flag = argument.partition("=")[0].replace("_", "-") in flags  # llama-server's spelling is taken too
        is_value = previous.replace("_", "-") in flags
        if not (is_flag or is_value):
            kept.append(argument)
        previous = argument
    return kept


def _systemd(name: str, arguments: Sequence[str], environment: Mapping[str, str], stop_s: int) -> str:
    def quoted(text: str) -> str:
        """Returns one word that can't end its line or its quotes, and in which systemd expands no %-specifier."""
        escaped = "".join(each if each.isprintable() and each not in '"\\' else f"\\u{ord(each):04x}" for each in text)
        return f'"{escaped.replace("%", "%%")}"'

    folder = str(Path.cwd())
    return "\n".join(
        (
            "[Unit]",
            f"Description={name}",
            "",
            "[Service]",
            f"ExecStart={' '.join(map(quoted, arguments)).replace('$', '$$')}",
            f"WorkingDirectory={folder.replace('%', '%%') if folder.isprintable() else '~'}",
            *(f"Environment={quoted(f'{key}={value}')}" for key, value in sorted(environment.items())),
            "Restart=on-failure",
            "RestartSec=5",
            "RestartPreventExitStatus=2",  # a wrong call would only fail again
            "KillMode=mixed",  # SIGTERM must spare the engines, which are to finish their replies
            "OOMPolicy=continue",  # llmrun replaces an engine that was killed
            f"TimeoutStopSec={stop_s}",
            "",
            "[Install]",
            "WantedBy=default.target",
        )
    )


def _launchd(name: str, arguments: Sequence[str], environment: Mapping[str, str], stop_s: int) -> str:
    import plistlib

    log = str(Path.home() / "Library" / "Logs" / f"{name}.log")
    job = {
        "Label": name,
        "ProgramArguments": list(arguments),
        "EnvironmentVariables": dict(environment),
        "WorkingDirectory": str(Path.cwd()),
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "ProcessType": "Interactive",  # or macOS throttles its processor time
        "ExitTimeOut": stop_s,
        "StandardOutPath": log,
        "StandardErrorPath": log,
    }
    return plistlib.dumps(job).decode()
