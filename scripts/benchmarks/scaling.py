"""Repeats two rows of the pipeline benchmark on fewer workers, and plots speed against the number of workers."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.contests import OURS
from benchmarks.pipeline import EVEN_SPLIT, HAND_TUNED, Result, speeds
from benchmarks.pipeline_rows import ROWS, Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANELS = {"prompt": "Prompt tokens read a second", "users": "Tokens written a second, by all users"}
_WORKER_COUNTS = (1, 2, 4)
_STYLES = {OURS: ("#1f77b4", "o-"), HAND_TUNED: ("#ff7f0e", "o-"), EVEN_SPLIT: ("#ff7f0e", ".--")}
_CAPTION = (
    "Real: the servers, the model (SmolLM2-135M), the RPC traffic and the results.\n"
    "Emulated, on one machine: the devices' speed, and the links ({link}).\n"
    "Hand-tuned, llama-server leaves two of four workers one block each.\n"
    "A dot is the median of the laps, and a bar their range."
)


def _name(panel: str, worker_count: int) -> str:
    """Returns the name of a point's row. On all the workers, that is the pipeline benchmark's own row."""
    return panel if worker_count == ROWS[panel].worker_count else f"{panel}-{worker_count}"


def _on_workers(row: Row, count: int) -> Row:
    """Returns the row on that many workers. On one or two, llama-server's best split is the even one."""
    return row if count == row.worker_count else replace(row, worker_count=count, hand_tuned_split=None)


POINTS = {_name(panel, count): _on_workers(ROWS[panel], count) for panel in _PANELS for count in _WORKER_COUNTS}


def plot(results: Mapping[str, Result], path: Path) -> None:
    """Draws the results of all POINTS, in the format that the path's suffix names."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4.4), layout="constrained")
    for axes, (panel, unit) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
        row = ROWS[panel]
        _draw_lines(axes, row, [results[_name(panel, count)] for count in _WORKER_COUNTS])
        axes.set_title(f"{row.title}, on workers\n{row.pace}", fontsize=9)
        axes.set(xlabel="Workers", ylabel=unit, xticks=_WORKER_COUNTS)
        axes.margins(x=0.18)
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.grid(axis="y", color="#e5e5e5")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(_STYLES), frameon=False)
    figure.supxlabel(_CAPTION.format(link=row.link), fontsize="small")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def _draw_lines(axes: "Axes", row: Row, points: Sequence[Result]) -> None:
    """Draws each server's speeds, and writes their figures at the right end."""
    for server, (colour, style) in _STYLES.items():
        # Where llama-server didn't run with an even split as well, its best split is the even one.
        laps = [speeds(row, each, server if server in each["laps"] else HAND_TUNED) for each in points]
        medians = [statistics.median(each) for each in laps]
        axes.plot(_WORKER_COUNTS, medians, style, color=colour, label=server)
        axes.vlines(_WORKER_COUNTS, [min(each) for each in laps], [max(each) for each in laps], colors=colour)
        end = (_WORKER_COUNTS[-1], medians[-1])
        axes.annotate(f"{medians[-1]:.3g}", end, (7, 0), textcoords="offset points", va="center", color=colour)
