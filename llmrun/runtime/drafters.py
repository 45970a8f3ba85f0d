"""Reads the drafter of a load: the head or model that `-md` names, or else the one that is found on disk."""

from pathlib import Path
from typing import NamedTuple

from llmrun.config.heads import Head
from llmrun.config.load_options import LoadOptions
from llmrun.config.model_params import ModelParams
from llmrun.errors import ModelError
from llmrun.runtime.header_checks import checked_header
from llmrun.store.draft_models import find_draft_model, vocabulary_mismatch
from llmrun.store.gguf_header import Header, read_header
from llmrun.store.gguf_kinds import head_kind
from llmrun.store.heads import find_head, head_of


class Drafter(NamedTuple):
    """A draft model or a head, or neither. The planner may leave out one that the user didn't name."""

    model: Header | None = None
    head: Head | None = None

    @property
    def path(self) -> Path | None:
        """Returns its first file, unless it has none of its own."""
        if self.model:
            return self.model.path
        return self.head.path if self.head else None


def drafter_of(target: Header, named: Path | None, options: LoadOptions) -> Drafter:
    """Raises ModelError if the named file can't draft for the target."""
    if named:
        return _named_drafter(named, target)
    if options.draft_model or target.pooling or not options.speculates:
        return Drafter()
    if head := find_head(target):
        return Drafter(head=head)
    return Drafter(model=find_draft_model(target, options.model_folders))


def _named_drafter(path: Path, target: Header) -> Drafter:
    header = read_header(path)
    if head_kind(header):
        return Drafter(head=head_of(header, target))
    header = checked_header(path, LoadOptions(ModelParams()))
    if mismatch := vocabulary_mismatch(header, target):
        raise ModelError(
            f"{path.name} can't draft for {target.path.name}: {mismatch}. "
            "Take a draft model of the same family, or leave out -md."
        )
    return Drafter(model=header)
