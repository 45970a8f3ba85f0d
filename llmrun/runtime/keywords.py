"""Gives the keywords of the public functions their types, so that editors list them and mypy catches a misspelt one.

Nothing reads these classes at run time. A test compares their names with the declarations in `llmrun.config`.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from llmrun.outputs import Value

if TYPE_CHECKING:
    from types import UnionType

    import pydantic
    from typing_extensions import TypeForm

_PathName = str | os.PathLike[str]
_Texts = str | Iterable[str]

# mypy takes `int | None` for a UnionType, and not yet for a TypeForm.
SchemaOf: TypeAlias = "TypeForm[Value] | UnionType | pydantic.TypeAdapter[Value] | Mapping[str, Any]"


class TemplateKeywords(TypedDict, total=False):
    """Steer the chat template. A request has them, and a load has them as its model's defaults."""

    reasoning: bool | str | None
    reasoning_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None


class LoadKeywords(TemplateKeywords, total=False):
    """Are the load options, which docs/options.md describes."""

    context: int | None
    threads: int | None
    threads_batch: int | None
    parallel: int | None
    batch_size: int | None
    ubatch_size: int | None
    flash_attention: bool | str | None
    cache_type_k: str | None
    cache_type_v: str | None
    disk_cache: int | str | None

    rope_scaling: str | None
    rope_scale: float | None
    rope_freq_scale: float | None
    rope_freq_base: float | None
    yarn_orig_ctx: int | None
    yarn_ext_factor: float | None
    yarn_attn_factor: float | None
    yarn_beta_slow: float | None
    yarn_beta_fast: float | None

    rpc: _Texts | None
    local: bool | None
    worker_wait: float | None
    devices: _Texts | None
    tensor_split: Iterable[float] | None
    layers: Mapping[str, int] | Sequence[tuple[str, int]] | None
    memory: Mapping[str, int | str] | Sequence[tuple[str, int | str]] | None
    gpu_layers: int | None
    split_mode: str | None
    main_gpu: int | str | None
    tensor_overrides: Mapping[str, str] | Sequence[tuple[str, str]] | None
    cpu_experts: bool | int | None
    repack: bool | None
    moe_cache_mib: int | None

    load_mode: str | None
    metadata_overrides: Mapping[str, int | float | str] | Sequence[tuple[str, int | float | str]] | None
    lora: _PathName | Iterable[_PathName] | None
    mmproj: _PathName | bool | None
    pooling: str | None
    chat_template_file: _PathName | None
    system: str | None

    spec: bool | str | None
    draft_tokens: int | None
    draft_model: _PathName | None
    draft_context: int | None
    idle_empty: float | None
    idle_unload: float | None


class SamplingDefaults(TypedDict, total=False):
    """Are the sampling settings that may have a default, which docs/sampling.md describes."""

    max_tokens: int | None
    stop: _Texts | None
    ignore_eos: bool | None
    seed: int | None
    cache_prompt: bool | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | Sequence[tuple[int, float]] | None
    repetition_penalty: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    frequency_penalty: float | None
    presence_penalty: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: _Texts | None
    top_n_sigma: float | None
    top_k: int | None
    typical_p: float | None
    top_p: float | None
    min_p: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    temperature: float | None


class _FormatKeywords(TypedDict, total=False):
    regex: str | None
    grammar: str | None


class CompletionKeywords(SamplingDefaults, _FormatKeywords, total=False):
    """Are those of any request for text."""

    n: int | None
    logprobs: bool | None
    top_logprobs: int | None
    prompt_logprobs: bool | None
    logits_processors: Iterable[Callable[[Any, Any], Any]] | None


class PromptKeywords(TemplateKeywords, _FormatKeywords, total=False):
    """Shape a chat's prompt."""

    tools: Iterable[Callable[..., object] | Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | Callable[..., object] | None
    parallel_tool_calls: bool | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None


class ChatKeywords(CompletionKeywords, PromptKeywords, total=False):
    """Are those of a chat."""
