"""Repeats two rows of the pipeline benchmark on fewer workers, and plots speed against the number of workers."""

import statistics
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from benchmarks.contests import OURS
from benchmarks.pipeline import HAND_TUNED, Result, speeds
from benchmarks.pipeline_rows import ROWS

_PANELS = {"prompt": "Prompt tokens read a second", "users": "Tokens written a second, by all users"}
_WORKER_COUNTS = (1, 2, 4)
_COLOURS = {OURS: "#1f77b4", HAND_TUNED: "#ff7f0e"}
_LABEL_OFFSETS = {OURS: 7, HAND_TUNED: -14}  # in points
_CAPTION = (
    "Real: the servers, the model (SmolLM2-135M), the RPC traffic and the results.\n"
    "Emulated, on one machine: the devices' speed, and the links ({link}).\n"
    "A dot is the median of the laps, and a bar their range."
)


def _name(panel: str, worker_count: int) -> str:
    """Returns the name of a point's row. On all the workers, that is the pipeline benchmark's own row."""
    return panel if worker_count == ROWS[panel].worker_count else f"{panel}-{worker_count}"


POINTS = {
    _name(panel, count): replace(ROWS[panel], worker_count=count) for panel in _PANELS for count in _WORKER_COUNTS
}


def plot(results: Mapping[str, Result], path: Path) -> None:
    """Draws the results of all POINTS, in the format that the path's suffix names."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4.4), layout="constrained")
    for axes, (panel, unit) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
        row = ROWS[panel]
        for server, colour in _COLOURS.items():
            laps = [speeds(row, results[_name(panel, count)], server) for count in _WORKER_COUNTS]
            medians = [statistics.median(each) for each in laps]
            axes.plot(_WORKER_COUNTS, medians, "o-", color=colour, label=server)
            axes.vlines(_WORKER_COUNTS, [min(each) for each in laps], [max(each) for each in laps], colors=colour)
            for point in zip(_WORKER_COUNTS, medians, strict=True):
                offset = (0, _LABEL_OFFSETS[server])
                axes.annotate(f"{point[1]:.3g}", point, offset, textcoords="offset points", ha="center", color=colour)
        axes.set_title(f"{row.title}, on workers\n{row.pace}", fontsize="medium")
        axes.set(xlabel="Workers", ylabel=unit, xticks=_WORKER_COUNTS)
        axes.margins(x=0.1)
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.grid(axis="y", color="#e5e5e5")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    figure.supxlabel(_CAPTION.format(link=row.link), fontsize="small")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
