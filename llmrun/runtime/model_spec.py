"""All that a reload replaces: a model's weights, its template and its defaults."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass

from llmrun.chat.template import ChatTemplate
from llmrun.chat.template_analysis import TemplateAnalysis
from llmrun.cluster.client.registry import WorkerRegistry
from llmrun.config.load_options import LoadOptions
from llmrun.config.sampling_params import SamplingParams
from llmrun.errors import ArgumentError
from llmrun.runtime.loading.loader import Loader
from llmrun.store.fetch import fetch_model
from llmrun.store.gguf_header import Header
from llmrun.types.plans import Plan

_RECOMMENDED = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


@dataclass(frozen=True, eq=False)
class ModelSpec:
    reference: str | os.PathLike[str]
    options: LoadOptions
    settings: Mapping[str, object]  # a preset's, on top of the publisher's
    loads: Loader
    analysis: TemplateAnalysis
    defaults: SamplingParams

    def has_tokens_of(self, other: "ModelSpec") -> bool:
        return self.loads.header.vocabulary_digest == other.loads.header.vocabulary_digest


def model_spec_of(
    reference: str | os.PathLike[str],
    options: LoadOptions,
    settings: Mapping[str, object],
    settled: Plan | None = None,
    registry: WorkerRegistry | None = None,
) -> ModelSpec:
    """Fetches the model if need be."""
    path, draft = fetch_model(reference), fetch_model(options.draft_model) if options.draft_model else None
    loads = Loader(path, draft, options, settled, registry)
    header = loads.header
    if options.chat_template_file:
        template = ChatTemplate.from_file(options.chat_template_file, header.special_tokens)
    else:
        template = ChatTemplate(header.metadata.get("tokenizer.chat_template"), header.special_tokens)
    # A relative path must outlive a change of the working folder.
    lasting = os.path.abspath(reference) if os.path.exists(reference) else reference  # noqa: PTH100, PTH110
    return ModelSpec(
        lasting, options, settings, loads, TemplateAnalysis(template), _recommended_sampling(header).updated(settings)
    )


def _recommended_sampling(header: Header) -> SamplingParams:
    sampling = SamplingParams()
    for name, key in _RECOMMENDED.items():
        with contextlib.suppress(ArgumentError):  # a publisher's slip shouldn't make the model unusable
            sampling = sampling.updated({name: header.metadata.get(f"general.sampling.{key}")})
    return sampling
