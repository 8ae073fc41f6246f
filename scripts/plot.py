"""Plots runs from their log.jsonl, and prints a table that compares them.

python scripts/plot.py run other_run --out curves.png --x seconds
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

PANELS = ("loss", "val_loss", "hellaswag", "lr", "grad_norm", "tokens_per_s")
Line = dict[str, float]


def read_run(run: Path) -> list[Line]:
    """The log's lines. A validation gets the time and token count of the step before it."""
    path = run / "log.jsonl" if run.is_dir() else run
    lines, clock = [], {"seconds": 0.0, "tokens": 0.0}
    try:
        for text in path.read_text().split("\n")[:-1]:  # a live run may be partway through its last line
            line = {key: value for key, value in json.loads(text).items() if value is not None}
            clock = {
                "seconds": line.get("seconds", clock["seconds"]),
                "tokens": clock["tokens"] + line.get("targets", 0),
            }
            lines.append(line | clock)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot read {path} ({error}): pass the --out folder of a run")
    return lines


def column(lines: list[Line], field: str) -> list[float]:
    return [line[field] for line in lines if field in line]


def smoothed(values: list[float], window: int) -> list[float]:
    return [statistics.fmean(values[max(0, end - window) : end]) for end in range(1, len(values) + 1)]


def draw(runs: dict[str, list[Line]], x: str) -> Figure:
    fields = [field for field in PANELS if any(column(lines, field) for lines in runs.values())]
    if not fields:
        sys.exit("error: no step has been logged yet: try again when one has")
    rows = (len(fields) + 1) // 2
    figure = Figure(figsize=(11, 3.2 * rows), layout="constrained")
    for index, field in enumerate(fields):
        axes = figure.add_subplot(rows, 2, index + 1, title=field, xlabel=x)
        axes.grid(alpha=0.3)
        for number, lines in enumerate(runs.values()):
            xs, ys = [line[x] for line in lines if field in line], column(lines, field)
            if field == "loss" and len(ys) >= 200:
                axes.plot(xs, ys, color=f"C{number}", alpha=0.2)
                ys = smoothed(ys, min(len(ys) // 100, 100))
            curve = axes.plot(xs, ys, color=f"C{number}", marker="." if len(ys) < 50 else "")[0]
            curve.set_gid("run")
    curves = [curve for curve in figure.axes[0].lines if curve.get_gid() == "run"]
    figure.legend(curves, [name.replace("$", r"\$") for name in runs], loc="outside upper center", ncols=3)
    return figure


def table(runs: dict[str, list[Line]]) -> str:
    rows = [["run", "steps", "loss", "best val_loss", "tokens/s", "seconds"]]
    for name, lines in runs.items():
        cells = (
            (column(lines, "step"), max, "d"),
            (column(lines, "loss")[-10:], statistics.fmean, ".4f"),
            (column(lines, "val_loss"), min, ".4f"),
            (column(lines, "tokens_per_s"), statistics.median, ",.0f"),
            (column(lines, "seconds"), max, ",.1f"),
        )
        rows.append([name, *(format(sum_up(values), style) if values else "-" for values, sum_up, style in cells)])
    width = max(len(row[0]) for row in rows)
    return "\n".join(row[0].ljust(width) + "".join(cell.rjust(15) for cell in row[1:]) for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders, or their log.jsonl files")
    parser.add_argument("--out", type=Path, default=Path("curves.png"), help="a .png, .svg or .pdf file")
    parser.add_argument("--x", choices=("step", "tokens", "seconds"), default="step")
    arguments = parser.parse_args()
    runs = {str(run): read_run(run) for run in arguments.runs}
    draw(runs, arguments.x).savefig(arguments.out, dpi=120)
    print(table(runs))


if __name__ == "__main__":
    main()
