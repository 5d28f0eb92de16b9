"""Run the benchmarks, or those that are named, and write the manual's tables and plot.

FACET_DASK_DATA=... python pipelines/benchmarks/run.py [SECTION...]
"""

import sys
from pathlib import Path

TABLES = Path(__file__).parents[2] / "docs/benchmarks"


def write_table(name, rows):
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    text = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    (TABLES / f"{name}.md").write_text(text, encoding="utf-8")


def plot_headline(rows):
    from matplotlib.figure import Figure

    figure = Figure((7, 3.8), layout="constrained")
    ax = figure.subplots()
    series = {
        "scanpy (s)": ("scanpy's Dask PCA", "#999999"),
        "Defaults (s)": ("facet-dask", "#0072B2"),
    }
    for shift, (column, (label, colour)) in zip((-0.2, 0.2), series.items(), strict=True):
        places = [number + shift for number in range(len(rows))]
        bars = ax.barh(
            places, [float(row[column]) for row in rows], 0.38, label=label, color=colour
        )
    ax.bar_label(
        bars, [f"{row['Speed-up, defaults']} faster" for row in rows], padding=4, fontsize=9
    )
    ax.set_yticks(range(len(rows)), [row["Cells × genes"] for row in rows])
    ax.set(
        xlabel="Seconds from counts on disk to scores",
        ylabel="Cells × genes",
        ylim=(len(rows) - 0.5, -0.5),
    )
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    figure.savefig(TABLES / "headline.png", dpi=130)


if __name__ == "__main__":
    from sections import SECTIONS

    TABLES.mkdir(exist_ok=True)
    for name in sys.argv[1:] or SECTIONS:
        rows = []
        for row in SECTIONS[name]():
            print(name, *row.values(), sep=" | ", flush=True)
            rows.append(row)
        write_table(name, rows)
        if name == "headline":
            plot_headline(rows)
