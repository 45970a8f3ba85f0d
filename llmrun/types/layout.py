"""Resolves a ModelParams against the devices at hand, into llama.cpp's own terms. Its functions are pure.

Whatever llama.cpp would abort on or silently ignore is refused here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llmrun.config.model_params import EXPERT_TENSORS, ModelParams, check_combination, is_by_hand
from llmrun.errors import ArgumentError
from llmrun.types.devices import CPU, Device, find

MAX_DEVICES = 15  # ggml's scheduler asserts 16 backends at most, and the CPU is one

_OUTPUT_MATRIX = r"^output\."
_OUTPUT_TENSORS = _OUTPUT_MATRIX + r"|^output_norm\."
_OR_TIED = r"|^token_embd\.weight$"  # a second copy of the embeddings, under their name


@dataclass(frozen=True)
class Layout:
    """A placement as `llama_model_params` takes it. With no devices, the model runs on the CPU alone."""

    devices: tuple[Device, ...]
    shares: tuple[float, ...]  # `tensor_split`; if it is empty, llama.cpp splits by free memory
    gpu_layers: int | None  # None is all
    overrides: tuple[tuple[str, Device], ...]  # patterns of tensors' names, of which the first match wins
    output: Device | None = None  # where the output layer was sent, if not with the last block


def resolve(
    params: ModelParams, found: Sequence[Device], output: str | None = None, tied: bool = True, has_head: bool = False
) -> Layout:
    """Returns the layout that `params` ask for, or raises ArgumentError.

    `found` has the workers' devices in their order, then this machine's. `output` names the output layer's device, and
    applies only with `params.layers`. Naming it turns llama.cpp's pipeline parallelism off. `tied` says whether the
    model uses its embeddings as its output layer.
    """
    check_combination(params)
    cpu = find(CPU, found)
    layout = _by_layers(params, found, cpu, output) if params.layers else _by_shares(params, found, cpu)
    if len(layout.devices) > MAX_DEVICES:
        raise ArgumentError(
            f"{len(layout.devices)} devices are too many for llama.cpp: {_names(layout.devices)}. "
            f"Use {MAX_DEVICES} at most."
        )

    overrides = [(pattern, find(name, found)) for pattern, name in params.tensor_overrides]
    for pattern, device in overrides:
        if device != cpu and device not in layout.devices:
            raise ArgumentError(
                f"The tensor override {pattern!r} names {device.name}, which the model doesn't use. "
                f"Add it to the devices, or pick one of: {_names((*layout.devices, cpu))}."
            )
    if params.cpu_experts is True:
        overrides.append((EXPERT_TENSORS, cpu))
    else:
        overrides += [(rf"blk\.{block}{EXPERT_TENSORS}", cpu) for block in range(params.cpu_experts)]
    if layout.output:
        # A draft head reads the last norm's rows for every token. If this machine computed them, it would have to wait
        # for each piece of a prompt.
        moved = _OUTPUT_MATRIX if has_head else _OUTPUT_TENSORS
        overrides.append((moved + _OR_TIED if tied else moved, layout.output))
    elif output and len(layout.devices) > 1:
        # This moves nothing. Any override turns off the pipeline, whose four copies of each input gain nothing over
        # RPC, and may be more than local GPUs have room for.
        overrides.append((_OUTPUT_TENSORS, layout.devices[-1]))
    return replace(layout, overrides=tuple(overrides))


def _by_shares(params: ModelParams, found: Sequence[Device], cpu: Device) -> Layout:
    """Returns the layout that llama.cpp's own rules give, from `tensor_split`, `gpu_layers` and `split_mode`."""
    if params.devices is not None:
        devices = _find_distinct(params.devices, found)
        fewest_shares = len(devices)
    else:
        devices = [device for device in found if device.default]
        if is_by_hand(params):
            # Flags written for llama-server must mean the same here, and it knows no paired workers.
            devices = [device for device in devices if not device.is_paired]
        # As in llama.cpp, local GPUs beyond the last share get none, unless the user named them.
        fewest_shares = sum(device.kind == "remote" for device in devices)
    shares = params.tensor_split
    if shares and not fewest_shares <= len(shares) <= len(devices):
        fix = (
            "Give one share per device" if devices else "Add workers with --rpc, name paired ones with -dev, or drop it"
        )
        raise ArgumentError(
            f"tensor_split {list(shares)} has {len(shares)} share(s), but there are {len(devices)} device(s) to "
            f"split over: {_names(devices)}. {fix}."
        )
    if devices == [cpu]:
        # As a listed device, the CPU would miss its repacked kernels.
        devices = []
        shares = ()
    if not devices:
        _check_runs_on_cpu(params)
    elif params.split_mode == "none":
        devices = [_main_device(params.main_gpu or 0, devices, found)]
    elif params.split_mode == "row" and not all(device.name.startswith(("SYCL", "HTP")) for device in devices):
        raise ArgumentError(
            f"Split mode 'row' needs SYCL or Hexagon devices, not {_names(devices)}. Use 'layer' or 'tensor'."
        )
    return Layout(tuple(devices), shares, params.gpu_layers, overrides=())


def _check_runs_on_cpu(params: ModelParams) -> None:
    """Raises ArgumentError for an option that llama.cpp would ignore with no device but the CPU."""
    for name, value, harmless_values in (
        ("gpu_layers", params.gpu_layers, (None, -1, 0)),
        ("main_gpu", params.main_gpu, (None, 0)),
        ("split_mode", params.split_mode, ("layer", "none")),
    ):
        if value not in harmless_values:
            raise ArgumentError(
                f"{name} {value!r} needs a GPU or a worker, and there is none to use. Leave it out to run on the "
                "CPU, add a worker with --rpc, or name a paired one with -dev. `llmrun devices` lists them."
            )


def _main_device(main_gpu: int | str, devices: Sequence[Device], found: Sequence[Device]) -> Device:
    if isinstance(main_gpu, int) and main_gpu < len(devices):
        return devices[main_gpu]
    if isinstance(main_gpu, str):
        device = find(main_gpu, found)
        if device in devices:
            return device
    raise ArgumentError(
        f"main_gpu {main_gpu!r} is not among the devices: {_names(devices)}. "
        f"Give one's name, or a number from 0 to {len(devices) - 1}."
    )


def _by_layers(params: ModelParams, found: Sequence[Device], cpu: Device, output_name: str | None) -> Layout:
    """Returns the layout with exactly the blocks of `params.layers`, by making each device's share its layer count."""
    named = _find_distinct([name for name, _ in params.layers], found)
    counts = {device: count for device, (_, count) in zip(named, params.layers, strict=True) if count}
    if params.devices is not None:
        allowed = _find_distinct(params.devices, found)
        if {*allowed, cpu} != {*named, cpu}:
            raise ArgumentError(
                f"layers names {_names(named)}, but devices names {_names(allowed)}. Leave devices (-dev) out."
            )
    if next(iter(counts)) == cpu:
        del counts[cpu]  # leading blocks that aren't offloaded stay there, with the CPU's repacked kernels
    output = find(output_name, found) if output_name else None
    if output and output != cpu:
        counts.setdefault(output, 0)
    if not counts:
        return Layout(devices=(), shares=(), gpu_layers=0, overrides=())
    devices = tuple(counts)
    shares = [float(count) for count in counts.values()]
    shares[-1] += 1  # llama.cpp counts the output layer as the last device's last layer
    if not output and devices[-1].kind == "remote":
        # A worker would send every logit over the network, where the last block sends one small vector.
        output = next((device for device in reversed(devices) if device.kind != "remote"), cpu)
    if output == devices[-1]:
        output = None  # it lands there without an override
    return Layout(devices, tuple(shares), gpu_layers=int(sum(shares)), overrides=(), output=output)


def _find_distinct(names: Sequence[str], found: Sequence[Device]) -> list[Device]:
    """Returns the named devices. Raises ArgumentError if two names mean the same one."""
    devices = [find(name, found) for name in names]
    for index, device in enumerate(devices):
        if device in devices[:index]:
            raise ArgumentError(f"{names[devices.index(device)]} and {names[index]} are the same device. Name it once.")
    return devices


def _names(devices: Sequence[Device]) -> str:
    return ", ".join(device.name for device in devices) or "none"
