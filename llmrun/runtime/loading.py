"""`llmrun.load`."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from llmrun.chat.template import ChatTemplate
from llmrun.errors import ArgumentError
from llmrun.options import load_options
from llmrun.params import ModelParams
from llmrun.plans import Plan
from llmrun.rpc import probe
from llmrun.runtime.model import Model
from llmrun.runtime.planning import Loads
from llmrun.runtime.supervisor import Supervisor
from llmrun.sampling import Sampling
from llmrun.store.catalogue import catalogue
from llmrun.store.header import Header
from llmrun.store.obtain import obtain
from llmrun.store.references import short_name

_RECOMMENDED = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def load(
    model: str | os.PathLike[str] | Plan | None = None, *, params: ModelParams | None = None, **options: Any
) -> Model:
    """Fetches the model if need be, and starts an engine for it. With no model, it is the catalogue's default.

    The options are `context`, `threads`, `parallel`, `batch_size`, `ubatch_size`, `flash_attention`, `cache_type_k`,
    `cache_type_v`, `memory`, `lora`, `chat_template_file`, and each field of ModelParams. A Plan brings its own.
    """
    with loading(model, params, options) as (loaded, supervisor):
        supervisor.wait_ready()
    return loaded


@contextlib.contextmanager
def loading(
    model: str | os.PathLike[str] | Plan | None, params: ModelParams | None, keywords: dict[str, Any]
) -> Iterator[tuple[Model, Supervisor]]:
    """A model whose engine is still loading; requests wait for it. It is closed if the block raises."""
    reference: str | os.PathLike[str] | None
    if isinstance(model, Plan):
        if params or keywords:
            raise ArgumentError("A Plan already holds every option. Give the options to llmrun.plan instead.")
        options, reference = model.recipe.options, model.recipe.model
    else:
        options, reference = load_options(params, keywords), model
    reference = catalogue().default if reference is None else reference
    name = short_name(reference)
    probe(options.params.rpc)  # planning probes too, but a download would come first
    loads = Loads(obtain(reference), options, model if isinstance(model, Plan) else None)
    header = loads.header
    if options.chat_template_file:
        template = ChatTemplate.from_file(options.chat_template_file, header.special_tokens)
    else:
        template = ChatTemplate(header.metadata.get("tokenizer.chat_template"), header.special_tokens)

    supervisor = Supervisor(loads.first(), loads.after)
    try:
        yield Model(name, supervisor, template, _recommended_sampling(header)), supervisor
    except BaseException:
        supervisor.close()
        raise


def _recommended_sampling(header: Header) -> Sampling:
    sampling = Sampling()
    for name, key in _RECOMMENDED.items():
        with contextlib.suppress(ArgumentError):  # a publisher's slip shouldn't make the model unusable
            sampling = sampling.updated({name: header.metadata.get(f"general.sampling.{key}")})
    return sampling
