"""The picture of a comparison: validation AP over the epochs."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from yolox_distill.workflows.comparison import Comparison


def read_curve(metrics: Path) -> dict[int, float]:
    lines = map(json.loads, metrics.read_text().splitlines())
    return {line["epoch"]: line["val/AP"] for line in lines if "val/AP" in line}


def draw_curves(comparison: Comparison, teacher_ap: float | None, path: Path) -> None:
    """One line a run, one colour a recipe."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for number, (title, contestant) in enumerate(
        {"student alone": comparison.baseline, **comparison.distilled}.items()
    ):
        for place, curve in enumerate(contestant.curves):
            aps = [100 * ap for ap in curve.values()]
            axes.plot(list(curve), aps, f"C{number}.-", alpha=0.8, label=None if place else title)
    if teacher_ap is not None:
        axes.axhline(100 * teacher_ap, color="black", linestyle="--", label="teacher")
    axes.set(xlabel="epoch", ylabel="AP on the validation split", ylim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
