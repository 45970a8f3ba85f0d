"""Reads a model's settings as a load's options leave them, and refuses the options that its kind rules out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from llmrun.config.load_options import MAX_CONTEXT_TOKENS, LoadOptions
from llmrun.config.model_params import EXPERT_TENSORS
from llmrun.config.rope import given_rope_options, scaled_context
from llmrun.errors import ArgumentError


class ModelHeader(Protocol):
    """Says what is read here of a GGUF's header. `store.gguf_header.Header` is the real one."""

    @property
    def metadata(self) -> Mapping[str, Any]: ...
    @property
    def tensor_names(self) -> Sequence[str]: ...


def settings_of(options: LoadOptions, header: ModelHeader) -> dict[str, Any]:
    """Returns the architecture's metadata with the user's overrides, under keys such as `context_length`."""
    metadata = {**header.metadata, **dict(options.params.metadata_overrides)}
    prefix = f"{metadata.get('general.architecture')}."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def trained_context_of(options: LoadOptions, header: ModelHeader) -> int:
    """Returns the most tokens that one request may have, whatever the memory. 0 sets no limit.

    That is the context that the model was trained for, as RoPE scaling stretches it. It is what `-c 0` asks for.
    """
    context = scaled_context(options, settings_of(options, header))
    if context and options.rope_freq_base:  # no rule says how far a new base reaches, so the user's context stands
        context = max(context, options.context or 0)
    return min(context, MAX_CONTEXT_TOKENS)


def check_options_suit(options: LoadOptions, header: ModelHeader) -> None:
    """Raises ArgumentError for RoPE options or an MoE cache on a model that has no use for them."""
    # llama.cpp aborts on a position past the end of the table.
    if "position_embd.weight" in header.tensor_names and (given := given_rope_options(options)):
        raise ArgumentError(
            f"This model has a table of positions, which can't be scaled. Leave out {', '.join(given)}."
        )
    if options.moe_cache_mib and not any(map(re.compile(EXPERT_TENSORS).search, header.tensor_names)):
        raise ArgumentError("This model has no experts to cache. Leave out moe_cache_mib (--moe-cache-mib).")
