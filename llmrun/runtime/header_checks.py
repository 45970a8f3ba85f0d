"""Reads the headers of a load's files, and refuses options that don't suit them."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from llmrun.config.load_options import POOLING_TYPES, LoadOptions
from llmrun.config.model_params import EXPERT_TENSORS
from llmrun.config.model_settings import check_options_suit, trained_context_of
from llmrun.errors import ArgumentError, ModelError
from llmrun.store.gguf_header import Header, read_header
from llmrun.store.gguf_kinds import why_no_model
from llmrun.store.ollama_layouts import ollama_layout

_TEXT_TOKENS = 2048  # to embed, by default

_log = logging.getLogger("llmrun")


def suited(options: LoadOptions, header: Header) -> LoadOptions:
    """Returns the options as this model needs them.

    An embedding or reranking model reads each text in one pass, so its context is at most its ubatch.
    """
    if not header.pooling:
        return options
    if options.named_draft or options.draft_tokens or options.chat_template_file:
        raise ArgumentError(f"{header.path.name} writes no text. Leave out the options for drafts and chat templates.")
    trained = trained_context_of(options, header) or _TEXT_TOKENS
    step = options.ubatch_size or options.batch_size
    if options.context is None:
        context = min(trained, step or _TEXT_TOKENS)
    elif options.context == 0:
        context = trained
    else:
        context = min(trained, options.context)
    if step and step < context:
        _log.warning("%s reads a text in one pass, so -b and -ub limit a text to %d tokens.", header.path.name, step)
        context = step
    return replace(options, context=context, batch_size=step or context, ubatch_size=step or context, spec="off")


def checked_header(path: Path, options: LoadOptions) -> Header:
    """Reads a model's header, and refuses a file that can't be run or a placement that doesn't suit it.

    The header lists the adapters' tensors too, since those go where their blocks go.
    """
    header = _with_pooling(read_header(path), options.pooling)
    params = options.params
    blocks = header.of_architecture("block_count")
    if reason := why_no_model(header):
        raise ModelError(f"{header.path} {reason}")
    if layout := ollama_layout(replace(header, metadata=header.metadata | dict(params.metadata_overrides))):
        if not layout.loads:
            raise ModelError(f"{header.path} {layout}")
        _log.warning("%s %s", header.path, layout)
    if params.layers and (placed := sum(count for _, count in params.layers)) != blocks:
        raise ArgumentError(
            f"layers {dict(params.layers)} places {placed} blocks, but the model has {blocks}. "
            f"Make them add up to {blocks}; CPU=N keeps some on this machine's processor."
        )
    # Where the output layer is tied to the embeddings, llama.cpp matches it by their name.
    for pattern, _ in params.tensor_overrides:
        if not any(map(re.compile(pattern).search, header.tensor_names)):
            raise ArgumentError(
                f"The tensor override {pattern!r} matches none of the model's tensors. Their names look like "
                f"{', '.join(header.tensor_names[:4])}. Correct it, or leave it out."
            )
    if params.cpu_experts and not any(map(re.compile(EXPERT_TENSORS).search, header.tensor_names)):
        raise ArgumentError("This model has no experts to keep on the CPU. Leave out cpu_experts (--cpu-moe).")
    check_options_suit(options, header)
    adapters = {name: size for each in options.lora for name, size in read_header(each).tensor_bytes.items()}
    return replace(header, tensor_bytes=adapters | header.tensor_bytes)


def _with_pooling(header: Header, pooling: str | None) -> Header:
    if pooling is None:
        return header
    if pooling == "rank" and not header.has_classifier:
        raise ArgumentError(f"{header.path.name} has no classifier, so it can't rank. Leave out pooling (--pooling).")
    key = f"{header.metadata.get('general.architecture')}.pooling_type"
    return replace(header, metadata=header.metadata | {key: POOLING_TYPES[pooling]})
