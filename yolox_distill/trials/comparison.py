"""The outcome of a comparison: its figures, what they allow one to say, and its curves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from matplotlib.figure import Figure

from yolox_distill.data.loading.source import Size
from yolox_distill.evaluators.plots import save_figure
from yolox_distill.text import table
from yolox_distill.training.trackers import read_metrics

# Student's t at 97.5 %, by degrees of freedom. Between two rows the smaller one serves, which errs on the safe side.
_T_CRITICAL = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 9: 2.262, 14: 2.145, 29: 2.045}
FROM_TEACHER = "from_teacher"
_BASES = {
    "test": "The verdict is on {} test images, which chose nothing.",
    "val": "The verdict is on the {} val images that chose the checkpoints, and not on a test split, so each AP is "
    "a little high. An untouched test split gives the true figure.",
    "half of val": "The verdict is on {} val images that were kept back, and chose nothing.",
    "train": "The verdict is on the {} training images, so it says nothing about new ones.",
}


@dataclass(frozen=True)
class ModelScores:
    """One row of a comparison: the teacher, or one kind of run over all seeds."""

    aps: Sequence[float]  # fractions, one a seed
    parameters: int
    latency_ms: float
    seconds: Sequence[float] = ()
    curves: Sequence[Mapping[int, float]] = ()  # validation AP by epoch, one a seed
    start: str = ""  # such as "from yolox-nano"
    methods: Sequence[str] = ()  # those that really ran
    stopped_distilling: Sequence[int | None] = ()  # the epoch in which each run overtook the teacher and stopped
    size: Size | None = None  # at which it was scored
    checkpoints: Sequence[Path] = ()  # the best of each run
    val_aps: Sequence[float] = ()  # by which those were chosen, as is anything else


@dataclass(frozen=True)
class Gain:
    """Differences in AP between runs that had the same seed, and so the same batches."""

    by_seed: Sequence[float]

    @property
    def mean(self) -> float:
        return mean(self.by_seed)

    @property
    def margin(self) -> float:
        """Half the width of the 95 % confidence interval."""
        seeds = len(self.by_seed)
        if seeds < 2:
            return math.inf
        critical = _T_CRITICAL[max(freedom for freedom in _T_CRITICAL if freedom < seeds)]
        return critical * stdev(self.by_seed) / math.sqrt(seeds)

    @property
    def within_noise(self) -> bool:
        return abs(self.mean) <= self.margin

    def verdict(self, subject: str = "distillation") -> str:
        change = f"{100 * self.mean:+.2f} AP"
        if math.isinf(self.margin):
            return f"{change} on one seed cannot be told from noise. Run --seeds 3 or more."
        interval = f"95 % interval {100 * (self.mean - self.margin):+.2f} to {100 * (self.mean + self.margin):+.2f}"
        wins = f"better in {sum(gain > 0 for gain in self.by_seed)} of {len(self.by_seed)} seeds"
        if self.within_noise:
            return f"{change} is within the noise ({interval}; {wins}). More seeds would narrow it."
        return f"{subject} {'helped' if self.mean > 0 else 'hurt'}, by {change} ({interval}; {wins})."


@dataclass(frozen=True)
class Comparison:
    split: str
    seeds: Sequence[int]
    teacher: ModelScores  # it has no AP where it lacks the student's classes
    baseline: ModelScores
    distilled: Mapping[str, ModelScores]
    images: int = 0  # of the split that were scored
    from_teacher: ModelScores | None = None  # started from the teacher's weights, and not distilled
    timing: str = "PyTorch's"  # whose latencies these are
    page: Path | None = None  # report.html, if it was written

    @property
    def students(self) -> dict[str, ModelScores]:
        """Every kind of run, by its key in `titles`."""
        started = {FROM_TEACHER: self.from_teacher} if self.from_teacher else {}
        return {"baseline": self.baseline, **started, **self.distilled}

    @property
    def to_ship(self) -> tuple[str, Path] | None:
        """The kind of run with the best mean on val, and the checkpoint of its best seed there."""
        chosen = {key: one for key, one in self.students.items() if one.checkpoints}
        if not chosen:
            return None
        key, best = max(chosen.items(), key=lambda entry: mean(entry[1].val_aps))
        return key, best.checkpoints[list(best.val_aps).index(max(best.val_aps))]

    @property
    def checkpoint(self) -> Path | None:
        """The checkpoint to ship."""
        return self.to_ship[1] if self.to_ship else None

    def gain(self, recipe: str) -> Gain:
        return Gain([ap - alone for ap, alone in zip(self.students[recipe].aps, self.baseline.aps, strict=True)])

    def lead_recovered(self, recipe: str) -> float | None:
        lead = self.teacher.aps[0] - mean(self.baseline.aps) if self.teacher.aps else 0.0
        return self.gain(recipe).mean / lead if lead > 0 else None

    def titles(self) -> dict[str, str]:
        """Returns each row's name. Methods are spelt out only where there are several recipes to tell apart."""
        titles = {"baseline": f"student alone, {self.baseline.start}".removesuffix(", ")}
        titles |= {FROM_TEACHER: "student alone, from the teacher's weights"} if self.from_teacher else {}
        for recipe, one in self.distilled.items():
            named = [entry.strip() for entry in recipe.split(",") if entry.partition("=")[0].strip() in one.methods]
            ran = ",".join(named if len(named) == len(one.methods) else one.methods)
            kind = "no distillation" if not ran else ran if len(self.distilled) > 1 else "distilled"
            titles[recipe] = f"{kind}, {one.start}" if one.start else recipe
        return titles

    def verdicts(self) -> list[str]:
        """Returns a line for each kind of run that says whether it beat the student alone."""
        subjects = {key: "that start" if key == FROM_TEACHER else "distillation" for key in list(self.students)[1:]}
        return [f"{self.titles()[key]}: {self.gain(key).verdict(subject)}" for key, subject in subjects.items()]

    def advice(self) -> list[str]:
        """Returns the sentence that names what to ship, if there are checkpoints to choose from."""
        best = self.to_ship
        return [f"Ship {best[1]}, which is the best on val ({self.titles()[best[0]]})."] if best else []

    def basis(self) -> str:
        return basis(self.split, self.images)

    def _runs(self) -> str:
        """Returns a table of every run, with its own AP and time."""
        rows = []
        for name, one in self.students.items():
            for seed, ap, seconds, stop in zip(self.seeds, one.aps, one.seconds, one.stopped_distilling, strict=False):
                note = f"caught up with the teacher and stopped distilling in epoch {stop}" if stop else ""
                rows.append([self.titles()[name], str(seed), f"{100 * ap:.2f}", f"{seconds / 60:.1f} min", note])
        return table(["run", "seed", "AP", "training", ""], rows)

    def report(self) -> str:
        rows = [_row("teacher", self.teacher), _row(self.titles()["baseline"], self.baseline)]
        for recipe, scores in list(self.students.items())[1:]:
            recovered = self.lead_recovered(recipe)
            gain = mean_and_spread(self.gain(recipe).by_seed, sign="+")
            rows.append(_row(self.titles()[recipe], scores, gain, "-" if recovered is None else f"{recovered:.0%}"))
        header = ["", f"AP on {self.split}", "paired gain", "lead recovered", "training", "parameters", "latency"]
        note = f"Mean ± standard deviation over seeds {', '.join(map(str, self.seeds))}. "
        note += f"Latency is {self.timing}."
        lines = [table(header, rows), note, "", self.basis(), *self.verdicts(), *self.advice()]
        each = [self._runs(), ""] if len(self.seeds) > 1 else []
        return "\n".join([*each, *lines, *([f"The report: {self.page}"] if self.page else [])])

    def as_json(self) -> dict[str, Any]:
        everyone = {"teacher": self.teacher, **self.students}
        return {
            "split": self.split,
            "images": self.images,
            "seeds": list(self.seeds),
            "teacher_ap": self.teacher.aps[0] if self.teacher.aps else None,
            "baseline_ap": list(self.baseline.aps),
            "distilled_ap": {recipe: list(scores.aps) for recipe, scores in self.distilled.items()},
            "from_teacher_ap": self.from_teacher and list(self.from_teacher.aps),
            "ship": self.checkpoint and str(self.checkpoint),
            "timing": self.timing,
            "val_ap": {name: list(one.val_aps) for name, one in everyone.items() if one.val_aps},
            "gain": {recipe: self.gain(recipe).mean for recipe in self.distilled},
            "within_noise": {recipe: self.gain(recipe).within_noise for recipe in self.distilled},
            "lead_recovered": {recipe: self.lead_recovered(recipe) for recipe in self.distilled},
            "titles": self.titles(),
            "start": {name: one.start for name, one in everyone.items() if one.start},
            "methods": {recipe: list(one.methods) for recipe, one in self.distilled.items()},
            "stopped_distilling": {recipe: list(one.stopped_distilling) for recipe, one in self.distilled.items()},
            "seconds": {name: list(one.seconds) for name, one in everyone.items() if one.seconds},
            "parameters": {name: one.parameters for name, one in everyone.items()},
            "latency_ms": {name: one.latency_ms for name, one in everyone.items()},
        }


def basis(split: str, images: int) -> str:
    """Returns a sentence that says which images a verdict rests on, and so how far it can be trusted."""
    return _BASES[split].format(images)


def mean_and_spread(fractions: Sequence[float], sign: str = "") -> str:
    if not fractions:
        return "-"
    spread = f" ± {100 * stdev(fractions):.2f}" if len(fractions) > 1 else ""
    return f"{100 * mean(fractions):{sign}.2f}{spread}"


def _row(title: str, one: ModelScores, gain: str = "", recovered: str = "") -> list[str]:
    minutes = f"{mean(one.seconds) / 60:.1f} min" if one.seconds else ""
    costs = [minutes, f"{one.parameters / 1e6:.2f} M", f"{one.latency_ms:.1f} ms"]
    return [title, mean_and_spread(one.aps), gain, recovered, *costs]


def read_curve(metrics: Path) -> dict[int, float]:
    return {line["epoch"]: line["val/AP"] for line in read_metrics(metrics) if "val/AP" in line}


def draw_curves(comparison: Comparison, teacher_ap: float | None, path: Path) -> None:
    """Draws validation AP over the epochs: one line a run, one colour a row."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for number, (name, scores) in enumerate(comparison.students.items()):
        for index, curve in enumerate(scores.curves):
            aps = [100 * ap for ap in curve.values()]
            axes.plot(list(curve), aps, f"C{number}.-", alpha=0.8, label=None if index else comparison.titles()[name])
    if teacher_ap is not None:
        axes.axhline(100 * teacher_ap, color="black", linestyle="--", label="teacher")
    axes.set(xlabel="epoch", ylabel="AP on the validation split", ylim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.grid(alpha=0.3)
    axes.legend()
    save_figure(figure, path)
