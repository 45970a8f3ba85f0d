"""Describes one version of a model: its files, and the header, template and defaults that were read from them."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from llmrun.chat.chat_request import ChatRequest
from llmrun.chat.prompt_builder import PreparedPrompt, build_chat_prompt
from llmrun.chat.template import ChatTemplate
from llmrun.chat.template_analysis import TemplateAnalysis
from llmrun.config.load_options import CHAT_DEFAULT_NAMES, LoadOptions
from llmrun.config.sampling_params import SamplingParams
from llmrun.config.sequences import Sequences
from llmrun.engine.protocol import WRITES_NO_TEXT
from llmrun.errors import ArgumentError
from llmrun.runtime.drafters import Drafter, drafter_of
from llmrun.runtime.gpu_layers import without_idle_gpu_layers
from llmrun.runtime.header_checks import checked_header, suited
from llmrun.runtime.projectors import projector_for
from llmrun.store.fetch import fetch_model
from llmrun.store.gguf_header import Header, shard_paths
from llmrun.store.projectors import Found
from llmrun.types.plans import Plan

# The sampling settings that a publisher can recommend, with their keys under `general.sampling` in the header.
_RECOMMENDED = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# The template for tools of the first Command R models has them call this in place of answering.
_ANSWERS_BY_A_CALL = "directly-answer"


class FileStamp(NamedTuple):
    """Tells a file from another that has taken its name, and from itself after a write."""

    device: int
    inode: int
    size_bytes: int
    modified_at: float  # in seconds since 1970


FileStamps = Mapping[Path, FileStamp | None]
"""The stamps of some files, with None for one that was missing."""


@dataclass(frozen=True)
class RequestDefaults:
    """Holds the options and settings of a preset that only fill in its requests, and so need no load of their own."""

    chat_options: Mapping[str, Any]  # the system prompt, and the options for the template
    settings: Mapping[str, object]  # for sampling

    @classmethod
    def of(cls, options: LoadOptions, settings: Mapping[str, object]) -> "RequestDefaults":
        return cls({name: getattr(options, name) for name in CHAT_DEFAULT_NAMES}, settings)

    def applied_to(self, spec: "ModelSpec") -> "ModelSpec":
        """Returns the spec as this preset's requests see it."""
        defaults = spec.defaults.updated(self.settings)
        return replace(spec, options=replace(spec.options, **self.chat_options), defaults=defaults)


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """Holds all that a reload replaces.

    An engine serves a spec only if its files are unchanged after the load.
    """

    reference: str | os.PathLike[str]
    options: LoadOptions  # as the user gave them
    load_options: LoadOptions  # as they suit this model
    settings: Mapping[str, object]  # a preset's sampling defaults, on top of the publisher's
    given_plan: Plan | None  # that the user gave to `load`
    stamps: FileStamps  # of the shards, a drafter that the user named, and the adapters
    header: Header
    drafter: Drafter
    vision: Found
    analysis: TemplateAnalysis
    tool_analysis: TemplateAnalysis | None  # of the GGUF's separate template for requests with tools
    defaults: SamplingParams
    most_sequences: Sequences | None = None  # those of the load that a reload replaces

    def chat_prompt(self, request: ChatRequest) -> PreparedPrompt:
        """Renders a chat request with this model's defaults. Raises ArgumentError or TemplateError if it can't."""
        if self.header.pooling:
            raise ArgumentError(WRITES_NO_TEXT)
        analysis = self.analysis
        if request.tools.shown and self.tool_analysis and self.tool_analysis.lists_tools:  # a broken one lists none
            analysis = self.tool_analysis
        if request.images and self.vision.projector:
            request = replace(request, messages=request.images.checked(request.messages))
        elif request.images:
            request = replace(request, messages=request.images.as_placeholders(request.messages, self.vision.why_none))
        return build_chat_prompt(analysis, request.with_default_system(self.options.system), self.options)

    def has_tokens_of(self, other: "ModelSpec") -> bool:
        """Says whether a token id means the same in both."""
        return self.header.vocabulary_digest == other.header.vocabulary_digest

    def sized_like(self, plan: Plan) -> "ModelSpec":
        """Returns a spec that loads with the plan's context and sequences. A reload with another model is not bound."""
        load_options = suited(replace(self.options, context=plan.context), self.header)
        return replace(self, load_options=load_options, most_sequences=plan.recipe.sequences)

    def read_again(self) -> "ModelSpec":
        """Returns the spec of the files that are at its paths now. It downloads nothing."""
        draft_path = self.drafter.path if self.options.named_draft else None
        return _read_spec(self.reference, self.header.path, draft_path, self.options, self.settings, None)


@dataclass(frozen=True)
class LoadHistory:
    """Holds what carries over from one load of a spec to the next."""

    has_planned: bool = False  # so it is known to fit when all its workers are there
    plan: Plan | None = None  # of the last load that succeeded
    context: int | None = None  # the longest yet. A program may rely on it, so later loads keep it.
    sequences: Sequences | None = None  # of the first load with every worker there. Later loads have no more.
    is_context_reduced: bool = False  # it was chosen while a worker was away, and may grow
    worker_limits: Mapping[str, int] = field(default_factory=dict)  # the highest of each paired worker, in bytes
    patience: float = 1  # times the usual deadlines for workers
    uses_tickets: bool = True  # whether several steps may be in flight, which ends if a ticket goes astray
    uses_found_drafter: bool = True  # which ends if an engine with one fails


def model_spec_of(
    reference: str | os.PathLike[str],
    options: LoadOptions,
    settings: Mapping[str, object],
    given_plan: Plan | None = None,
) -> ModelSpec:
    """Reads a model's files, which it fetches if need be, and refuses options that don't suit them."""
    options = without_idle_gpu_layers(options)
    path = fetch_model(reference, with_projector=options.mmproj is None)
    draft_path = fetch_model(options.named_draft, with_projector=False) if options.named_draft else None
    if os.path.exists(reference):  # noqa: PTH110
        reference = os.path.abspath(reference)  # noqa: PTH100 - it must outlive a change of the working folder
    return _read_spec(reference, path, draft_path, options, settings, given_plan)


def changed_file(stamps: FileStamps) -> Path | None:
    """Returns a file that has been replaced, written to or removed since it was stamped, if there is one."""
    return next((path for path, stamp in stamps.items() if stamp_of(path) != stamp), None)


def _read_spec(
    reference: str | os.PathLike[str],
    path: Path,
    draft_path: Path | None,
    options: LoadOptions,
    settings: Mapping[str, object],
    given_plan: Plan | None,
) -> ModelSpec:
    # The stamps come first, so that a file which is replaced while it is read counts as changed.
    files = [*shard_paths(path), *(shard_paths(draft_path) if draft_path else ()), *options.lora]
    stamps = {file: stamp_of(file) for file in files}
    header = checked_header(path, options)
    drafter = drafter_of(header, draft_path, options)
    vision = projector_for(header, options)
    load_options = suited(options, header)
    analyses = _analyses_of(header, options.chat_template_file)
    defaults = _recommended_sampling(header).updated(settings)
    return ModelSpec(
        reference, options, load_options, settings, given_plan, stamps, header, drafter, vision, *analyses, defaults
    )


def _analyses_of(header: Header, template_file: Path | None) -> tuple[TemplateAnalysis, TemplateAnalysis | None]:
    """Returns those of the usual template and of any for tools. As in llama-server, a file replaces both."""
    if template_file:
        return TemplateAnalysis(ChatTemplate.from_file(template_file, header.special_tokens)), None
    for_tools = ChatTemplate(header.metadata.get("tokenizer.chat_template.tool_use"), header.special_tokens)
    usual = ChatTemplate(header.metadata.get("tokenizer.chat_template") or for_tools.source, header.special_tokens)
    if not for_tools.source or _ANSWERS_BY_A_CALL in for_tools.source:
        return TemplateAnalysis(usual), None
    return TemplateAnalysis(usual), TemplateAnalysis(for_tools)


def stamp_of(path: Path) -> FileStamp | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return FileStamp(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime)


def _recommended_sampling(header: Header) -> SamplingParams:
    sampling = SamplingParams()
    for name, key in _RECOMMENDED.items():
        with contextlib.suppress(ArgumentError):  # a publisher's slip shouldn't make the model unusable
            sampling = sampling.updated({name: header.metadata.get(f"general.sampling.{key}")})
    return sampling
