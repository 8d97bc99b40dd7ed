"""Draws the lines of `linrec bench --json` as bars: each case's time over its floor.

Each device gets a panel, and a case that was run several times its median.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Iterable

import matplotlib
from matplotlib.figure import Figure

COLOURS = {"forward": "#1f6fb2", "train": "#e08a1e"}

Panel = dict[tuple[str, str], list[float]]  # the runs of each case and pass


def read_panels(lines: Iterable[str]) -> dict[str, Panel]:
    panels: dict[str, Panel] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            device = f"{row['backend']}: {row['device']}"
            name = f"{row['case']} {row.get('change', '')}".strip()
            panel = panels.setdefault(device, {})
            panel.setdefault((name, row["pass"]), []).append(row["us"] / row["floor_us"])
        except (ValueError, KeyError, TypeError, ZeroDivisionError) as fault:
            raise ValueError(
                f"line {number} is not from `linrec bench --json`: {fault!r}"
            ) from None
    if not panels:
        raise ValueError("there are no results to draw")
    return panels


def draw(panels: dict[str, Panel]) -> Figure:
    heights = [len(panel) + 4 for panel in panels.values()]
    figure = Figure(figsize=(7, 0.2 * sum(heights) + 0.4), layout="constrained")
    grid = figure.add_gridspec(len(panels), height_ratios=heights)
    for place, (device, panel) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[place])
        bars = axes.barh(
            [name if which == "forward" else f"{name}, {which}" for name, which in panel],
            [statistics.median(runs) for runs in panel.values()],
            color=[COLOURS.get(which, "grey") for _, which in panel],
        )
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=device, xlabel="Time over the forward floor")
        axes.margins(x=0.08, y=0.01)
        axes.invert_yaxis()
    return figure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", help="a file of JSON lines")
    parser.add_argument("chart", help="the file to write: .svg, .png or .pdf")
    options = parser.parse_args()
    try:
        with open(options.results, encoding="utf-8-sig") as lines:
            figure = draw(read_panels(lines))
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "linrec"}):
            figure.savefig(options.chart)
    except (OSError, ValueError) as fault:
        print(f"{parser.prog}: {fault}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
