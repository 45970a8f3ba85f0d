"""Draws a Plan for `llmrun plan`: a bar of memory for each device, and the predicted speeds."""

import itertools
import shlex
import sys
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from llmrun.cli.output import table_lines
from llmrun.config.units import duration, size
from llmrun.system.terminal import printable
from llmrun.types.plans import DevicePlan, Plan, Predicted, Quant, drafter_noun

_BAR_WIDTH = 32


class _Segment(NamedTuple):
    """One part of a device's bar. Each has a mark of its own, so that the parts differ without colour too."""

    name: str
    colour: str
    unicode_mark: str
    ascii_mark: str


_SEGMENTS = (
    _Segment("weights", "blue", "█", "#"),
    _Segment("KV", "green", "▓", "="),
    _Segment("compute", "yellow", "▒", "+"),
    _Segment("projector", "magenta", "░", "o"),
    _Segment("free", "dim", "·", "."),
)


def show(plan: Plan) -> None:
    """Prints the plan to standard output."""
    console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
    ascii_only = not (sys.stdout.encoding or "").lower().startswith("utf")
    for line in _lines(plan, ascii_only):
        console.print(line if isinstance(line, Text) else printable(line))


def _lines(plan: Plan, ascii_only: bool) -> Iterator[Text | str]:
    experts = f", the experts of the first {plan.cpu_experts} blocks in RAM" if plan.cpu_experts else ""
    sequences = f"{_counted(plan.parallel, 'slot')} and {_counted(plan.spare_sequences, 'spare sequence')}"
    yield f"Context {plan.context}, ubatch {plan.ubatch_size}, {sequences}{experts}"
    for device in plan.devices:
        yield ""
        title = str(device)
        if device.name == plan.draft_device:
            title += f", with the {drafter_noun(plan)}"
        if device.name == plan.projector_device:
            title += f", with the projector {plan.projector}"
        yield Text(printable(title), "bold")
        yield from _bar(device, ascii_only)
    if plan.unused:
        yield ""
        yield from (f"Left out: {each.name} {each.reason}." for each in plan.unused)
    if plan.predicted:
        yield ""
        yield from _speeds(plan.predicted)
    if plan.quants:
        yield ""
        yield from table_lines(("QUANT", "FILE", "FITS", "CONTEXT", "TOKENS/S"), map(_quant_row, plan.quants))
    if plan.notes:
        yield ""
        yield from plan.notes
    if plan.llama_server_flags:
        yield ""
        yield f"For llama-server: {shlex.join(plan.llama_server_flags)}"


def _bar(device: DevicePlan, ascii_only: bool) -> Iterator[Text]:
    """Yields the bar and its legend."""
    free_bytes = max(0, device.budget_bytes - device.used_bytes)
    amounts = (device.weights_bytes, device.kv_bytes, device.compute_bytes, device.projector_bytes, free_bytes)
    # Rounding the edges, and not each width, keeps every bar equally long.
    edges = (round(_BAR_WIDTH * each / max(1, sum(amounts))) for each in itertools.accumulate(amounts, initial=0))
    bar = Text("  ")
    legend = Text()
    for segment, amount, (start, end) in zip(_SEGMENTS, amounts, itertools.pairwise(edges), strict=True):
        if segment.name == "projector" and not amount:
            continue
        mark = segment.ascii_mark if ascii_only else segment.unicode_mark
        bar.append(mark * (end - start), segment.colour)
        legend.append(f"  {mark}", segment.colour)
        legend.append(f" {segment.name} {size(amount)}")
    yield bar.append(f"  {size(device.used_bytes)} of {size(device.budget_bytes)}")
    yield legend


def _speeds(predicted: Predicted) -> Iterator[str]:
    yield (
        f"Predicted: writes {_rate(predicted.decode_tokens_per_s)} tokens/s, and reads "
        f"{_rate(predicted.prefill_tokens_per_s)} tokens/s."
    )
    if turn := predicted.turn:
        yield (
            f"After a prompt of {turn.prompt_tokens} tokens: the first token in {duration(turn.first_token_s)}, then "
            f"{_rate(turn.decode_tokens_per_s)} tokens/s."
        )


def _quant_row(quant: Quant) -> tuple[str, ...]:
    fit = ("yes", str(quant.context), _rate(quant.decode_tokens_per_s or 0)) if quant.fits else ("no", "", "")
    return (quant.name, size(quant.file_bytes), *fit)


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _rate(tokens_per_s: float) -> str:
    if tokens_per_s >= 100:
        return f"{tokens_per_s:.0f}"
    if tokens_per_s >= 1:
        return f"{tokens_per_s:.1f}"
    return f"{tokens_per_s:.2f}"
