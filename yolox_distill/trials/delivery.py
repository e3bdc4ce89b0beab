"""What a search hands over: the file, its figures, and what they allow one to say."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yolox_distill.data.loading.source import Size
from yolox_distill.evaluators.scores import Scores, percent
from yolox_distill.exporting.budget import Budget
from yolox_distill.text import duration, listed, one_line
from yolox_distill.trials.comparison import basis

_LISTED_CLASSES = 12
_NOISE = 0.01  # of one run's AP on a small dataset


@dataclass(frozen=True)
class SearchedRun:
    """One run of a search."""

    title: str
    folder: Path
    val_ap: float
    epochs: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """The file that `auto` chose. APs are fractions, on `split`."""

    file: Path
    target: str
    precision: str  # such as "float32", "int8" or "simulated int8"
    input_size: Size  # height and width
    scores: Scores
    split: str
    images: int
    latency_ms: float | None  # None where only the device can time it
    latency_note: str  # where and how it was timed, or how to time it
    budget: Budget | None
    winner: str
    baseline_ap: float  # of plain fine-tuning; in float where the file is in int8
    baseline_seconds: float
    baseline_has_converged: bool
    is_baseline: bool  # whether plain fine-tuning won
    challengers: int  # the other runs that could have been shipped
    has_silu_in_int8: bool
    runs: Sequence[SearchedRun]
    seconds: float
    checkpoint: Path
    exp_file: Path
    commands: Mapping[str, str]  # what to run next, by what it does
    page: Path | None = None

    @property
    def ap(self) -> float:
        return self.scores.ap

    @property
    def within_budget(self) -> bool:
        limit = self.budget and self.budget.ms
        return not limit or (self.latency_ms or 0) <= limit

    def verdict(self) -> list[str]:
        """Returns the sentences on what won, how it stands to plain fine-tuning, and how far that can be trusted."""
        height, width = self.input_size
        headline = f"{percent(self.ap)} AP at {height}x{width} px in {self.precision}, by {self.winner}."
        notes = [f"It is over the budget of {self.budget}."] * (not self.within_budget)
        if self.has_silu_in_int8:
            notes.append("It has SiLU. ReLU is faster here, but takes longer to learn: add act relu, and raise --time.")
        return [headline, self._against_baseline(), *notes, basis(self.split, self.images)]

    def _against_baseline(self) -> str:
        if self.is_baseline:
            in_float = f"In float, it has {percent(self.baseline_ap)} AP. " * (self.precision != "float32")
            return in_float + ("No challenger beat it on val." if self.challengers else "No challenger was run.")
        gain, in_float = self.ap - self.baseline_ap, " in float" * (self.precision != "float32")
        reached = f"Plain fine-tuning reached {percent(self.baseline_ap)} AP{in_float}"
        noise = ", which one seed cannot tell from noise" * (abs(gain) < _NOISE)
        if self.baseline_has_converged:
            return f"{reached}, trained in full. The file has {100 * gain:+.2f}{noise}."
        return (
            f"{reached}, in {duration(self.baseline_seconds)} of the {duration(self.seconds)}. The file has "
            f"{100 * gain:+.2f}{noise}. With all of the time, fine-tuning would probably have reached more."
        )

    def report(self) -> str:
        measured = sorted((row["AP"], name) for name, row in self.scores.per_class.items() if row["AP"] is not None)
        classes = listed([f"{name} {100 * ap:.1f}" for ap, name in measured], _LISTED_CLASSES)
        latency = "" if self.latency_ms is None else f"{self.latency_ms:.1f} ms, "
        lines = [
            *self.verdict(),
            f"AP by class, lowest first: {classes}",
            f"Latency: {latency}{self.latency_note}",
            "",
            f"The model:  {shlex.quote(str(self.file))}",
            *([f"The report: {shlex.quote(str(self.page))}"] if self.page else []),
            *(f"{purpose}: {command}" for purpose, command in self.commands.items()),
        ]
        return "\n".join(map(one_line, lines))

    def as_json(self) -> dict[str, Any]:
        plain = ("target", "precision", "input_size", "split", "images", "latency_ms", "latency_note", "winner")
        paths = {"file": self.file, "checkpoint": self.checkpoint, "exp_file": self.exp_file, "report": self.page}
        return {
            **{key: path and str(path.absolute()) for key, path in paths.items()},
            **{key: getattr(self, key) for key in ("ap", "baseline_ap", "baseline_seconds", "seconds", *plain)},
            "within_budget": self.within_budget,
            "budget": self.budget and str(self.budget),
            "scores": self.scores.as_json(),
            "runs": [vars(run) | {"folder": str(run.folder.absolute())} for run in self.runs],
        }
