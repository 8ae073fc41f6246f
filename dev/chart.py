"""Draws docs/speed.png, speed against memory, from the first table of docs/performance.md."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"


def read_points() -> dict[str, list[tuple[float, float, str]]]:
    """By trainer: GiB, thousands of tokens a second, and the setting."""
    lines = (DOCS / "performance.md").read_text().splitlines()
    from_first_table = itertools.dropwhile(lambda line: not line.startswith("|"), lines)
    points: dict[str, list[tuple[float, float, str]]] = {}
    for row in list(itertools.takewhile(bool, from_first_table))[2:]:
        trainer, setting, speed, _, gib = (cell.strip() for cell in row.replace("`", "").split("|")[1:6])
        points.setdefault(trainer, []).append((float(gib), float(speed.replace(",", "")) / 1000, setting))
    return points


def main() -> None:
    figure, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    for trainer, points in read_points().items():
        gibs, speeds, _ = zip(*sorted(points), strict=True)
        axes.plot(gibs, speeds, "o-" if trainer.startswith("train_gpt") else "s:", label=trainer)
        for gib, speed, setting in points:
            axes.annotate(
                setting.removeprefix("--recompute "),
                (gib, speed),
                (0, 7),
                textcoords="offset points",
                ha="center",
                size=8,
            )
    axes.set(title="GPT-2 124M on one H200", xlabel="GPU memory, GiB", ylabel="Thousands of tokens a second")
    axes.set(xlim=(0, 30), ylim=(0, 1100))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
