"""Turns the laps of the contests into a Markdown table and a plot."""

import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.comparison import median_with_range
from benchmarks.contests import BINDINGS, DEFAULTS, HAND_SET, OURS

Results = Mapping[str, Mapping[str, list[dict[str, Any]]]]  # stored laps, by contest and then by server

_COLOURS = {DEFAULTS: "#1f77b4", HAND_SET: "#ff7f0e", BINDINGS: "#7f7f7f"}
_RIVALS = tuple(_COLOURS)
_RIVAL_SPACING = 0.22  # in rows of the plot
_TICKS = (0.5, 0.7, 1, 1.5, 2, 3, 4, 6)

HEADING = f"| Workload | Laps | llmrun, tokens/s | {' | '.join(_RIVALS)} |\n{'|---' * (3 + len(_RIVALS))}|"


def table_rows(results: Results) -> Iterator[str]:
    """Yields the rows that go under HEADING."""
    for title, speeds in _speeds(results):
        cells = (median_with_range(_ratios(speeds, rival)) if rival in speeds else "" for rival in _RIVALS)
        yield f"| {title} | {len(speeds[OURS])} | {statistics.median(speeds[OURS]):.1f} | {' | '.join(cells)} |"


def plot(results: Results, path: Path) -> None:
    """Draws each ratio's median as a dot and its range as a line, in the format that the path's suffix names."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = dict(_speeds(results))
    figure = Figure(figsize=(8, 1.3 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for index, (rival, colour) in enumerate(_COLOURS.items()):
        offset = _RIVAL_SPACING * (index - 1)
        heights = [row + offset for row, speeds in enumerate(rows.values()) if rival in speeds]
        ratios = [_ratios(speeds, rival) for speeds in rows.values() if rival in speeds]
        axes.hlines(heights, [min(each) for each in ratios], [max(each) for each in ratios], colors=colour)
        axes.scatter([statistics.median(each) for each in ratios], heights, color=colour, label=rival, zorder=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    left, right = axes.get_xlim()
    ticks = [each for each in _TICKS if left <= each <= right]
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
    """Yields each row's title, and each server's tokens a second in each lap."""
    for name, by_server in results.items():
        overall = {
            server: [lap["output_tokens"] / lap["seconds"] for lap in laps] for server, laps in by_server.items()
        }
        yield name, overall
        # In a code edit, reading the prompt takes as long as writing a well-drafted reply.
        if "edit" in name.lower():
            writing = {server: [1 / lap["per_token_s"] for lap in laps] for server, laps in by_server.items()}
            yield f"{name}, writing alone", writing


def _ratios(speeds: Mapping[str, list[float]], rival: str) -> list[float]:
    return [ours / theirs for ours, theirs in zip(speeds[OURS], speeds[rival], strict=True)]
