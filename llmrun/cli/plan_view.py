"""Draws a Plan."""

import itertools
import shlex
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from llmrun.cli.output import table_lines
from llmrun.config.units import duration, size
from llmrun.system.terminal import printable
from llmrun.types.plans import DevicePlan, Plan, Predicted, Quant

_BAR_WIDTH = 32
# A name, a colour, and a mark each with and without Unicode, so that the parts differ without colour too.
_PARTS = (("weights", "blue", "█#"), ("KV", "green", "▓="), ("compute", "yellow", "▒+"), ("free", "dim", "·."))


def show(plan: Plan) -> None:
    console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
    plain = not (sys.stdout.encoding or "").lower().startswith("utf")
    for line in lines(plan, plain):
        console.print(line if isinstance(line, Text) else printable(line))


def lines(plan: Plan, plain: bool = False) -> Iterator[Text | str]:
    experts = f", the experts of the first {plan.cpu_experts} blocks in RAM" if plan.cpu_experts else ""
    yield f"Context {plan.context}, ubatch {plan.ubatch_size}{experts}"
    for device in plan.devices:
        yield ""
        yield Text(printable(str(device) + ", with the draft model" * (device.name == plan.draft_device)), "bold")
        yield from _bar(device, plain)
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


def _bar(device: DevicePlan, plain: bool) -> Iterator[Text]:
    free_bytes = max(0, device.budget_bytes - device.used_bytes)
    amounts = (device.weights_bytes, device.kv_bytes, device.compute_bytes, free_bytes)
    edges = (round(_BAR_WIDTH * each / max(1, sum(amounts))) for each in itertools.accumulate(amounts, initial=0))
    bar, legend = Text("  "), Text()
    for (name, colour, marks), amount, (start, end) in zip(_PARTS, amounts, itertools.pairwise(edges), strict=True):
        bar.append(marks[plain] * (end - start), colour)
        legend.append(f"  {marks[plain]}", colour).append(f" {name} {size(amount)}")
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


def _rate(tokens_per_s: float) -> str:
    return f"{tokens_per_s:.{0 if tokens_per_s >= 100 else 1 if tokens_per_s >= 1 else 2}f}"
