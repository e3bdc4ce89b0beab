"""Sharing a given time among the candidates: a short trial for each, and the rest for the best of them."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from loguru import logger

from yolox_distill.config.options import TrainOptions
from yolox_distill.errors import Paused
from yolox_distill.evaluators.scores import NEAR_ZERO_AP
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.progress import quiet, task
from yolox_distill.text import counted, duration
from yolox_distill.training.folder import RunFolder
from yolox_distill.trials.candidates import TEACHING, Candidate
from yolox_distill.trials.journal import Journal
from yolox_distill.trials.pacing import Pace, Timekeeper, eval_interval

# Shares of the time where there are challengers. Plain fine-tuning gets enough to be a start, a teacher and a baseline.
_PLAIN_SHARE, _TEACHER_SHARE, _TRIAL_SHARE = 0.35, 0.25, 0.1
_LEAST_TRIAL_STEPS = 200  # A shorter trial would show only which start is the nearest.
# Past this, a run gains little more. It is a number of steps, within these numbers of epochs.
_ENOUGH_STEPS, _ENOUGH_EPOCHS = 8000, (60, 300)
_SPARE = 1 / _PLAIN_SHARE  # There is time to spare if it is so many times what is enough.
_LEAST_PATIENCE = 20  # epochs
_STEPS_TO_LEARN_RELU = 1000  # After so many, a student has all but a few per cent of its SiLU teacher's AP.
# How far a run may miss its time, as a share of that, before its length is changed. The last run makes up for others.
_TOLERANCE, _LAST_TOLERANCE = 0.25, 0.08


class Trained(Protocol):
    """What the search reads of a finished run."""

    @property
    def best_ap(self) -> float | None: ...
    @property
    def epochs(self) -> int: ...
    @property
    def methods(self) -> tuple[str, ...]: ...
    @property
    def stopped_distilling(self) -> int | None: ...


Train = Callable[[RunConfig, TrainOptions, Callable[[float], bool]], Trained]


@dataclass(frozen=True)
class GivenTeacher:
    """The user's teacher, with its AP on val at the student's size."""

    path: Path
    ap: float
    fits: bool  # whether its weights can be the start


@dataclass(frozen=True)
class Outcome:
    """A finished run of the search."""

    candidate: Candidate
    config: RunConfig
    teacher: Path | None
    val_ap: float
    seconds: float
    epochs: int
    methods: Sequence[str]  # those that still taught it at its end
    has_converged: bool  # whether it stopped improving, or had epochs enough
    has_one_schedule: bool  # False if its length was changed on the way

    @property
    def checkpoint(self) -> Path:
        return self.config.run_folder.best


def enough_epochs(pace: Pace, most: int | None) -> int:
    """Returns the epochs after which fine-tuning gains little more. `most` is the user's limit, if there is one."""
    low, high = _ENOUGH_EPOCHS
    return min(max(_ENOUGH_STEPS // pace.steps_per_epoch, low), high, most or high)


def has_spare_time(pace: Pace, seconds: float, most: int | None) -> bool:
    return seconds >= _SPARE * pace.seconds(enough_epochs(pace, most))


def seconds_for_relu(pace: Pace) -> float:
    """Returns the time of a search in which a ReLU student can catch up with the plain run that comes before it."""
    epochs = math.ceil(_STEPS_TO_LEARN_RELU / pace.steps_per_epoch)
    return pace.scaled(1 + TEACHING).seconds(epochs) / (1 - _PLAIN_SHARE)


def has_time_for_relu(pace: Pace, seconds: float, most: int | None) -> bool:
    return seconds >= seconds_for_relu(pace) and (most or math.inf) * pace.steps_per_epoch >= _STEPS_TO_LEARN_RELU


@dataclass(frozen=True)
class Search:
    """The runs of one search, in the journal's folder. `config` is that of plain fine-tuning, and `pace` its pace."""

    config: RunConfig
    options: TrainOptions
    pace: Pace
    journal: Journal
    deadline: float  # in the journal's seconds
    train: Train
    given: GivenTeacher | None = None

    @property
    def _enough(self) -> int:
        return enough_epochs(self.pace, self.config.override_or("max_epoch"))

    @property
    def _most(self) -> int:
        return int(self.config.override_or("max_epoch", int(_SPARE * self._enough)))

    def first_round(self, candidates: Sequence[Candidate], seconds: float) -> list[tuple[Candidate, float]]:
        """Returns the candidates that `seconds` leave time for, each with its own seconds."""
        plain, *others = candidates
        if not others:
            return [(plain, min(seconds, self.pace.seconds(self._most)))]

        def share(candidate: Candidate, part: float) -> tuple[Candidate, float]:
            return candidate, min(part * seconds, self._pace_of(candidate).seconds(self._enough))

        teachers = [share(one, _TEACHER_SHARE) for one in others if not one.ships]
        first, *rest = (share(one, _TRIAL_SHARE) for one in others if one.ships)
        least = min(_LEAST_TRIAL_STEPS, self._enough * self.pace.steps_per_epoch)
        rest = [(one, time) for one, time in rest if time >= least * self._pace_of(one).step]
        planned = [share(plain, _PLAIN_SHARE), *teachers]
        if not (rest or plain.ships):  # There is nothing to choose between.
            left = seconds - sum(time for _, time in planned)
            first = first[0], min(left, self._pace_of(first[0]).seconds(self._most))
        return [*planned, first, *rest]

    def seconds_to_go_on(self, first_round: Sequence[tuple[Candidate, float]], seconds: float) -> float:
        """Returns the most of `seconds` that the winner of this first round can be expected to take further."""
        shipping = [(self._pace_of(one), time) for one, time in first_round if one.ships]
        usable = [pace.seconds(self._most) for pace, time in shipping if time < pace.seconds(self._enough)]
        left = seconds - sum(time for _, time in first_round)
        return min(left, max(usable, default=0.0)) if len(shipping) > 1 else 0.0

    def run(self, first_round: Sequence[tuple[Candidate, float]]) -> list[Outcome]:
        """Runs the first round, and lets its winner go on from its own weights for the time that is left."""
        outcomes = list[Outcome]()
        is_contest = sum(candidate.ships for candidate, _ in first_round) > 1
        for number, (candidate, seconds) in enumerate(first_round, 1):
            teacher_ap, teacher = self._best_teacher(outcomes) if candidate.distilled else (0.0, None)
            is_plain_network = candidate.distilled and not candidate.settings
            if is_plain_network and teacher_ap <= max(outcomes[0].val_ap, NEAR_ZERO_AP):
                logger.info("The plain network is not distilled, since no teacher is better than it")
                continue
            if candidate.distilled and teacher_ap < NEAR_ZERO_AP:
                candidate, teacher = candidate.without_teacher(), None
            has_the_rest = number == len(first_round) and not is_contest
            start = self._start(candidate, outcomes)
            outcomes.append(self._outcome(candidate, start, teacher, None if has_the_rest else seconds))
        best = winner(outcomes)
        least = self._pace_of(best.candidate).seconds(max(best.epochs // 2, 2))
        has_time = self.journal.once("has time", lambda: self.deadline - self.journal.seconds >= least)
        if has_time and not best.has_converged:
            # It keeps its methods, of which the default recipe would take some from a start so near its teacher.
            settings = {**best.candidate.settings, **({"distill": tuple(best.methods)} if best.methods else {})}
            name, title = f"{best.candidate.name}_continued", f"{best.candidate.title}, continued"
            further = replace(best.candidate, name=name, title=title, settings=settings)
            teacher = best.teacher if best.methods else None
            outcomes.append(self._outcome(further, best.checkpoint, teacher, None))
        return outcomes

    def _pace_of(self, candidate: Candidate) -> Pace:
        return self.pace.scaled(candidate.cost, 1.0 if candidate.distilled else candidate.cost)

    def _best_teacher(self, outcomes: Sequence[Outcome]) -> tuple[float, Path]:
        trained = [one for one in outcomes if one.candidate.is_plain or not one.candidate.ships]
        offers = [(one.val_ap, one.checkpoint) for one in trained]
        offers += [(self.given.ap, self.given.path)] if self.given else []
        return max(offers, key=lambda offer: offer[0])

    def _start(self, candidate: Candidate, outcomes: Sequence[Outcome]) -> Path | None:
        if candidate.start == "pretrained":
            return None
        given, plain = self.given, outcomes[0]
        takes_given = given and given.fits and (candidate.start == "given" or given.ap > plain.val_ap)
        return given.path if given and takes_given else plain.checkpoint

    def _outcome(
        self, candidate: Candidate, start: Path | None, teacher: Path | None, seconds: float | None
    ) -> Outcome:
        """Returns the outcome of a run of so many seconds, or of all that are left. It is begun, resumed or read."""
        journal, name, pace, is_last = self.journal, candidate.name, self._pace_of(candidate), seconds is None

        def schedule() -> dict[str, Any]:
            now = journal.seconds
            deadline = self.deadline if seconds is None else min(now + seconds, self.deadline)
            epochs = pace.epochs_in(deadline - now, self._most if is_last else self._enough)
            return {"began": now, "deadline": deadline, "epochs": epochs, "pace": asdict(pace), "one_schedule": True}

        def config() -> RunConfig:
            epochs = journal.get(name)["epochs"]
            patience = self.config.override_or("patience", max(epochs // 2, _LEAST_PATIENCE))
            own = {"max_epoch": epochs, "eval_interval": eval_interval(epochs), "patience": patience}
            own |= {"output_dir": journal.folder, "exp_name": name} | ({"pretrained": start} if start else {})
            return self.config.with_overrides({**candidate.settings, **own})

        journal.once(name, schedule)
        folder = RunFolder(journal.folder / name)
        withheld = None if teacher else self.options.withheld_teachers
        while "outcome" not in (entry := journal.get(name)) or not folder.best.exists():
            options = replace(self.options, teacher=teacher, withheld_teachers=withheld, resume=folder.latest.exists())
            self._train(candidate, config(), options, entry, is_last)
        outcome = Outcome(candidate, config(), teacher, **entry["outcome"], has_one_schedule=entry["one_schedule"])
        logger.info(
            f"{candidate.title[0].upper()}{candidate.title[1:]}: {100 * outcome.val_ap:.1f} AP on val, "
            f"after {counted(outcome.epochs, 'epoch')} in {duration(outcome.seconds)}"
        )
        return outcome

    def _train(
        self, candidate: Candidate, config: RunConfig, options: TrainOptions, entry: dict[str, Any], is_last: bool
    ) -> None:
        """Trains until the run ends, or must go on with another length, and notes either in the journal."""
        journal, most = self.journal, self._most if is_last else self._enough
        tolerance = (_LAST_TOLERANCE if is_last else _TOLERANCE) * (entry["deadline"] - entry["began"])
        pace, clock = Pace(**entry["pace"]), lambda: journal.seconds
        keeper = Timekeeper(pace, entry["epochs"], most, entry["deadline"], tolerance, clock)
        with task(candidate.title), quiet(), suppress(Paused):

            def goes_on(done: float) -> bool:
                keeps_length = keeper.keeps_length(done)
                changes = {"epochs": keeper.epochs, "pace": asdict(keeper.pace), "one_schedule": False}
                journal.put(candidate.name, entry | ({} if keeps_length else changes))  # With the time so far.
                return keeps_length

            result = self.train(config, options, goes_on)
            methods = [] if result.stopped_distilling else list(result.methods)
            figures = {"val_ap": result.best_ap or 0.0, "epochs": result.epochs, "methods": methods}
            figures["has_converged"] = result.epochs < config.max_epoch or result.epochs >= self._enough
            journal.put(candidate.name, entry | {"outcome": figures | {"seconds": journal.seconds - entry["began"]}})


def winner(outcomes: Sequence[Outcome]) -> Outcome:
    """Returns the run whose file should have the best AP on val. Of equals, it is the simplest."""
    return max((one for one in outcomes if one.candidate.ships), key=lambda one: one.val_ap * one.candidate.kept)


def baseline(outcomes: Sequence[Outcome]) -> Outcome:
    """Returns the best run of plain fine-tuning."""
    return max((one for one in outcomes if one.candidate.is_plain), key=lambda one: one.val_ap)
