"""Defines what the child process that makes a plan is told."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from llmrun.config.heads import Head
from llmrun.config.load_options import LoadOptions
from llmrun.config.projector import Projector
from llmrun.config.sequences import Sequences
from llmrun.store.gguf_header import Header
from llmrun.types.workers import Worker


@dataclass(frozen=True)
class PlanJob:
    """Holds all that the planning child is told. The mappings of bytes are by device name."""

    header: Header
    options: LoadOptions
    workers: tuple[Worker, ...]
    draft: Header | None
    silent: tuple[str, ...] = ()  # workers that can't be asked now, and are known from the profile cache
    is_final: bool = False  # the options are an earlier plan's, so only their memory is checked
    output: str | None = None  # that earlier plan's device for the output layer
    sequences: Sequences | None = None  # that earlier plan's, or without `is_final` the most to choose
    predict: bool = False  # time the devices even where the placement needs no timing
    afresh: bool = False  # time the devices even if their figures are cached
    learned: dict[str, int] = field(default_factory=dict)  # caps from loads that ran out of memory
    held: Mapping[str, int] = field(default_factory=dict)  # by a pool's other models; it counts against the caps
    freeable: Mapping[str, int] = field(default_factory=dict)  # to be counted as free on all but plain workers
    quant_bytes: dict[str, int] = field(default_factory=dict)  # the sizes of a repository's quants, by quant name
    head: Head | None = None  # in place of a `draft`
    projector: Projector | None = None

    @property
    def has_found_drafter(self) -> bool:
        """Tells whether it has a drafter that the user didn't name, and that may so be left out."""
        return bool(self.head or self.draft) and not self.options.named_draft

    @property
    def drafter_name(self) -> str:
        """Returns words that can begin a sentence."""
        return self.draft.path.name if self.draft else f"The {self.head}"

    def without_drafter(self) -> "PlanJob":
        return replace(self, draft=None, head=None)
