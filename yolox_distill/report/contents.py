"""What a command hands over to have its report written. Every text is shown as text, and every AP is a fraction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.scores import Scores
from yolox_distill.inference.detections import DetectionTable


@dataclass(frozen=True)
class SplitDetections:
    """The delivered model's detections on one split, with the evaluator whose `detect` gave them."""

    evaluator: Evaluator
    detections: DetectionTable
    scores: Scores | None = None  # where they are at hand; else the report works them out


@dataclass(frozen=True)
class ModelRow:
    """One row in the table of models, and one point in the chart of AP against latency."""

    name: str
    aps: Sequence[float]  # one a seed; none where it was not scored
    latency_ms: float | None = None
    ship: bool = False  # whether it is the one to deliver
    details: Mapping[str, str] = field(default_factory=dict)  # further columns, by their titles


@dataclass(frozen=True, kw_only=True)
class Report:
    """The contents of one page. A section with nothing to show is left out."""

    title: str
    verdict: Sequence[str]  # sentences, of which the first is the headline
    val: SplitDetections | None = None  # chooses the threshold, and gives the worst images
    test: SplitDetections | None = None  # gives the figures, in place of val
    runs: Mapping[str, Sequence[Path]] = field(default_factory=dict)  # by a curve's name, the run folder of each seed
    teacher_ap: float | None = None  # on val: a level line across the curves
    models: Sequence[ModelRow] = ()  # A single one gives its latency to the summary, and gets no table.
    models_note: str = ""  # under their table: on which images they were scored, and in what they were timed
    budget_ms: float | None = None
    facts: Mapping[str, str] = field(default_factory=dict)  # such as the delivered file, the data and the input size
    commands: Mapping[str, str] = field(default_factory=dict)  # what to run next, by what it does
    figure_name: str = "AP"  # or "agreement", where the teacher's boxes stand in for labels
