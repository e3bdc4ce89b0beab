"""How long a run takes: measuring that, choosing its epochs for a given time, and keeping to that time."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import median

from yolox_distill.data.loading.batches import steps_per_epoch
from yolox_distill.precision import Precision
from yolox_distill.run.build import build_loop
from yolox_distill.run.planning import Run
from yolox_distill.training.schedule import fit_phases

_WARM_UP_STEPS, _TIMED_STEPS, _MOST_PROBE_SECONDS = 2, 5, 10.0
_SCORED_IMAGES = 16
_VALIDATIONS = 6  # before the closing phase, which validates after each epoch
# The pace of a run's first moments says little about the rest.
_LEAST_SHARE_TIMED, _LEAST_SECONDS_TIMED = 0.05, 15.0
# Later, a longer schedule would raise a learning rate that has already fallen.
_LAST_SHARE_TO_LENGTHEN = 1 / 3


def eval_interval(epochs: int) -> int:
    return max(math.ceil(epochs / _VALIDATIONS), 2)


@dataclass(frozen=True)
class Pace:
    """The seconds that the parts of one kind of run take on this machine."""

    steps_per_epoch: int
    step: float
    validation: float
    setup: float  # before the first step
    warmup_epochs: float = 0.0
    closing_epochs: int = 0

    def scaled(self, step: float, validation: float = 1.0) -> "Pace":
        return replace(self, step=self.step * step, validation=self.validation * validation)

    def work(self, epochs: int, done: float | None = None) -> float:
        """Returns the seconds of a run of `epochs`, or of its first `done` ones, without its setup."""
        done, closing = epochs if done is None else done, fit_phases(epochs, self.warmup_epochs, self.closing_epochs)[1]
        mosaic_epochs = epochs - max(closing, 1)
        validations = min(done, mosaic_epochs) // eval_interval(epochs) + max(int(done) - mosaic_epochs, 0)
        return done * self.steps_per_epoch * self.step + validations * self.validation

    def seconds(self, epochs: int) -> float:
        return self.setup + self.work(epochs)

    def epochs_in(self, seconds: float, most: int) -> int:
        """Returns the epochs of the run that comes closest to this time, from 1 to `most`."""
        return min(range(1, most + 1), key=lambda epochs: abs(self.seconds(epochs) - seconds))


def measured_pace(run: Run, planning_seconds: float) -> Pace:
    """Returns the pace of a planned run, after taking a few of its steps. That spoils its student."""
    began, config = time.monotonic(), run.config
    loop = build_loop(run)[0]
    setup, times = planning_seconds + time.monotonic() - began, list[float]()
    steps = range(min(_WARM_UP_STEPS + _TIMED_STEPS, loop.schedule.steps))
    with closing(loop.loader.load(steps)) as batches:
        for step in steps:
            began = time.monotonic()
            bool(loop.trainer.step(next(batches), loop.schedule.at(step)).good)  # Reading it waits for a GPU.
            times.append(time.monotonic() - began)
            if sum(times[1:]) > _MOST_PROBE_SECONDS:
                break
    some, began = replace(run.evaluator.on_some_images(_SCORED_IMAGES), may_overflow=True), time.monotonic()
    some.evaluate(loop.trainer.deployable(), Precision(run.precision.device))
    validation = (time.monotonic() - began) * len(run.data.val) / len(some.annotations)
    count = steps_per_epoch(len(run.data.tables[0]), config.batch_size)
    return Pace(count, median(times[-_TIMED_STEPS:]), validation, setup, config.warmup_epochs, config.no_aug_epochs)


class Timekeeper:
    """Watches a run from epoch to epoch, and finds it another length if it would miss its deadline.

    The deadline and the `tolerance` are in the seconds of `clock`.
    """

    def __init__(
        self, pace: Pace, epochs: int, most_epochs: int, deadline: float, tolerance: float, clock: Callable[[], float]
    ) -> None:
        self.pace, self.epochs, self.done = pace, epochs, 0.0
        self._most, self._deadline, self._tolerance, self._clock = most_epochs, deadline, tolerance, clock
        self._start: tuple[float, float] | None = None

    def keeps_length(self, done: float) -> bool:
        """Returns whether the run, `done` epochs in, may go on as it is. If not, `epochs` and `pace` are corrected."""
        now, self.done = self._clock(), done
        self._start = began, before = self._start or (now, done)
        timed, planned = now - began, self.pace.work(self.epochs, done) - self.pace.work(self.epochs, before)
        if not planned or timed < max(_LEAST_SHARE_TIMED * (self._deadline - began), _LEAST_SECONDS_TIMED):
            return True
        pace = self.pace.scaled(timed / planned, timed / planned)

        def lateness(epochs: int) -> float:
            restart = pace.setup * (epochs != self.epochs)
            return now + restart + pace.work(epochs) - pace.work(epochs, done) - self._deadline

        longest = self._most if done <= _LAST_SHARE_TO_LENGTHEN * self.epochs else self.epochs
        best = min(range(int(done) + 1, longest + 1), key=lambda epochs: abs(lateness(epochs)), default=self.epochs)
        if abs(lateness(self.epochs)) <= self._tolerance or best == self.epochs:
            return True
        self.pace, self.epochs, self._start = pace, best, None
        return False
