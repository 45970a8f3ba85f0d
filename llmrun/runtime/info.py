"""Says what can be known of a model from its files, whether or not it is loaded."""

from dataclasses import astuple, dataclass
from pathlib import Path

from llmrun.config.context_params import LONGEST_CHOSEN_CONTEXT, RANK
from llmrun.config.model_settings import trained_context_of
from llmrun.config.sequences import most_sequences
from llmrun.engine.protocol import Ready
from llmrun.runtime.model_spec import ModelSpec
from llmrun.store.fim_tokens import has_fim_tokens
from llmrun.store.gguf_header import shard_paths


class _WithSpec:
    """Gives an Info a place for its spec outside its fields, so that `asdict` and `vars` give plain values."""

    __slots__ = ("_spec",)
    _spec: ModelSpec


@dataclass(frozen=True)
class Info(_WithSpec):
    """Describes a model as its files were when llmrun read them."""

    path: Path
    architecture: str
    file_bytes: int
    modified_at: float  # in seconds since 1970
    width: int  # of its vectors
    trained_context: int
    context: int  # of one request. Before the first load, it is the most that may be chosen.
    capabilities: tuple[str, ...]  # of "completion", "insert", "tools", "thinking", "vision", "embedding" and "rerank"
    chat_template: str
    parallel: int  # requests that run at once. Before the first load, it too is the most that may be chosen.

    def __reduce__(self) -> tuple[type["Info"], tuple[object, ...]]:
        """Leaves the spec out of a copy, since its template can't be pickled."""
        return Info, astuple(self)


def info_of(spec: ModelSpec, ready: Ready | None) -> Info:
    """Describes a model. `ready` is from its last load, if it has had one."""
    header = spec.header
    trained_context = trained_context_of(spec.load_options, header)
    stamps = [stamp for path in shard_paths(header.path) if (stamp := spec.stamps[path])]
    info = Info(
        path=header.path,
        architecture=str(header.metadata.get("general.architecture")),
        file_bytes=sum(stamp.size_bytes for stamp in stamps),
        modified_at=max((stamp.modified_at for stamp in stamps), default=0),
        width=int(header.of_architecture("embedding_length") or 0),
        trained_context=trained_context,
        context=ready.max_length if ready else _longest_context(spec.load_options.context, trained_context),
        capabilities=_capabilities(spec),
        chat_template=spec.analysis.template.source,
        parallel=ready.plan.parallel if ready else most_sequences(spec.load_options).parallel,
    )
    object.__setattr__(info, "_spec", spec)
    return info


def spec_of(info: Info) -> ModelSpec:
    """Returns the spec that an Info describes. It is for the server, and is not part of the public API."""
    return info._spec


def _longest_context(asked: int | None, trained: int) -> int:
    """Returns the most that a load may choose. A context of 0, asked or trained, sets no limit."""
    limits = (trained, LONGEST_CHOSEN_CONTEXT if asked is None else asked)
    return min((limit for limit in limits if limit), default=0)


def _capabilities(spec: ModelSpec) -> tuple[str, ...]:
    if spec.header.pooling:
        return ("rerank",) if spec.header.pooling == RANK else ("embedding",)
    capabilities = ["completion"]
    metadata = spec.header.metadata | dict(spec.options.params.metadata_overrides)
    if has_fim_tokens(metadata, spec.header.fim_texts, spec.header.vocabulary_size):
        capabilities.append("insert")
    if spec.analysis.template.source:
        capabilities.append("tools")
    if spec.analysis.reasoning:
        capabilities.append("thinking")
    if spec.vision.projector:
        capabilities.append("vision")
    return tuple(capabilities)
