"""The ways to a small detector that can pay for a given dataset, target and time."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from yolox_distill.data.loading.source import Size

LARGER_TEACHER = "yolox-s"
# A step's time, as a multiple of that of a nano which is fine-tuned on as many pixels. A run corrects it as it goes.
TEACHING, _HALF_WIDTH = 0.45, 0.55
_SILU_IN_INT8 = 0.96  # of its AP in float. ReLU keeps nearly all.
RELEASE_COSTS = {"yolox-tiny": 2.5, "yolox-s": 4.0}


@dataclass(frozen=True)
class Candidate:
    """One way to train a network."""

    name: str  # of its run folder
    title: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # in which it differs from plain fine-tuning
    cost: float = 1.0  # of a step, over that of plain fine-tuning
    # "given" is the user's teacher; "best" is the better of that and the plain run's weights.
    start: Literal["pretrained", "given", "best"] = "pretrained"
    distilled: bool = False  # by the best network that there is by then
    ships: bool = True  # or only teaches, or is only the baseline
    is_plain: bool = False
    kept: float = 1.0  # the share of its AP that its file is expected to keep

    def without_teacher(self) -> "Candidate":
        return replace(self, title=self.title.removesuffix(", distilled"), distilled=False)


@dataclass(frozen=True)
class Prospects:
    """The facts that decide which candidates there are. Sizes are the largest within the budget."""

    size: Size
    activation: str | None = None  # that suits the target better than the plain network's, or that the user asks for
    needs_activation: bool = False  # whether no network without it can be shipped
    has_teacher: bool = False  # the user's, who knows the classes
    teacher_fits: bool = False  # whether its weights can be the start
    has_spare_time: bool = False  # more than plain fine-tuning can use
    pruned: Mapping[str, Any] | None = None  # the width and the size of a narrower network, if it sees more pixels
    larger: Mapping[str, Any] | None = None  # the settings of a larger release that is within the budget
    larger_teacher: Mapping[str, Any] | None = None  # those of one that is not, if it can be had


def candidates(prospects: Prospects) -> list[Candidate]:
    """Returns plain fine-tuning, any teacher to train, and then the challengers, the likeliest winner first.

    A teacher pays where the student has no trained weights of its own, and one that exists is the quickest start.
    Anything else gains less than more epochs do, and so is tried only with time to spare.
    """
    relu = {"act": prospects.activation} if prospects.activation else {}
    changed = relu if prospects.needs_activation else {}
    form = "ReLU, " * bool(changed)

    def pixels(settings: Mapping[str, Any]) -> float:
        height, width = settings["input_size"]
        return float(height * width / (prospects.size[0] * prospects.size[1]))

    found = [Candidate("plain", "plain fine-tuning", ships=not changed, is_plain=True)]
    teacher = prospects.larger_teacher if prospects.has_spare_time else None
    teaching = TEACHING * (RELEASE_COSTS[LARGER_TEACHER] if teacher else 1)
    if teacher:
        cost = RELEASE_COSTS[LARGER_TEACHER]
        found.append(Candidate("teacher", f"{LARGER_TEACHER} as a teacher", teacher, cost, ships=False))
    if prospects.teacher_fits and not changed:
        found.append(Candidate("from_teacher", "fine-tuned from the teacher's weights", start="given"))
    if changed or (relu and (prospects.has_teacher or prospects.has_spare_time)):
        found.append(Candidate("relu_distilled", "ReLU, distilled", relu, 1 + teaching, "best", distilled=True))
    if changed:
        found.append(Candidate("relu", "ReLU, not distilled", changed, start="best"))
    elif prospects.has_teacher or teacher:
        found.append(Candidate("distilled", "distilled", {}, 1 + teaching, "best", distilled=True))
    if prospects.has_spare_time and (larger := prospects.larger):
        cost = RELEASE_COSTS[larger["pretrained"]] * pixels(larger)
        found.append(Candidate("larger", f"{form}{larger['pretrained']} fine-tuned", {**larger, **changed}, cost))
    if prospects.has_spare_time and (pruned := prospects.pruned):
        title, cost = f"{form}half as wide at more pixels, distilled", (_HALF_WIDTH + teaching) * pixels(pruned)
        found.append(Candidate("pruned", title, {**pruned, **changed}, cost, "best", distilled=True))
    return [replace(one, kept=_SILU_IN_INT8) if relu and "act" not in one.settings else one for one in found]
