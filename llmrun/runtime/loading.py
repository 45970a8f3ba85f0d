"""`llmrun.load`."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from llmrun.chat.template import ChatTemplate
from llmrun.engine.protocol import Load
from llmrun.errors import ArgumentError, ModelError
from llmrun.options import load_options
from llmrun.params import EXPERT_TENSORS, ModelParams
from llmrun.rpc import probe
from llmrun.runtime.model import Model
from llmrun.runtime.supervisor import Supervisor
from llmrun.sampling import Sampling
from llmrun.store.catalogue import catalogue
from llmrun.store.header import Header, read_header
from llmrun.store.obtain import obtain
from llmrun.store.references import short_name

_RECOMMENDED = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def load(model: str | os.PathLike[str] | None = None, *, params: ModelParams | None = None, **options: Any) -> Model:
    """Fetches the model if need be, and starts an engine for it. With no model, it is the catalogue's default.

    The options are `context`, `threads`, `parallel`, `batch_size`, `ubatch_size`, `flash_attention`, `cache_type_k`,
    `cache_type_v`, `lora`, `chat_template_file`, and each field of ModelParams.
    """
    with loading(model, params, options) as (loaded, supervisor):
        supervisor.wait_ready()
    return loaded


@contextlib.contextmanager
def loading(
    model: str | os.PathLike[str] | None, params: ModelParams | None, keywords: dict[str, Any]
) -> Iterator[tuple[Model, Supervisor]]:
    """A model whose engine is still loading; requests wait for it. It is closed if the block raises."""
    options = load_options(params, keywords)
    reference = catalogue().default if model is None else model
    name = short_name(reference)
    probe(options.params.rpc)  # the engine probes too, but a download would come first
    header = read_header(obtain(reference))
    _check_against_model(options.params, header)
    if options.chat_template_file:
        template = ChatTemplate.from_file(options.chat_template_file, header.special_tokens)
    else:
        template = ChatTemplate(header.metadata.get("tokenizer.chat_template"), header.special_tokens)

    supervisor = Supervisor(Load(header.path, options))
    try:
        yield Model(name, supervisor, template, _recommended_sampling(header)), supervisor
    except BaseException:
        supervisor.close()
        raise


def _check_against_model(params: ModelParams, header: Header) -> None:
    blocks = header.of_architecture("block_count")
    if header.metadata.get("general.type") in ("adapter", "mmproj", "imatrix") or not header.tensor_names:
        kind = header.metadata.get("general.type", "file") if header.tensor_names else "vocabulary"
        raise ModelError(f"{header.path} is a GGUF {kind}, not a model. Give the model itself; adapters go in --lora.")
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


def _recommended_sampling(header: Header) -> Sampling:
    sampling = Sampling()
    for name, key in _RECOMMENDED.items():
        with contextlib.suppress(ArgumentError):  # a publisher's slip shouldn't make the model unusable
            sampling = sampling.updated({name: header.metadata.get(f"general.sampling.{key}")})
    return sampling
