"""What can be said of a model from its file, loaded or not."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from llmrun.config.context_params import LONGEST_CHOSEN_CONTEXT, RANK
from llmrun.runtime.model_spec import ModelSpec
from llmrun.store.gguf_header import shard_names


@dataclass(frozen=True)
class Info:
    path: Path
    architecture: str
    file_bytes: int
    modified_at: float  # in seconds since 1970
    width: int  # of its vectors
    trained_context: int
    context: int  # of one request. Before the first load, it is the most that may be chosen.
    capabilities: tuple[str, ...]  # of "completion", "tools", "thinking", "embedding" and "rerank"
    chat_template: str


def info_of(model_spec: ModelSpec, context: int | None) -> Info:
    header, analysis = model_spec.loads.header, model_spec.analysis
    asked, trained = model_spec.loads.options.context, int(header.of_architecture("context_length") or 0)
    likely = min(filter(None, (trained, LONGEST_CHOSEN_CONTEXT if asked is None else asked)), default=0)
    if header.pooling:
        capabilities = ["rerank" if header.pooling == RANK else "embedding"]
    else:
        capabilities = [
            "completion",
            *["tools"] * bool(analysis.template.source),
            *["thinking"] * bool(analysis.reasoning),
        ]
    stats = []
    with contextlib.suppress(OSError):  # a loaded model's file may be gone
        stats = [header.path.with_name(each).stat() for each in shard_names(header.path.name)]
    return Info(
        header.path,
        str(header.metadata.get("general.architecture")),
        sum(each.st_size for each in stats),
        max((each.st_mtime for each in stats), default=0),
        int(header.of_architecture("embedding_length") or 0),
        trained,
        context or likely,
        tuple(capabilities),
        analysis.template.source,
    )
