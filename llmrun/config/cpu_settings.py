"""Groups the options that the planner may choose for one machine and placement, and that don't suit another."""

from dataclasses import replace
from typing import NamedTuple, Self

from llmrun.config.load_options import LoadOptions


class CpuSettings(NamedTuple):
    """Holds those options, as the user gave them or as they were chosen."""

    threads: int | None
    threads_batch: int | None
    flash_attention: str
    repack: bool | None
    load_mode: str

    @classmethod
    def of(cls, options: LoadOptions) -> Self:
        params = options.params
        return cls(options.threads, options.threads_batch, options.flash_attention, params.repack, params.load_mode)

    def applied_to(self, options: LoadOptions) -> LoadOptions:
        return replace(
            options,
            params=replace(options.params, repack=self.repack, load_mode=self.load_mode),
            threads=self.threads,
            threads_batch=self.threads_batch,
            flash_attention=self.flash_attention,
        )
