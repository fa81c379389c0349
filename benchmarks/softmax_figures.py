"""The tables and the chart of docs/softmax.md, from the archive of a full sweep.

pip install matplotlib && python benchmarks/softmax_figures.py ARCHIVE docs/softmax.svg
"""

from __future__ import annotations

import argparse
import json
import tarfile
from typing import Any

import matplotlib.pyplot as plt

Row = dict[str, Any]

NAMES = ("eager", "cudnn", "compile", "stages", "graph", "grid", "row")
DTYPES = ("float32", "bfloat16")
#: `graph` would hide `stages`.
COLOURS = {
    "row": "#0072b2",
    "compile": "#d55e00",
    "stages": "#009e73",
    "grid": "#cc79a7",
    "cudnn": "#e69f00",
    "eager": "#777777",
}


def cases_of(archive: str, phase: str) -> list[Row]:
    with tarfile.open(archive) as tar:
        names = [n for n in tar.getnames() if f"/phases/{phase}/" in n and n.endswith("/out/metrics.json")]
        stream = tar.extractfile(max(names))
        assert stream
        rows: list[Row] = json.load(stream)["cases"]
    return sorted(rows, key=lambda row: (DTYPES.index(row["case"]["dtype"]), row["case"]["cols"]))


def table(rows: list[Row], digits: int) -> str:
    lines = [
        ["dtype", "Columns", *NAMES, "row, of limit", "row against compile"],
        ["---", *["--:"] * 9, "---"],
    ]
    for row in rows:
        results, versus = row["results"], row["results"]["row"]["versus"]["compile"]
        times = [f"{results[name]['median_us']:,.{digits}f}" for name in NAMES]
        summary = [f"{results['row']['of_limit']:.1%}", f"{versus['speedup']:.2f}× {versus['verdict']}"]
        lines.append([row["case"]["dtype"], f"{row['case']['cols']:,}", *times, *summary])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows: list[Row], path: str) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "softmax", "font.size": 9})
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for dtype, panel in zip(DTYPES, panels, strict=True):
        own = [row for row in rows if row["case"]["dtype"] == dtype]
        cols = [row["case"]["cols"] for row in own]
        for name, colour in COLOURS.items():
            shares = [100 * row["results"][name]["of_limit"] for row in own]
            panel.plot(
                cols, shares, "o-", color=colour, markersize=3, label=name, zorder=3 if name == "row" else 2
            )
        panel.set_xscale("log", base=2)
        panel.set_xticks([2**n for n in range(8, 19, 2)], ["256", "1K", "4K", "16K", "64K", "256K"])
        panel.set(title=dtype, xlabel="Columns", ylim=(0, 105))
        panel.grid(axis="y", color="#e4e4e4")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("% of the measured copy limit")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive")
    parser.add_argument("chart", help="the image to write")
    arguments = parser.parse_args()
    large = cases_of(arguments.archive, "bench")
    print(table(large, 0), table(cases_of(arguments.archive, "latency"), 2), sep="\n\n")
    chart(large, arguments.chart)


if __name__ == "__main__":
    main()
