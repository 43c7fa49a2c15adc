"""Draws the first table of docs/performance.md as docs/speed.svg. Needs matplotlib."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"stock autocast": "#b9bec7", "castwise": "#1f6feb"}


def first_table() -> list[list[str]]:
    lines = (DOCS / "performance.md").read_text().splitlines()
    table = takewhile(bool, dropwhile(lambda line: not line.startswith("| Work"), lines))
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in table][2:]


def main() -> None:
    rows = first_table()
    ours = [float(row[2].rstrip("x")) for row in rows]
    stock = [speed / float(row[3].rstrip("x")) for speed, row in zip(ours, rows, strict=True)]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "castwise"})
    figure, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
    for shift, speeds, name in zip((-0.2, 0.2), (stock, ours), COLOURS, strict=True):
        places = [row + shift for row in range(len(rows))]
        bars = axes.barh(places, speeds, 0.38, color=COLOURS[name], label=name)
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, label="fp32", zorder=0)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set_xlabel("Speed in bf16, as a multiple of fp32's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
