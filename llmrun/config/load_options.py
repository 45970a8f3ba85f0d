"""The options of a load, other than placement."""

import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from llmrun.config import checks
from llmrun.config.model_params import ModelParams, check_combination
from llmrun.config.units import parse_size
from llmrun.errors import ArgumentError


class CacheType(NamedTuple):
    number: int  # in ggml
    bits: float  # per value


CACHE_TYPES = {
    "f16": CacheType(1, 16),
    "f32": CacheType(0, 32),
    "bf16": CacheType(30, 16),
    "f8_e4m3": CacheType(43, 8),
    "q8_0": CacheType(8, 8.5),
    "q5_1": CacheType(7, 6),
    "q5_0": CacheType(6, 5.5),
    "q4_1": CacheType(3, 5),
    "q4_0": CacheType(2, 4.5),
    "iq4_nl": CacheType(20, 4.5),
}
FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}

LIMITS = {
    "context": (0, 2**24),
    "threads": (1, 512),  # GGML_MAX_N_THREADS
    "parallel": (1, 256),  # LLAMA_MAX_SEQ
    "batch_size": (1, 2**20),
    "ubatch_size": (1, 2**20),
    "draft_tokens": (0, 255),
    "draft_context": (1, 2**24),
}


@dataclass(frozen=True)
class LoadOptions:
    """None leaves the choice to llmrun."""

    params: ModelParams
    context: int | None = None  # 0 is the length that the model was trained on
    threads: int | None = None
    parallel: int | None = None
    batch_size: int | None = None
    ubatch_size: int | None = None
    flash_attention: str = "auto"
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    memory: tuple[tuple[str, int], ...] = ()  # caps in bytes, by device
    lora: tuple[Path, ...] = ()
    chat_template_file: Path | None = None
    spec: str = "auto"
    draft_tokens: int | None = None
    draft_model: str | None = None  # a model's name
    draft_context: int | None = None
    idle_empty: float | None = None  # seconds
    idle_unload: float | None = None
    local: bool = False  # without paired workers
    worker_wait: float | None = None  # seconds

    @property
    def speculates(self) -> bool:
        return self.spec != "off" and self.draft_tokens != 0


_PLACEMENT = [field.name for field in fields(ModelParams)]
OPTION_NAMES = [field.name for field in fields(LoadOptions) if field.name != "params"] + _PLACEMENT


def load_options(params: ModelParams | None, keywords: dict[str, Any]) -> LoadOptions:
    """Checks `load`'s keywords. Those named like a ModelParams field are applied on top of `params`."""
    if params is not None and not isinstance(params, ModelParams):
        raise ArgumentError(f"params must be an llmrun.ModelParams, not {checks.brief(params)}.")
    checks.known_names("load option", keywords, OPTION_NAMES)
    given = {name: value for name, value in keywords.items() if value is not None}

    # A plain one, since the engine couldn't import a subclass from the user's script.
    params = ModelParams(**{name: getattr(params, name) for name in _PLACEMENT}) if params else ModelParams()
    for name in _PLACEMENT:
        if name in given:
            params = getattr(params, f"with_{name}")(given.pop(name))
    check_combination(params)
    options = replace(LoadOptions(params), **{name: _checked(name, value) for name, value in given.items()})

    if options.flash_attention == "off" and options.cache_type_v not in ("f16", "f32", "bf16"):
        raise ArgumentError(f"cache_type_v {options.cache_type_v} needs flash attention. Use f16, or leave it on.")
    if options.flash_attention == "off" and params.split_mode == "tensor":
        raise ArgumentError("Split mode 'tensor' needs flash attention. Use 'layer', or leave it on.")
    if options.batch_size and options.ubatch_size and options.ubatch_size > options.batch_size:
        raise ArgumentError(
            f"ubatch_size {options.ubatch_size} is larger than batch_size {options.batch_size}, of which it is a part. "
            "Raise the batch size (-b), or leave it out."
        )
    if options.draft_context and not options.draft_model:
        raise ArgumentError("draft_context is for a draft model. Give one with draft_model (-md), or leave it out.")
    if not options.speculates and (options.draft_tokens or options.draft_model):
        given_too = "draft_tokens" if options.draft_tokens else "draft_model (-md)"
        raise ArgumentError(f"{given_too} has no effect with speculation off. Leave one of them out.")
    return options


def _checked(name: str, value: object) -> Any:
    if name in LIMITS:
        return checks.integer(name, value, *LIMITS[name])
    if name == "flash_attention":
        return checks.one_of(name, ("off", "on")[value] if isinstance(value, bool) else value, FLASH_ATTENTION)
    if name == "spec":
        return checks.one_of(name, ("off", "auto")[value] if isinstance(value, bool) else value, ("auto", "off"))
    if name == "draft_model":
        return checks.c_text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
    if name == "memory":
        return tuple(
            (checks.c_text("A device name", device), parse_size(f"memory for {device}", cap))
            for device, cap in checks.pairs(name, value)
        )
    if name in ("idle_empty", "idle_unload", "worker_wait"):
        return checks.number(name, value, 0, 1e9)
    if name == "local":
        return checks.flag(name, value)
    if name == "lora":
        return lora_files(value)
    if name == "chat_template_file":
        return _file(name, value)
    return checks.one_of(name, value, CACHE_TYPES)


def lora_files(value: object) -> tuple[Path, ...]:
    paths = [value] if isinstance(value, str | os.PathLike) else checks.items("lora", value)
    return tuple(_file("lora", path) for path in paths)


def _file(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.path.isfile(path := os.path.expanduser(value)):  # noqa: PTH111, PTH113
        raise ArgumentError(f"{name} must be the path of a file, and there is none at {value}.")
    return Path(path).absolute()
