"""Several students set side by side: which of them no other beats on both AP and latency."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any, Literal

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from yolox_distill.evaluators.plots import save_figure
from yolox_distill.text import table
from yolox_distill.trials.comparison import Comparison, mean_and_spread

_STYLES = {"distilled": ("C0", "o"), "alone": ("C1", "s"), "teacher": ("black", "^")}


@dataclass(frozen=True)
class Point:
    """One network that could be deployed: a student after one kind of run, or the teacher."""

    name: str
    kind: Literal["distilled", "alone", "teacher"]
    run: str  # what it was trained with, and from what
    aps: Sequence[float]  # fractions, one a seed
    latency_ms: float
    checkpoint: Path | None = None  # of the first seed
    val_aps: Sequence[float] = ()  # where `aps` are another split's, which must choose nothing

    @property
    def ap(self) -> float:
        return mean(self.aps)

    def beats(self, other: "Point") -> bool:
        own, others = ((mean(point.val_aps or point.aps), -point.latency_ms) for point in (self, other))
        return own != others and own[0] >= others[0] and own[1] >= others[1]


@dataclass(frozen=True)
class Frontier:
    points: Sequence[Point]
    comparisons: Mapping[str, Comparison]  # by the student's name
    split: str
    runtime: str
    budget_ms: float | None

    @property
    def unbeaten(self) -> list[Point]:
        """The points that no other beats on both AP and latency, fastest first."""
        front = [point for point in self.points if not any(other.beats(point) for other in self.points)]
        return sorted(front, key=lambda point: point.latency_ms)

    @property
    def best(self) -> Point | None:
        """The most accurate point within the budget."""
        fitting = [point for point in self.unbeaten if self.budget_ms and point.latency_ms <= self.budget_ms]
        return fitting[-1] if fitting else None

    @property
    def checkpoint(self) -> Path | None:
        """The checkpoint of the best student within the budget."""
        return self.best.checkpoint if self.best else None

    def report(self) -> str:
        rows = [
            [one.name, one.run, mean_and_spread(one.aps), f"{one.latency_ms:.1f} ms", "*" * (one in self.unbeaten)]
            for one in sorted(self.points, key=lambda point: (point.latency_ms, point.ap))
        ]
        lines = [
            table(["network", "run", f"AP on {self.split}", "latency", ""], rows),
            f"* No other is both faster and more accurate on val. Latency is the exported file's, in {self.runtime}.",
            "",
            *{comparison.basis() for comparison in self.comparisons.values()},
        ]
        for name, comparison in self.comparisons.items():
            lines += [f"{name}, {verdict}" for verdict in comparison.verdicts()]
        if best := self.best:
            where = f": {best.checkpoint}" if best.checkpoint else ""
            lines += ["", f"The best within {self.budget_ms:g} ms is {best.name} ({best.run}){where}"]
        elif self.budget_ms:
            lines += [
                "",
                f"None runs within {self.budget_ms:g} ms. `yolox-distill profile --budget` finds some that do.",
            ]
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        def plain(point: Point) -> dict[str, Any]:
            checkpoint = point.checkpoint and str(point.checkpoint)
            return vars(point) | {"ap": point.ap, "checkpoint": checkpoint, "unbeaten": point in self.unbeaten}

        return {
            "split": self.split,
            "runtime": self.runtime,
            "budget_ms": self.budget_ms,
            "best": self.best and plain(self.best),
            "points": list(map(plain, self.points)),
            "students": {name: comparison.as_json() for name, comparison in self.comparisons.items()},
        }

    def draw(self, path: Path) -> None:
        """Draws AP against latency, with a line through the unbeaten points."""
        figure = Figure(figsize=(8, 5), layout="constrained")
        axes = figure.subplots()
        front = [(point.latency_ms, 100 * point.ap) for point in self.unbeaten]
        axes.step(*zip(*front, strict=True), where="post", color="grey", linewidth=1)
        ring = {"s": 200, "facecolors": "none", "edgecolors": "grey", "label": "beaten by no other"}
        axes.scatter(*zip(*front, strict=True), **ring)  # type: ignore[arg-type]
        for kind, (colour, marker) in _STYLES.items():
            if points := [point for point in self.points if point.kind == kind]:
                spreads = [100 * stdev(point.aps) if len(point.aps) > 1 else 0 for point in points]
                places = [point.latency_ms for point in points], [100 * point.ap for point in points]
                axes.errorbar(*places, spreads, fmt=marker, color=colour, label=kind)
        highest = {point.name: point for point in sorted(self.points, key=lambda point: point.ap)}
        for name, point in highest.items():
            # The teacher's name goes beside it, since its best student is often close by.
            offset, side = ((-10, -3), "right") if point.kind == "teacher" else ((0, 10), "center")
            place, text = (point.latency_ms, 100 * point.ap), name.replace(", ", "\n")
            axes.annotate(text, place, offset, textcoords="offset points", ha=side, fontsize=8, parse_math=False)
        if self.budget_ms:
            axes.axvline(self.budget_ms, color="C3", linestyle="--", linewidth=1, label="budget")
        axes.set(xscale="log", xlabel=f"latency in ms ({self.runtime})", ylabel=f"AP on {self.split}")
        axes.margins(0.12)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
        save_figure(figure, path)
