"""Declares the load options other than placement, and checks the keywords of a load.

To add an option, add one field to `LoadOptions`. `option.py` says what follows from it.
"""

import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from llmrun.config import checks, flag_parsers
from llmrun.config.heads import Head
from llmrun.config.model_params import PLACEMENT_OPTIONS, ModelParams, check_combination
from llmrun.config.option import Flag, Group, option, options_of
from llmrun.config.rope import ROPE_OPTIONS, RopeOptions, check_rope_options_agree
from llmrun.config.template_options import TemplateOptions
from llmrun.config.units import parse_size
from llmrun.errors import ArgumentError

MAX_SEQUENCES = 256  # LLAMA_MAX_SEQ
MAX_CONTEXT_TOKENS = 2**24
NO_DRAFT_MODEL = "none"

_MAX_THREADS = 512  # GGML_MAX_N_THREADS
_MAX_BATCH_TOKENS = 2**20
_MAX_SECONDS = 1e9
_MAX_MOE_CACHE_MIB = 2**24


class CacheType(NamedTuple):
    """A type in which the KV cache can hold its keys or values."""

    number: int  # its value in `enum ggml_type`
    bits: float  # per value, with its share of the block's scales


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
POOLING_TYPES = {"mean": 1, "cls": 2, "last": 3, "rank": 4}  # the values of `enum llama_pooling_type`
FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}  # the values of `enum llama_flash_attn_type`


def lora_files(value: object) -> tuple[Path, ...]:
    """Returns the absolute paths of one adapter or a list of them. Raises ArgumentError if one is missing."""
    return checks.files("lora", value)


def _check_flash_attention(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return checks.one_of(name, value, FLASH_ATTENTION)


def _check_spec(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "auto" if value else "off"
    return checks.one_of(name, value, ("auto", "off"))


def _check_memory(name: str, value: object) -> tuple[tuple[str, int], ...]:
    return tuple(
        (checks.c_text("A device name", device), parse_size(f"{name} for {device}", cap))
        for device, cap in checks.pairs(name, value)
    )


def _check_draft_model(name: str, value: object) -> str | None:
    model = checks.c_text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
    return None if model == "auto" else model


def _check_mmproj(name: str, value: object) -> Path | Literal[False]:
    return False if value is False else checks.file(name, value)


def _check_disk_cache(name: str, value: object) -> int:
    return 0 if value is False or (isinstance(value, str) and value == "off") else parse_size(name, value)


@dataclass(frozen=True)
class LoadOptions(RopeOptions, TemplateOptions):
    """Everything that a user has said about one load. None leaves the choice to llmrun.

    The constructor checks nothing, so build it from a user's values with `load_options`. It is pickled to the planner
    and the engine.
    """

    params: ModelParams
    context: int | None = option(
        Flag(
            "-c",
            "--ctx-size",
            type=int,
            help="Tokens in the KV pool that all requests share. By default it is chosen; 0 is the model's.",
        ),
        check=partial(checks.integer, low=0, high=MAX_CONTEXT_TOKENS),
        group=Group.COMPUTE,
    )
    threads: int | None = option(
        Flag(
            "-t",
            "--threads",
            type=int,
            parse=flag_parsers.threads,
            help="CPU threads; by default chosen, up to one per fast core.",
        ),
        check=partial(checks.integer, low=1, high=_MAX_THREADS),
        group=Group.COMPUTE,
    )
    threads_batch: int | None = option(
        Flag(
            "-tb",
            "--threads-batch",
            type=int,
            parse=flag_parsers.threads,
            help="CPU threads for steps of several tokens; by default those of `-t`, or chosen.",
        ),
        check=partial(checks.integer, low=1, high=_MAX_THREADS),
        group=Group.COMPUTE,
    )
    parallel: int | None = option(
        Flag(
            "-np",
            "--parallel",
            type=int,
            parse=flag_parsers.parallel,
            help="Requests that run at once; by default chosen, up to 8. Others wait.",
        ),
        check=partial(checks.integer, low=1, high=MAX_SEQUENCES),
        group=Group.COMPUTE,
    )
    batch_size: int | None = option(
        Flag("-b", "--batch-size", type=int, help="Tokens in a step; by default chosen."),
        check=partial(checks.integer, low=1, high=_MAX_BATCH_TOKENS),
        group=Group.COMPUTE,
    )
    ubatch_size: int | None = option(
        Flag(
            "-ub",
            "--ubatch-size",
            type=int,
            help="Tokens in a pass over the weights; by default chosen, or 512 on one device.",
        ),
        check=partial(checks.integer, low=1, high=_MAX_BATCH_TOKENS),
        group=Group.COMPUTE,
    )
    flash_attention: str = option(
        Flag(
            "-fa",
            "--flash-attn",
            metavar="on|off|auto",
            parse=flag_parsers.flash_attention,
            help="Flash attention; by default auto.",
        ),
        default="auto",
        check=_check_flash_attention,
        group=Group.COMPUTE,
    )
    cache_type_k: str = option(
        Flag("-ctk", "--cache-type-k", metavar="TYPE", help="Type of cached keys: f16 by default, q8_0..."),
        default="f16",
        check=partial(checks.one_of, choices=CACHE_TYPES),
        group=Group.COMPUTE,
    )
    cache_type_v: str = option(
        Flag("-ctv", "--cache-type-v", metavar="TYPE", help="Type of cached values."),
        default="f16",
        check=partial(checks.one_of, choices=CACHE_TYPES),
        group=Group.COMPUTE,
    )
    # Each pair is a device's name and its cap in bytes.
    memory: tuple[tuple[str, int], ...] = option(
        Flag(
            "--memory",
            type=list,
            metavar="NAME=SIZE,...",
            parse=flag_parsers.memory,
            help="The most to use on a device, such as 6G.",
        ),
        default=(),
        check=_check_memory,
        group=Group.DEVICES,
    )
    moe_cache_mib: int = option(
        Flag("--moe-cache-mib", type=int, help="MiB of GPU memory for the most used of the experts that are in RAM."),
        default=0,
        check=partial(checks.integer, low=0, high=_MAX_MOE_CACHE_MIB),
        group=Group.TENSORS,
    )
    lora: tuple[Path, ...] = option(
        Flag("--lora", type=list, metavar="FILE,...", parse=flag_parsers.split_commas, help="LoRA adapters, as GGUF."),
        default=(),
        check=checks.files,
        group=Group.MODEL,
        is_path=True,
    )
    mmproj: Path | Literal[False] | None = option(  # noqa: RUF009
        Flag("--no-mmproj", dest="no_mmproj", type=bool, parse=operator.not_, help="Fetch and use no projector."),
        Flag("--mmproj", metavar="FILE", help="The projector for images; by default the one beside the model."),
        check=_check_mmproj,
        group=Group.MODEL,
        is_path=True,
    )
    pooling: str | None = option(
        Flag("--pooling", metavar="mean|cls|last|rank", help="Make vectors or scores; by default as the model says."),
        check=partial(checks.one_of, choices=POOLING_TYPES),
        group=Group.MODEL,
    )
    chat_template_file: Path | None = option(  # noqa: RUF009
        Flag("--chat-template-file", metavar="FILE", help="A jinja template in place of the model's."),
        check=checks.file,
        group=Group.MODEL,
        is_path=True,
    )
    system: str | None = option(
        Flag(
            "--system",
            metavar="TEXT",
            help="The system prompt of a conversation that has none. Only `chat` reads its variable.",
        ),
        check=checks.text,
        group=Group.CHAT,
    )
    spec: str = option(
        Flag("--spec", metavar="auto|off", help="Speculation; by default auto."),
        default="auto",
        check=_check_spec,
        group=Group.SPECULATION,
    )
    draft_tokens: int | None = option(
        Flag("--draft-tokens", type=int, help="A fixed draft length, up to 255, in place of the adaptive one."),
        check=partial(checks.integer, low=0, high=255),
        group=Group.SPECULATION,
    )
    draft_model: str | None = option(
        Flag(
            "-md",
            "--model-draft",
            "--spec-draft-model",
            metavar="auto|none|MODEL",
            help="A draft head or a small model that drafts too; by default auto, which looks on disk.",
        ),
        check=_check_draft_model,
        group=Group.SPECULATION,
        is_path=True,
    )
    draft_context: int | None = option(
        Flag("--draft-context", type=int, help="Tokens in the draft model's KV pool; by default 8192."),
        check=partial(checks.integer, low=1, high=MAX_CONTEXT_TOKENS),
        group=Group.SPECULATION,
    )
    # In bytes, and 0 for none.
    disk_cache: int | None = option(
        Flag("--disk-cache", metavar="SIZE|off", help="The most disk for the prefixes of prompts; by default 10G."),
        check=_check_disk_cache,
        group=Group.COMPUTE,
    )
    idle_empty: float | None = option(
        Flag("--idle-empty", type=float, metavar="SECONDS", help="Empty the device cache when idle that long."),
        check=partial(checks.number, low=0, high=_MAX_SECONDS),
        group=Group.IDLE,
    )
    idle_unload: float | None = option(
        Flag("--idle-unload", type=float, metavar="SECONDS", help="Unload a model when idle that long."),
        check=partial(checks.number, low=0, high=_MAX_SECONDS),
        group=Group.IDLE,
    )
    local: bool = option(
        Flag("--local", type=bool, help="Ignore paired workers."),
        default=False,
        check=checks.flag,
        group=Group.WORKERS,
    )
    worker_wait: float | None = option(
        Flag("--worker-wait", type=float, metavar="SECONDS", help="How long to wait for a lost worker; by default 60."),
        check=partial(checks.number, low=0, high=_MAX_SECONDS),
        group=Group.WORKERS,
    )

    # No user sets the remaining fields. The library sets the first, and the planner the others.
    model_folders: tuple[Path, ...] = ()  # those of `models_dir`, in which a draft model may be found
    head: Head | None = None
    snapshots: int = 0  # `n_rs_seq`: the draft tokens that a recurrent state can undo by itself

    @property
    def speculates(self) -> bool:
        return self.spec != "off" and self.draft_tokens != 0

    @property
    def named_draft(self) -> str | None:
        """Returns the draft model or head that the user has named, if any."""
        return None if self.draft_model == NO_DRAFT_MODEL else self.draft_model


OPTIONS = options_of(LoadOptions) | PLACEMENT_OPTIONS
OPTION_NAMES = list(OPTIONS)
PATH_OPTION_NAMES = [name for name, declared in OPTIONS.items() if declared.is_path]
# These only fill in what a chat leaves out, and change nothing that is loaded.
CHAT_DEFAULT_NAMES = [name for name, declared in OPTIONS.items() if declared.group is Group.CHAT]


def option_names_in(group: Group) -> list[str]:
    """Returns a group's options in the order that `--help` and the reference list them: placement options first."""
    names = [name for name, declared in OPTIONS.items() if declared.group is group]
    return sorted(names, key=lambda name: name not in PLACEMENT_OPTIONS)


def load_options(params: ModelParams | None, keywords: Mapping[str, Any]) -> LoadOptions:
    """Returns the checked options for `load`'s keywords, or raises ArgumentError.

    A keyword that is None counts as left out. Those named like a field of ModelParams are applied on top of `params`.
    """
    if params is not None and not isinstance(params, ModelParams):
        raise ArgumentError(f"params must be an llmrun.ModelParams, not {checks.brief(params)}.")
    checks.known_names("load option", keywords, OPTION_NAMES)
    given = {name: value for name, value in keywords.items() if value is not None}

    placement = _placement(params or ModelParams(), given)
    others = {name: OPTIONS[name].check(name, value) for name, value in given.items() if name not in PLACEMENT_OPTIONS}
    options = LoadOptions(placement, **others)
    _check_options_agree(options)
    if options.moe_cache_mib and placement.load_mode == "auto":
        # llama.cpp pins the experts unless they are mapped, and only pinned ones are uploaded at the link's speed.
        return replace(options, params=placement.with_load_mode("none"))
    return options


def without_model_options(options: LoadOptions) -> LoadOptions:
    """Returns the options for a model other than the one that they were given for, such as its draft model."""
    unscaled: dict[str, Any] = dict.fromkeys(ROPE_OPTIONS)
    return replace(options, lora=(), mmproj=None, pooling=None, moe_cache_mib=0, head=None, snapshots=0, **unscaled)


def _placement(params: ModelParams, given: Mapping[str, Any]) -> ModelParams:
    """Returns `params` with the placement options among `given` applied."""
    # Copied into a plain ModelParams, since the engine couldn't import a subclass from the user's script.
    params = ModelParams(**{name: getattr(params, name) for name in PLACEMENT_OPTIONS})
    if "rpc" in given:
        params = params.with_rpc(given["rpc"])  # workers are added; every other option replaces what was there
    replaced = {name: value for name, value in given.items() if name in PLACEMENT_OPTIONS and name != "rpc"}
    params = replace(params, **replaced)
    check_combination(params)
    return params


def _check_options_agree(options: LoadOptions) -> None:
    """Raises ArgumentError for a combination that llama.cpp would refuse or silently ignore."""
    check_rope_options_agree(options)
    if options.moe_cache_mib and options.params.split_mode == "tensor":
        raise ArgumentError("The MoE cache doesn't work in split mode 'tensor'. Use 'layer', or leave the cache out.")
    if options.flash_attention == "off" and options.cache_type_v not in ("f16", "f32", "bf16"):
        raise ArgumentError(f"cache_type_v {options.cache_type_v} needs flash attention. Use f16, or leave it on.")
    if options.flash_attention == "off" and options.params.split_mode == "tensor":
        raise ArgumentError("Split mode 'tensor' needs flash attention. Use 'layer', or leave it on.")
    if options.batch_size and options.ubatch_size and options.ubatch_size > options.batch_size:
        raise ArgumentError(
            f"ubatch_size {options.ubatch_size} is larger than batch_size {options.batch_size}, of which it is a part. "
            "Raise the batch size (-b), or leave it out."
        )
    if options.draft_context and not options.named_draft:
        raise ArgumentError("draft_context is for a draft model. Give one with draft_model (-md), or leave it out.")
    if not options.speculates and (options.draft_tokens or options.named_draft):
        given_too = "draft_tokens" if options.draft_tokens else "draft_model (-md)"
        raise ArgumentError(f"{given_too} has no effect with speculation off. Leave one of them out.")
