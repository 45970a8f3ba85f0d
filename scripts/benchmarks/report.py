"""The full race's table and plot."""

import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.contests import BINDINGS, DEFAULTS, HAND_SET, OURS

Results = Mapping[str, Mapping[str, list[dict[str, Any]]]]  # by contest and server, the laps

_RIVALS = {DEFAULTS: "#1f77b4", HAND_SET: "#ff7f0e", BINDINGS: "#7f7f7f"}
HEADING = f"| Workload | Laps | llmrun, tokens/s | {' | '.join(_RIVALS)} |\n{'|---' * (3 + len(_RIVALS))}|"


def table_rows(results: Results) -> Iterator[str]:
    for title, speeds in _speeds(results):
        cells = (_cell(_ratios(speeds, rival)) if rival in speeds else "" for rival in _RIVALS)
        yield f"| {title} | {len(speeds[OURS])} | {statistics.median(speeds[OURS]):.1f} | {' | '.join(cells)} |"


def plot(results: Results, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = dict(_speeds(results))
    figure = Figure(figsize=(8, 1.3 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for offset, (rival, colour) in enumerate(_RIVALS.items()):
        ratios = {
            at + 0.22 * (offset - 1): _ratios(each, rival) for at, each in enumerate(rows.values()) if rival in each
        }
        axes.hlines(list(ratios), list(map(min, ratios.values())), list(map(max, ratios.values())), colors=colour)
        axes.scatter(list(map(statistics.median, ratios.values())), list(ratios), color=colour, label=rival, zorder=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [each for each in (0.5, 0.7, 1, 1.5, 2, 3, 4, 6) if axes.get_xlim()[0] <= each <= axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{each:g}" for each in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.grid(axis="x", color="#e5e5e5")
    axes.set_xlabel("llmrun's speed over the other's: the median and the range of the laps")
    figure.legend(loc="outside upper center", ncols=len(_RIVALS), frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def _speeds(results: Results) -> Iterator[tuple[str, dict[str, list[float]]]]:
    for name, field in results.items():
        yield name, {each: [lap["output_tokens"] / lap["seconds"] for lap in laps] for each, laps in field.items()}
        if "edit" in name.lower():  # where reading the prompt takes as long as writing a well-drafted reply
            yield (
                f"{name}, writing alone",
                {each: [1 / lap["per_token_s"] for lap in laps] for each, laps in field.items()},
            )


def _ratios(speeds: Mapping[str, list[float]], rival: str) -> list[float]:
    return [ours / theirs for ours, theirs in zip(speeds[OURS], speeds[rival], strict=True)]


def _cell(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
