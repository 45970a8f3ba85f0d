"""Declares the placement options, which say where a model's tensors go. They mirror `llama_model_params`."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from llmrun.config import checks, flag_parsers, placement_checks
from llmrun.config.option import Flag, Group, option, options_of
from llmrun.config.placement_checks import MAX_SHARES as MAX_SHARES
from llmrun.config.placement_checks import MetadataValue
from llmrun.errors import ArgumentError

# The numbers are the values of llama.cpp's enums.
SPLIT_MODES = {"none": 0, "layer": 1, "row": 2, "tensor": 3}
LOAD_MODES = {"auto": -1, "none": 0, "mmap": 1, "mlock": 2, "mmap+mlock": 3, "dio": 4}

EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"


@dataclass(frozen=True)
class ModelParams:
    """An immutable placement of a model on devices.

    Each `with_*` checks its argument, copies it and returns a new value; the attribute of that name reads it back.
    Rules that span several fields are checked by `to_c` and `load`, so the order of calls doesn't matter.
    """

    rpc: tuple[str, ...] = option(
        Flag(
            "--rpc", type=list, metavar="HOST:PORT,...", parse=flag_parsers.split_commas, help="Plain workers to use."
        ),
        default=(),
        check=placement_checks.rpc,
        group=Group.WORKERS,
    )
    devices: tuple[str, ...] | None = option(
        Flag(
            "-dev",
            "--device",
            type=list,
            metavar="NAME,...",
            parse=flag_parsers.devices,
            help="Devices that may take layers; `none` is the CPU alone.",
        ),
        check=placement_checks.devices,
        group=Group.DEVICES,
    )
    tensor_split: tuple[float, ...] = option(
        Flag(
            "-ts",
            "--tensor-split",
            metavar="N,...",
            parse=flag_parsers.tensor_split,
            help="Each device's share of the layers.",
        ),
        default=(),
        check=placement_checks.tensor_split,
        group=Group.DEVICES,
    )
    layers: tuple[tuple[str, int], ...] = option(
        Flag(
            "--layers",
            type=list,
            metavar="NAME=N,...",
            parse=flag_parsers.layers,
            help="Exact blocks per device, in that order.",
        ),
        default=(),
        check=placement_checks.layers,
        group=Group.DEVICES,
    )
    gpu_layers: int | None = option(
        Flag(
            "-ngl",
            "--gpu-layers",
            "--n-gpu-layers",
            parse=flag_parsers.gpu_layers,
            help="How many of the last layers leave the CPU, or `all`.",
        ),
        check=partial(checks.integer, low=-1),
        group=Group.TENSORS,
    )
    split_mode: str = option(
        Flag("-sm", "--split-mode", metavar="MODE", help="layer (the default), none, row or tensor."),
        default="layer",
        check=partial(checks.one_of, choices=SPLIT_MODES),
        group=Group.TENSORS,
    )
    main_gpu: int | str | None = option(
        Flag(
            "-mg",
            "--main-gpu",
            metavar="DEVICE",
            parse=flag_parsers.number_or_text,
            help="The device of `-sm none`, by name or index.",
        ),
        check=placement_checks.main_gpu,
        group=Group.TENSORS,
    )
    tensor_overrides: tuple[tuple[str, str], ...] = option(
        Flag(
            "-ot",
            "--override-tensor",
            dest="overrides",
            type=list,
            metavar="REGEX=DEVICE,...",
            parse=flag_parsers.tensor_overrides,
            help="Put matching tensors on a device.",
        ),
        default=(),
        check=placement_checks.tensor_overrides,
        group=Group.TENSORS,
    )
    cpu_experts: bool | int = option(
        Flag("-cmoe", "--cpu-moe", dest="cpu_moe", type=bool, help="Keep all experts in RAM."),
        Flag(
            "-ncmoe", "--n-cpu-moe", dest="n_cpu_moe", type=int, help="Keep the experts of the first N blocks in RAM."
        ),
        default=False,
        check=placement_checks.cpu_experts,
        group=Group.TENSORS,
    )
    load_mode: str = option(
        Flag(
            "-lm",
            "--load-mode",
            metavar="MODE",
            help="How the file is read: auto (the default), none, mmap, mlock, mmap+mlock or dio.",
        ),
        Flag("--no-mmap", dest="no_mmap", type=bool, parse=lambda _: "none", help="Read the file, and don't map it."),
        Flag("--mlock", dest="mlock", type=bool, parse=lambda _: "mmap+mlock", help="Keep the weights from swap."),
        combine=flag_parsers.load_mode,
        default="auto",
        check=partial(checks.one_of, choices=LOAD_MODES),
        group=Group.MODEL,
    )
    metadata_overrides: tuple[tuple[str, MetadataValue], ...] = option(
        Flag(
            "--override-kv",
            type=list,
            metavar="KEY=TYPE:VALUE,...",
            parse=flag_parsers.metadata_overrides,
            help="Replace values in the GGUF header. TYPE is int, float, bool or str.",
        ),
        default=(),
        check=placement_checks.metadata_overrides,
        group=Group.MODEL,
    )
    repack: bool | None = option(
        Flag("--repack", type=bool, help="Rearrange the CPU's weights for its kernels; by default chosen."),
        Flag("--no-repack", dest="no_repack", type=bool, parse=operator.not_, help="Leave them as the file has them."),
        check=checks.flag,
        group=Group.TENSORS,
    )

    def __post_init__(self) -> None:
        # Checking here leaves no way, builder or constructor, to hold a bad value.
        for name, declared in PLACEMENT_OPTIONS.items():
            value = getattr(self, name)
            if value is None and declared.default is None:
                continue
            check = declared.check
            if name == "tensor_split":  # its errors name the devices, which the fields before it hold
                check = partial(placement_checks.tensor_split, device_names=self.devices or self.rpc)
            object.__setattr__(self, name, check(name, value))

    def with_rpc(self, *hosts: str | Iterable[str]) -> Self:
        """Adds plain workers, each as `host:port`."""
        added = tuple(host for group in hosts for host in checks.texts("rpc", group))
        return self._with(rpc=self.rpc + added)

    def with_devices(self, devices: Iterable[str] | None) -> Self:
        """Sets the devices that take layers, in order. An empty list is the CPU alone; None is every GPU and worker."""
        return self._with(devices=devices)

    def with_tensor_split(self, shares: Iterable[float]) -> Self:
        """Sets each device's share of the layers. An empty list restores llama.cpp's split by free memory."""
        return self._with(tensor_split=shares)

    def with_layers(self, layers: Mapping[str, int] | Sequence[tuple[str, int]]) -> Self:
        """Sets exact numbers of transformer blocks per device, in order. They must add up to the model's."""
        return self._with(layers=layers)

    def with_gpu_layers(self, count: int | None) -> Self:
        """Sets how many of the last layers leave the CPU. The output layer counts as one; -1 is all."""
        return self._with(gpu_layers=count)

    def with_split_mode(self, mode: str) -> Self:
        """Sets how the model is split: `layer`, `none` (one device), `row` or `tensor`."""
        return self._with(split_mode=mode)

    def with_main_gpu(self, device: int | str | None) -> Self:
        """Sets the one device of split mode `none`, by name or by its place among the devices."""
        return self._with(main_gpu=device)

    def with_tensor_overrides(self, overrides: Mapping[str, str] | Sequence[tuple[str, str]]) -> Self:
        """Sends tensors whose names match a regular expression to a device. The first match wins."""
        return self._with(tensor_overrides=overrides)

    def with_cpu_experts(self, blocks: bool | int = True) -> Self:
        """Keeps a mixture of experts' expert weights in RAM: those of every block, or of the first `blocks`."""
        return self._with(cpu_experts=blocks)

    def with_load_mode(self, mode: str) -> Self:
        """Sets how the file is read: `auto`, `none`, `mmap`, `mlock`, `mmap+mlock` or `dio`."""
        return self._with(load_mode=mode)

    def with_metadata_overrides(self, overrides: Mapping[str, MetadataValue]) -> Self:
        """Replaces values in the GGUF header."""
        return self._with(metadata_overrides=overrides)

    def with_repack(self, repack: bool | None) -> Self:
        """Sets whether the CPU's weights are rearranged for its kernels. None leaves that to the planner."""
        return self._with(repack=repack)

    def _with(self, **change: Any) -> Self:
        return replace(self, **change)


PLACEMENT_OPTIONS = options_of(ModelParams)


def check_combination(params: ModelParams) -> None:
    """Raises ArgumentError if fields contradict each other. Rules that depend on the devices are in `types.layout`."""
    split = f"tensor_split {list(params.tensor_split)}"
    if params.layers and (params.tensor_split or params.gpu_layers is not None or params.split_mode != "layer"):
        raise ArgumentError(
            f"layers {dict(params.layers)} already places every block. Leave out tensor_split (-ts), gpu_layers (-ngl) "
            "and split_mode (-sm), or leave out layers."
        )
    if params.tensor_split and params.split_mode == "none":
        raise ArgumentError(f"{split} has no effect in split mode 'none', which uses one device. Leave one out.")
    if params.tensor_split and params.gpu_layers == 0:
        raise ArgumentError(f"{split} has no effect with gpu_layers 0, which keeps all on the CPU. Leave one out.")
    if params.main_gpu not in (None, 0) and params.split_mode != "none":
        raise ArgumentError(
            f"main_gpu {params.main_gpu!r} has no effect in split mode {params.split_mode!r}. "
            "Set the split mode to 'none' (-sm none), or leave main_gpu out."
        )


def is_by_hand(params: ModelParams) -> bool:
    """Returns whether llama.cpp's own rules place the model, and not the planner."""
    return (
        bool(params.tensor_split or params.tensor_overrides)
        or params.gpu_layers is not None
        or params.split_mode != "layer"
    )
