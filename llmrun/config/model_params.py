"""Where a model's tensors go: llama.cpp's model parameters as an immutable value."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from llmrun.config import checks
from llmrun.errors import ArgumentError
from llmrun.system.sockets import split_endpoint

MAX_SHARES = 16  # llama_max_devices()
SPLIT_MODES = {"none": 0, "layer": 1, "row": 2, "tensor": 3}
LOAD_MODES = {"auto": -1, "none": 0, "mmap": 1, "mlock": 2, "mmap+mlock": 3, "dio": 4}
EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"

_MAX_BLOCKS = 4096
_OVERRIDE_BYTES = 127  # llama_model_kv_override holds key and value in char[128]

MetadataValue = bool | int | float | str


@dataclass(frozen=True)
class ModelParams:
    """Each `with_*` checks its argument, copies it and returns a new value; the attribute of that name reads it back.

    Rules that span several fields are checked by `to_c` and `load`, so the order of calls doesn't matter.
    """

    rpc: tuple[str, ...] = ()
    devices: tuple[str, ...] | None = None
    tensor_split: tuple[float, ...] = ()
    layers: tuple[tuple[str, int], ...] = ()
    gpu_layers: int | None = None
    split_mode: str = "layer"
    main_gpu: int | str | None = None
    tensor_overrides: tuple[tuple[str, str], ...] = ()
    cpu_experts: bool | int = False
    load_mode: str = "auto"
    metadata_overrides: tuple[tuple[str, MetadataValue], ...] = ()

    def __post_init__(self) -> None:
        # Checking here leaves no way, builder or constructor, to hold a bad value.
        for field in fields(self):
            object.__setattr__(self, field.name, getattr(self, f"_checked_{field.name}")(getattr(self, field.name)))

    def with_rpc(self, *hosts: str | Iterable[str]) -> Self:
        """Adds plain workers, each as `host:port`."""
        return replace(self, rpc=self.rpc + tuple(host for group in hosts for host in checks.texts("rpc", group)))

    def with_devices(self, devices: Iterable[str] | None) -> Self:
        """The devices that take layers, in order. An empty list is the CPU alone; None is every GPU and worker."""
        return self._with(devices=devices)

    def with_tensor_split(self, shares: Iterable[float]) -> Self:
        """Each device's share of the layers. An empty list restores llama.cpp's split by free memory."""
        return self._with(tensor_split=shares)

    def with_layers(self, layers: Mapping[str, int] | Sequence[tuple[str, int]]) -> Self:
        """Exact numbers of transformer blocks per device, in order. They must add up to the model's."""
        return self._with(layers=layers)

    def with_gpu_layers(self, count: int | None) -> Self:
        """How many of the last layers leave the CPU. The output layer counts as one; -1 is all."""
        return self._with(gpu_layers=count)

    def with_split_mode(self, mode: str) -> Self:
        """`layer`, `none` (one device), `row` or `tensor`."""
        return self._with(split_mode=mode)

    def with_main_gpu(self, device: int | str | None) -> Self:
        """The one device of split mode `none`, by name or by its place among the devices."""
        return self._with(main_gpu=device)

    def with_tensor_overrides(self, overrides: Mapping[str, str] | Sequence[tuple[str, str]]) -> Self:
        """Sends tensors whose names match a regular expression to a device. The first match wins."""
        return self._with(tensor_overrides=overrides)

    def with_cpu_experts(self, blocks: bool | int = True) -> Self:
        """Keeps a mixture of experts' expert weights in RAM: those of every block, or of the first `blocks`."""
        return self._with(cpu_experts=blocks)

    def with_load_mode(self, mode: str) -> Self:
        """How the file is read: `auto`, `none`, `mmap`, `mlock`, `mmap+mlock` or `dio`."""
        return self._with(load_mode=mode)

    def with_metadata_overrides(self, overrides: Mapping[str, MetadataValue]) -> Self:
        """Replaces values in the GGUF header."""
        return self._with(metadata_overrides=overrides)

    def _with(self, **change: Any) -> Self:
        return replace(self, **change)

    def _checked_rpc(self, value: object) -> tuple[str, ...]:
        hosts = checks.texts("rpc", value)
        for host in hosts:
            split_endpoint(host)
        return _distinct("rpc", hosts)

    def _checked_devices(self, value: object) -> tuple[str, ...] | None:
        if value is None:
            return None
        return _distinct("devices", [checks.c_text("A device name", name) for name in checks.texts("devices", value)])

    def _checked_tensor_split(self, value: object) -> tuple[float, ...]:
        given = checks.items("tensor_split", value)
        named = self.devices or self.rpc
        subject = f"tensor_split {checks.brief(list(given))}" + (f" for {', '.join(named)}" if named else "")
        if len(given) > MAX_SHARES:
            raise ArgumentError(
                f"{subject} has {len(given)} shares, and llama.cpp takes {MAX_SHARES} at most. Give one per device."
            )
        for share in given:
            real = isinstance(share, numbers.Real) and not isinstance(share, bool)
            # llama.cpp adds the shares up in 32-bit floats, where anything beyond these bounds turns 0 or infinite.
            if not real or not (share == 0 or 1e-30 <= checks.as_float(share) <= 1e30):
                raise ArgumentError(
                    f"{subject} has the share {checks.brief(share)}. Give each device 0 or a positive, finite number, "
                    "such as 3,1."
                )
        if given and not any(given):
            raise ArgumentError(
                f"{subject} gives no device a share. Make one positive, or leave the split out to go by free memory."
            )
        return tuple(float(share) for share in given)

    def _checked_layers(self, value: object) -> tuple[tuple[str, int], ...]:
        layers = tuple(
            (checks.c_text("A device name", name), checks.integer(f"layers for {name}", count, 0, _MAX_BLOCKS))
            for name, count in checks.pairs("layers", value)
        )
        _distinct("layers", [name for name, _ in layers])
        if layers and not any(count for _, count in layers):
            raise ArgumentError(f"layers {dict(layers)} places no block. The counts must add up to the model's blocks.")
        return layers

    def _checked_gpu_layers(self, value: object) -> int | None:
        return None if value is None else checks.integer("gpu_layers", value, -1)

    def _checked_split_mode(self, value: object) -> str:
        return checks.one_of("split_mode", value, SPLIT_MODES)

    def _checked_main_gpu(self, value: object) -> int | str | None:
        if isinstance(value, str):
            return checks.c_text("main_gpu", value)
        return None if value is None else checks.integer("main_gpu", value, 0, MAX_SHARES - 1)

    def _checked_tensor_overrides(self, value: object) -> tuple[tuple[str, str], ...]:
        return tuple(
            (_pattern(pattern), checks.c_text("A tensor override's device", device))
            for pattern, device in checks.pairs("tensor_overrides", value)
        )

    def _checked_cpu_experts(self, value: object) -> bool | int:
        return value if isinstance(value, bool) else checks.integer("cpu_experts", value, 0, _MAX_BLOCKS)

    def _checked_load_mode(self, value: object) -> str:
        return checks.one_of("load_mode", value, LOAD_MODES)

    def _checked_metadata_overrides(self, value: object) -> tuple[tuple[str, MetadataValue], ...]:
        overrides = checks.pairs("metadata_overrides", value)
        _distinct("metadata_overrides", [_short_text("A metadata key", key) for key, _ in overrides])
        return tuple((key, _metadata_value(key, item)) for key, item in overrides)


def _distinct(name: str, values: Sequence[str]) -> tuple[str, ...]:
    for index, value in enumerate(values):
        if value in values[:index]:
            raise ArgumentError(f"{name} lists {value} twice. Name it once.")
    return tuple(values)


def _pattern(value: object) -> str:
    pattern = checks.c_text("A tensor override's pattern", value)
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ArgumentError(f"The tensor override {pattern!r} is not a regular expression: {error}.") from None
    # Python accepts more than the ECMAScript dialect that llama.cpp compiles.
    if foreign := re.search(r"\(\?[^:=!]|\\[AZ]|\{,", re.sub(r"\\[^AZ]", "_", pattern)):
        raise ArgumentError(
            f"The tensor override {pattern!r} uses {foreign[0]!r}, which llama.cpp's regular expressions lack. "
            "Keep to plain groups, classes, ^ and $."
        )
    return pattern


def _short_text(name: str, value: object) -> str:
    text = checks.c_text(name, value)
    if len(text.encode()) > _OVERRIDE_BYTES:
        raise ArgumentError(f"{name} may have {_OVERRIDE_BYTES} bytes at most; shorten {checks.brief(text)}.")
    return text


def _metadata_value(key: str, value: object) -> MetadataValue:
    name = f"The override of {key}"
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _short_text(name, value)
    if isinstance(value, numbers.Integral):
        return checks.integer(name, value, -(2**31), 2**32 - 1)  # llama.cpp narrows it to the field's 32 bits
    return checks.number(name, value, -3e38, 3e38)


def check_combination(params: ModelParams) -> None:
    """The rules that need no device."""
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
    """Whether llama.cpp's own rules place the model, and not the planner."""
    return (
        bool(params.tensor_split or params.tensor_overrides)
        or params.gpu_layers is not None
        or params.split_mode != "layer"
    )
