"""Runs the checks of `llmrun doctor`. None of them builds or changes anything."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from llmrun.cluster.client.probe import probe_paired
from llmrun.cluster.pairing.peers import paired_workers
from llmrun.cluster.worker.paired_worker import DEFAULT_PORT
from llmrun.cluster.worker.state import WorkerState
from llmrun.config.units import GIB, duration, size
from llmrun.errors import Error, SetupError, WorkerError
from llmrun.rpc.probe import probe_each
from llmrun.store.library import Library
from llmrun.system import child_process
from llmrun.system.paths import cache_folder, data_folder
from llmrun.system.sockets import bind
from llmrun.toolchain import backend, builds, provision
from llmrun.toolchain.installation import this_installation
from llmrun.toolchain.source import COMMIT, SHORT_COMMIT, VERSION
from llmrun.toolchain.wheel import check_machine
from llmrun.types.devices import Device
from llmrun.types.workers import Worker

_AMPLE_DISK_BYTES = 5 * GIB  # room for the default model, downloaded and converted
_SLOW_LINK_S = 0.02
_GPU_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}  # by PCI vendor id


@dataclass(frozen=True)
class Finding:
    """One line of the report. A warning or an error comes with a fix. `doctor --json` prints these fields."""

    level: Literal["ok", "warning", "error"]
    subject: str
    text: str
    fix: str | None = None


def examine(rpc: Sequence[str], port: int, presets: str | None) -> Iterator[Finding]:
    """Yields each finding as it is made. A check that fails becomes a finding, and the others still run."""
    by_subject = {
        "build": _build(),
        "disk": _disks(),
        "presets": _presets(presets),
        "port": _ports(port),
        "worker": _workers(rpc),
    }
    for subject, findings in by_subject.items():
        try:
            yield from findings
        except Error as error:
            yield _failed(subject, error, "Correct that, and run this again.")


def _build() -> Iterator[Finding]:
    build = builds.in_use()
    if lack := provision.lacking(rpc=True):
        yield Finding("warning", "build", lack, "Run `llmrun setup`. The first command that needs it would, too.")
        try:
            if not provision.archives_to_try():
                check_machine()
        except SetupError as error:
            yield _failed("build", error, "Install a C++ compiler.")
    if not build or build.version != VERSION or not (build.has_libraries or build.is_named_by_variable):
        return
    try:
        devices, commit = child_process.call("llmrun.planning.device_list_process", "lists the devices", None)
    except Error as error:
        fix = "Mend what it names, such as a driver, or run `llmrun setup --backend cpu`, or with your GPU's backend."
        yield Finding("error", "build", str(error).removesuffix(" Run `llmrun doctor`."), fix)
        return
    installation = this_installation(commit)
    yield Finding("ok", "build", str(installation))
    yield Finding("ok", "build", f"{build}, in {build.libraries}")
    if not COMMIT.startswith(installation.commit):
        text = f"llmrun is made for llama.cpp {COMMIT[:SHORT_COMMIT]}, and may crash with another."
        yield Finding("warning", "build", text, "Run `llmrun setup --backend NAME`, with cpu or your GPU's backend.")
    if not build.has_vision:
        yield Finding("warning", "build", "It has no libmtmd, which images need.", "Run `llmrun setup`.")
    yield from _gpus(build, [each for each in devices if each.kind != "cpu"])


def _gpus(build: builds.Build, usable: Sequence[Device]) -> Iterator[Finding]:
    for each in usable:
        yield Finding("ok", "gpu", f"{each.name}: {each.description}, {size(each.free_bytes)} free")
    if usable:
        return
    if built := " and ".join(build.gpu_backends):
        fix = "Install or mend the GPU's driver, and check variables such as CUDA_VISIBLE_DEVICES."
        yield Finding("warning", "gpu", f"The build is for {built}, but finds no such device.", fix)
    elif (archives := provision.archives_to_try()) and archives[0].backend != "CPU":
        name = archives[0].backend
        fix = f"Run `llmrun setup --backend {name.lower()}`, which needs no toolkit."
        yield Finding("warning", "gpu", f"There is a {name} device, but the build is for the CPU alone.", fix)
    elif present := backend.gpus_present():
        # Prefer a backend whose toolkit is already installed.
        name, missing_toolkit = min(present, key=lambda each: each[1] is not None)
        command = f"`llmrun setup --backend {name.lower()}`"
        fix = f"Install {missing_toolkit}, and run {command}." if missing_toolkit else f"Run {command}."
        yield Finding("warning", "gpu", f"There is a {name} device, but the build is for the CPU alone.", fix)
    elif vendors := _gpu_vendors():
        fix = "Install its driver (for AMD and Intel, `mesa-vulkan-drivers`). Then run `llmrun setup`."
        yield Finding("warning", "gpu", f"There is a GPU by {vendors[0]}, but its driver doesn't answer.", fix)
    else:
        yield Finding("ok", "gpu", "None was found, so this machine computes on its CPU.")


def _gpu_vendors() -> list[str]:
    """Returns the makers of the graphics cards that Linux lists. On other systems the list is empty."""
    with contextlib.suppress(OSError):
        ids = {each.read_text().strip() for each in Path("/sys/class/drm").glob("card*/device/vendor")}
        return [name for vendor_id, name in _GPU_VENDORS.items() if vendor_id in ids]
    return []


def _disks() -> Iterator[Finding]:
    from huggingface_hub.constants import HF_HUB_CACHE

    places = ((data_folder(), "LLMRUN_HOME"), (cache_folder(), "LLMRUN_HOME"), (Path(HF_HUB_CACHE), "HF_HOME"))
    for folder, variable in places:
        # The folder may not have been made yet, so its nearest parent that exists is checked.
        existing = next((each for each in (folder, *folder.parents) if os.path.exists(each)), folder)  # noqa: PTH110
        elsewhere = f"or set {variable} to another folder."
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            yield Finding(
                "error", "disk", f"{folder} can't be written.", f"Make {existing} a folder of yours, {elsewhere}"
            )
        elif (free := shutil.disk_usage(existing).free) < _AMPLE_DISK_BYTES:
            fix = f"Free some room, as with `llmrun rm`, {elsewhere}"
            yield Finding("warning", "disk", f"{folder} has only {size(free)} free.", fix)
        else:
            yield Finding("ok", "disk", f"{folder} has {size(free)} free.")


def _presets(path: str | None) -> Iterator[Finding]:
    if presets := Library(path).presets:
        for preset in presets.values():
            preset.options(None, {})  # raises for a bad load option
        yield Finding("ok", "presets", ", ".join(presets))


def _ports(server_port: int) -> Iterator[Finding]:
    """Checks the usual ports. A worker would take the next by itself, but a firewall's rule may name the usual one."""
    wanted = [("serve", server_port, "--port")]
    running = [(each.name, each.bound) for each in WorkerState.all() if each.is_running and each.bound]
    if running:
        yield from (Finding("ok", "port", f"The worker {name} listens on {ip}:{port}.") for name, (ip, port) in running)
    else:
        wanted.append(("worker", DEFAULT_PORT, "--listen"))
    for command, port, flag in wanted:
        try:
            for host in ("127.0.0.1", "0.0.0.0"):  # on macOS and Windows, the one is free while the other is taken
                bind(host, port).close()
        except Error:
            holder = _holder_of(port)
            if "llmrun" in holder and command in holder:
                yield Finding("ok", "port", f"`llmrun {command}` is running on port {port}.")
            else:
                program = holder[0] if holder else "another program"
                fix = f"Stop that, or give `llmrun {command}` another port with {flag}."
                yield Finding("warning", "port", f"Port {port} is taken by {program}.", fix)
        else:
            yield Finding("ok", "port", f"Port {port} is free for `llmrun {command}`.")


def _holder_of(port: int) -> list[str]:
    """Returns the command line of the process that listens on a port, as words without their folders.

    The list is empty if that process can't be seen, as another user's can't.
    """
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(each.status == "LISTEN" and each.laddr[1] == port for each in process.net_connections("tcp")):
                return [Path(word).name.removesuffix(".exe") for word in process.cmdline()]
    return []


def _workers(rpc: Sequence[str]) -> Iterator[Finding]:
    """Probes the plain and the paired workers. Either probe fails if the worker runs another version."""
    peers = paired_workers().all()
    for answer in (*probe_each(rpc), *probe_paired(peers)):
        if isinstance(answer, WorkerError):
            fix = "Start `llmrun worker` there and open its port in the firewall, or withdraw it with `llmrun unpair`."
            yield _failed("worker", answer, fix)
        else:
            yield _reached(answer)
            yield Finding("ok", "worker", f"{answer.name}: {answer.installation or answer.why_no_installation}")
    if not (rpc or peers):
        yield Finding("ok", "worker", "None is paired. To add a machine, run `llmrun worker` there.")


def _reached(worker: Worker) -> Finding:
    round_trip_s = worker.round_trip_s or 0
    text = f"{worker.name} has the same version of RPC, and answers in {duration(round_trip_s)}."
    if round_trip_s > _SLOW_LINK_S:
        return Finding("warning", "worker", f"{text} Each token waits that long.", "Connect it by cable.")
    return Finding("ok", "worker", text)


def _failed(subject: str, error: Error, fix: str) -> Finding:
    """Returns an error as a finding. Its last sentence is the fix if it has several, and otherwise `fix` is."""
    text, _, last = str(error).rpartition(". ")
    if text and subject != "presets":  # a preset's error ends in a list of names, not in a fix
        return Finding("error", subject, f"{text}.", last)
    return Finding("error", subject, str(error), fix)
