"""Adding up step results on the device, and telling the user how a run is going."""

import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from loguru import logger
from torch import Tensor

from yolox_distill.distributed import World
from yolox_distill.evaluators.evaluator import Predict
from yolox_distill.evaluators.scores import Scores, percent
from yolox_distill.progress import Task, details, task
from yolox_distill.structures import Batch
from yolox_distill.training.pictures import Pictures
from yolox_distill.training.schedule import Schedule
from yolox_distill.training.trackers import Tracker
from yolox_distill.training.trainer import StepResult

# Trackers keep every picture that they are sent, so they get one for each such share of the run at most.
_TRACKED_PICTURES = 50
_PLAIN_NAMES = {"iou": "box", "l1": "box", "obj": "object", "cls": "class"}


@dataclass(frozen=True)
class MeterReading:
    means: dict[str, float]  # over the good steps since the last reading, and over the ranks
    skipped: int  # in the whole run
    streak: int  # skipped steps in a row, up to now
    loss_scale: float


class StepMeter:
    """Sums the steps' results on the device, so that the host waits only when it reads their means."""

    def __init__(self, device: torch.device, world: World) -> None:
        self._device, self._world = device, world
        # By the names in a step's result, which vary over a run: their sums, then their count.
        self._sums: dict[tuple[str, ...], Tensor] = {}
        self._skipped = torch.zeros((), dtype=torch.int64, device=device)
        self._streak = torch.zeros_like(self._skipped)

    def add(self, result: StepResult) -> None:
        figures = {f"loss/{term}": value for term, value in result.terms.items()} | {"grad_norm": result.gradient_norm}
        figures |= {f"gradient_share/{term}": share for term, share in result.gradient_shares.items()}
        names, values = tuple(figures), torch.stack([*figures.values(), result.good.float()])
        self._sums[names] = self._sums.get(names, 0) + torch.where(result.good, values, 0)
        bad = ~result.good
        self._skipped += bad
        self._streak = (self._streak + 1) * bad

    def read(self, loss_scale: Tensor) -> MeterReading:
        """Returns the means since the last reading, in one host synchronisation. Every rank must call it."""
        totals: dict[str, float] = {}
        counts: dict[str, float] = {}
        sums = self._world.average_(torch.cat(list(self._sums.values())))
        counters = torch.stack([self._skipped.float(), self._streak.float(), loss_scale])
        skipped, streak, scale, *flat = torch.cat([counters, sums]).tolist()
        for names in self._sums:
            (*values, count), flat = flat[: len(names) + 1], flat[len(names) + 1 :]
            for name, value in zip(names, values, strict=True):
                totals[name], counts[name] = totals.get(name, 0) + value, counts.get(name, 0) + count
        self._sums = {}
        means = {name: total / counts[name] for name, total in totals.items() if counts[name]}
        return MeterReading(means, int(skipped), int(streak), scale)

    def streak(self) -> int:
        return int(self._streak)

    def state_dict(self) -> dict[str, Any]:
        """Returns the sums of all ranks, so every rank must call it."""
        sums = [(list(names), values.tolist()) for names, values in self._sums.items()]
        return {"rank_sums": self._world.gather(sums), "skipped": int(self._skipped), "streak": self.streak()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        sums = state["rank_sums"][self._world.rank % len(state["rank_sums"])]
        self._sums = {tuple(names): torch.tensor(values, device=self._device) for names, values in sums}
        self._skipped.fill_(state["skipped"])
        self._streak.fill_(state["streak"])


class Monitor:
    """Writes log lines and tracker figures, and shows the run's progress, its losses and its AP.

    `figure_name` is what the scores' AP is called. Only rank 0 should be given trackers and pictures.
    """

    def __init__(
        self,
        schedule: Schedule,
        batch_size: int,
        trackers: Sequence[Tracker],
        figure_name: str = "AP",
        pictures: Pictures | None = None,
        teacher_ap: float | None = None,
    ) -> None:
        self._schedule, self._batch_size, self._trackers = schedule, batch_size, trackers
        self._figure_name, self._pictures, self._teacher_ap = figure_name, pictures, teacher_ap
        self._pictured_share: int | None = None
        self._task = Task("")
        self._shown = {"scores": "", "steps": ""}
        self._start_step, self._start_time = 0, time.perf_counter()
        self._window_steps, self._window_time, self._window_wait = 0, 0.0, 0.0
        self._clock = self._start_time

    @contextmanager
    def running(self, start: int, ap: float | None, best_ap: float | None) -> Iterator[None]:
        """Shows the run from step `start` on, with the scores that it had reached by then."""
        self._start_step, self._start_time = start, time.perf_counter()
        with task("Training", self._schedule.steps, done=start) as self._task:
            if ap is not None and best_ap is not None:
                self._show_scores(ap, best_ap)
            yield

    def next_batch(self, batches: Generator[Batch]) -> Batch:
        self._clock = time.perf_counter()
        batch = next(batches)
        self._window_wait += time.perf_counter() - self._clock
        return batch

    def stepped(self, step: int) -> None:
        self._tick()
        self._window_steps += 1
        self._task.description = f"Training, {self._epoch(step)}"
        self._task.advance()

    def report_steps(self, step: int, reading: MeterReading, rate: float, size: Sequence[int]) -> None:
        # The reading has waited for the device, and that time belongs to these steps.
        self._tick()
        speed = self._window_steps * self._batch_size / self._window_time
        waiting = self._window_wait / self._window_time
        self._window_steps, self._window_time, self._window_wait = 0, 0.0, 0.0
        values = {"lr": rate, "loss_scale": reading.loss_scale, "skipped_steps": reading.skipped}
        self._track(step, reading.means | values | {"images_per_second": speed, "data_wait_share": waiting})

        terms = _listed(reading.means, "loss/", ".3f")
        pace = (time.perf_counter() - self._start_time) / (step - self._start_step)
        details.info(
            f"{self._epoch(step)} step {step}/{self._schedule.steps} | {terms or 'every step was skipped'} | "
            f"lr {rate:.2e} scale {reading.loss_scale:g} skipped {reading.skipped} | {size[0]}x{size[1]} "
            f"{speed:.1f} img/s, {waiting:.0%} waiting for data | "
            f"ETA {timedelta(seconds=round(pace * (self._schedule.steps - step)))}"
        )
        if shares := _listed(reading.means, "gradient_share/", ".0%"):
            details.info(f"Shares of the gradient at the neck: {shares}")
        self._show_figures(steps=f"{_main_losses(reading.means) or 'every step was skipped'} | {speed:.0f} img/s")

    def report_scores(self, step: int, scores: Scores, best_ap: float) -> None:
        name, figures = self._figure_name, {self._named(key): value for key, value in scores.figures.items()}
        self._track(step, {f"val/{key}": value for key, value in figures.items() if value is not None})
        details.info(
            f"{self._epoch(step)} validation: {name} {percent(figures[name])} (best {percent(best_ap)}), "
            f"{name}50 {percent(figures[f'{name}50'])}"
        )
        details.info(f"\n{scores.report(self._named)}")
        self._show_scores(scores.ap, best_ap)

    def show_first_batch(self, batch: Batch) -> None:
        self._tick()
        self._show(0, lambda pictures: pictures.first_batch(batch), self._trackers)
        self._clock = time.perf_counter()  # Drawing is no part of the step's time.

    def show_validation(self, step: int, network: Predict) -> None:
        share = step * _TRACKED_PICTURES // self._schedule.steps
        self._show(
            step, lambda pictures: pictures.validation(network), () if share == self._pictured_share else self._trackers
        )
        self._pictured_share = share

    def _show(self, step: int, draw: Callable[[Pictures], Path | None], trackers: Sequence[Tracker]) -> None:
        try:
            if self._pictures and (file := draw(self._pictures)):
                for tracker in trackers:
                    tracker.log_picture(step, file)
        except Exception as error:  # such as a tracker's file store that refuses: no reason to lose the run
            logger.warning(f"Training goes on without pictures, because one failed: {error!r}")
            self._pictures = None

    def _show_scores(self, ap: float, best_ap: float) -> None:
        aps = {self._figure_name: ap, "best": best_ap, "teacher": self._teacher_ap}
        self._show_figures(scores=", ".join(f"{name} {100 * one:.1f}" for name, one in aps.items() if one is not None))

    def _show_figures(self, **texts: str) -> None:
        self._shown |= texts
        self._task.show(" | ".join(filter(None, self._shown.values())))

    def _named(self, figure: str) -> str:
        """Returns the figure's name in this run: without labels, AP50 is agreement50 and AR10 agreement_recall10."""
        name = self._figure_name
        return figure if name == "AP" else re.sub("^AR", f"{name}_recall", re.sub("^AP", name, figure))

    def _tick(self) -> None:
        now = time.perf_counter()
        self._window_time += now - self._clock
        self._clock = now

    def _epoch(self, step: int) -> str:
        return f"epoch {self._schedule.epoch_of(step)}/{self._schedule.epochs}"

    def _track(self, step: int, values: Mapping[str, float]) -> None:
        for tracker in self._trackers:
            tracker.log(step, {"epoch": self._schedule.epoch_of(step), **values})


def _main_losses(means: Mapping[str, float]) -> str:
    """Returns the detection losses under plain names, and the sum of all that the teacher adds."""
    sums: dict[str, float] = {}
    for name, value in means.items():
        if name.startswith("loss/") and name != "loss/total":
            plain = _PLAIN_NAMES.get(name.removeprefix("loss/"), "distillation")
            sums[plain] = sums.get(plain, 0.0) + value
    return " ".join(f"{name} {value:.2f}" for name, value in sums.items())


def _listed(means: Mapping[str, float], prefix: str, style: str) -> str:
    return " ".join(
        f"{name.removeprefix(prefix)} {value:{style}}" for name, value in means.items() if name.startswith(prefix)
    )
