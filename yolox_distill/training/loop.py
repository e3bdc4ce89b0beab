"""The loop around the step: logging, evaluating, saving and stopping."""

import signal
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from loguru import logger
from torch import nn

from yolox_distill.checkpoint.contents import Checkpoint, ModelInfo, save_checkpoint
from yolox_distill.data.loading.loader import BatchLoader
from yolox_distill.errors import Interrupted, Paused, UserError
from yolox_distill.evaluators.scores import Scores
from yolox_distill.models.filter_scale import within_half_range
from yolox_distill.progress import details
from yolox_distill.signals import StopRequest
from yolox_distill.structures import Batch
from yolox_distill.training.fading import ActivationFade
from yolox_distill.training.folder import RunFolder
from yolox_distill.training.graphs import GraphedStep
from yolox_distill.training.monitor import Monitor, StepMeter
from yolox_distill.training.optimizer import forget_gradients
from yolox_distill.training.preflight import diagnose
from yolox_distill.training.schedule import Schedule, StepPlan
from yolox_distill.training.trainer import Trainer

# More skipped steps in a row than a loss scale backing off explains.
_SUSPECT_STREAK = 5
# A student within this share of its teacher's AP at the start of a run will pass it unaided, but level off if taught.
_OVERTAKING_MARGIN = 0.1
_STEPS_BETWEEN_EXCHANGES = 5  # of signals, for which every rank waits on the slowest


@dataclass(frozen=True)
class TeacherScore:
    """The teacher's validation AP, and the function that scores the student on the same images to compare."""

    ap: float
    evaluate: Callable[[nn.Module], Scores]  # on the images that gave that AP
    is_whole_split: bool


@dataclass(frozen=True)
class LoopSettings:
    """When the loop logs, validates, saves and stops, and what it writes into checkpoints."""

    seed: int
    print_interval: int = 10  # steps
    eval_interval: int = 10  # epochs
    save_minutes: float | None = None
    least_seconds_between_saves: float = 0.0  # for the ends of epochs without a validation
    cuda_graph: bool = False
    history: int = 0  # how many evaluated epochs' checkpoints to keep
    patience: int | None = None  # epochs
    max_bad_steps: int = 30
    figure_name: str = "AP"  # what the validation figure is called, in the log and in checkpoints
    teacher_score: TeacherScore | None = None
    loader_after_overtaking: BatchLoader | None = None  # of labelled images alone; None where distillation goes on
    has_large_filters: bool = False  # whose statistics must be brought into float16's range to be deployed
    fade: ActivationFade | None = None
    validates_start: bool = False  # and keeps it as the best until an epoch beats it
    info: ModelInfo = field(default_factory=ModelInfo)
    provenance: Mapping[str, Any] = field(default_factory=dict)  # saved as it is, under "run"


@dataclass
class Progress:
    """How far a run has come. It is saved in the latest checkpoint."""

    step: int = 0  # finished steps, skipped ones included
    ap: float | None = None  # at the last evaluation
    best_ap: float | None = None
    best_epoch: int = 0
    out_of_patience: bool = False
    seconds: float = 0.0
    overtook_at: int | None = None  # the step after which the student had caught up with its teacher


class TrainingLoop:
    """Runs a trainer's steps over the schedule, and logs, validates and saves between them."""

    def __init__(
        self,
        trainer: Trainer,
        loader: BatchLoader,
        schedule: Schedule,
        evaluate: Callable[[nn.Module], Scores],
        folder: RunFolder,
        settings: LoopSettings,
    ) -> None:
        self.trainer, self.loader, self.schedule, self.evaluate = trainer, loader, schedule, evaluate
        self.folder, self.settings, self.world = folder, settings, trainer.world
        self.progress = Progress()
        self.best_scores: Scores | None = None  # of the best checkpoint, unless that is from before a restart
        self._meter = StepMeter(trainer.precision.device, self.world)
        self._saved_at = time.monotonic()

    def restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.contents["training"]
        self.trainer.load_state_dict(state["trainer"], checkpoint.weights)
        self._meter.load_state_dict(state["meter"])
        self.progress = Progress(**state["progress"])

    def run(self, monitor: Monitor, goes_on: Callable[[float], bool] | None = None) -> Progress:
        """Trains to the end. `goes_on` is told the epochs done, at the start and after each, and may pause the run."""
        progress = self.progress
        progress.out_of_patience = self._out_of_patience()
        steps = range(progress.step, progress.step if progress.out_of_patience else self.schedule.steps)
        take_step = GraphedStep(self.trainer).step if self.settings.cuda_graph else self.trainer.step
        self._saved_at = time.monotonic()
        with (
            StopRequest(self.world.is_main) as stop,
            monitor.running(progress.step, progress.ap, progress.best_ap),
            closing(self._batches(steps)) as batches,
        ):
            if self.settings.validates_start and progress.step == 0:
                self._validate(0, monitor)
            if not self.world.gather(self.folder.latest.exists())[0]:
                self._save_latest()
            for step in steps:
                is_due = step == steps.start or step % self.schedule.steps_per_epoch == 0
                if goes_on and is_due and not goes_on(step / self.schedule.steps_per_epoch):
                    self._save_latest()
                    raise Paused(f"The run is paused after step {step}, to go on with another length.")
                if step == self.schedule.mosaic_steps:
                    details.info("Closing phase: no mosaic or mixup from here on, and the L1 term joins the loss")
                batch = monitor.next_batch(batches)
                if step == 0:
                    monitor.show_first_batch(batch)
                self._seed_step(step)
                if self.settings.fade:
                    self.settings.fade.advance_to(step, self.schedule.steps)
                self._meter.add(take_step(batch, self._plan(step)))
                progress.step += 1
                monitor.stepped(progress.step)
                self._after_step(batch, monitor, stop)
                if progress.out_of_patience:
                    figure, patience = self.settings.figure_name, self.settings.patience
                    logger.info(f"Stopping early: no better {figure} in the {patience} epochs of patience")
                    break
        if progress.best_ap is None:
            self._validate(self.schedule.epochs, monitor)
        return progress

    def _loader_after_overtaking(self) -> BatchLoader | None:
        """Returns the loader to go on with if distillation has stopped for good, and else None."""
        return self.settings.loader_after_overtaking if self.progress.overtook_at is not None else None

    def _batches(self, steps: range) -> Generator[Batch]:
        while steps:
            loader = self._loader_after_overtaking() or self.loader
            with closing(loader.load(steps)) as batches:
                while steps and loader is (self._loader_after_overtaking() or self.loader):
                    yield next(batches)
                    steps = steps[1:]

    def _plan(self, step: int) -> StepPlan:
        plan = self.schedule.at(step)
        return replace(plan, distill_scale=0.0, measure_shares=False) if self._loader_after_overtaking() else plan

    def _seed_step(self, step: int) -> None:
        """Seeds torch from the step number, so that resuming needs no random state for dropout or random masks."""
        seed = int(np.random.SeedSequence([self.settings.seed, step, self.world.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.trainer.precision.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _after_step(self, batch: Batch, monitor: Monitor, stop: StopRequest) -> None:
        step, schedule, settings = self.progress.step, self.schedule, self.settings
        epoch, epoch_over, last = (
            schedule.epoch_of(step),
            step % schedule.steps_per_epoch == 0,
            step == schedule.steps,
        )
        if step % settings.print_interval == 0 or last:
            reading = self._meter.read(self.trainer.loss_scale)
            size, downscaling = (batch.images.shape[1], batch.images.shape[2]), self.trainer.model.downscaling
            size = downscaling.student_sizes[size] if downscaling else size
            monitor.report_steps(step, reading, float(schedule.at(step - 1).rate), size)
            if reading.streak >= settings.max_bad_steps or (last and reading.streak >= min(step, _SUSPECT_STREAK)):
                self._give_up(batch, reading.streak)
        validates = last or self._is_validation_due()
        if validates:
            self._look_for_overtaking(self._validate(epoch, monitor))
        elif epoch_over and epoch.bit_count() == 1:
            # Also after epochs 1, 2, 4 and so on, since a weak teacher does its harm long before a validation is due.
            self._look_for_overtaking(None)

        if self.world.size > 1 and not epoch_over and step % _STEPS_BETWEEN_EXCHANGES:
            return
        wait = settings.least_seconds_between_saves if epoch_over else np.inf
        is_late = time.monotonic() - self._saved_at >= min(wait, 60 * (settings.save_minutes or np.inf))
        signalled, due = self.world.highest(stop.signal_number, is_late)
        if (validates or due or signalled) and self._meter.streak() < _SUSPECT_STREAK:
            self._save_latest()
        if signalled and not last:
            self.world.gather(None)  # A rank that left now could get rank 0 killed in the middle of its save.
            raise Interrupted(f"Stopped by {signal.Signals(signalled).name} after step {step}.", signalled)

    def _give_up(self, batch: Batch, streak: int) -> None:
        trainer = self.trainer
        part, plan = batch.split(trainer.accumulate)[0], self._plan(self.progress.step - 1)
        raise UserError(
            f"Training stopped at step {self.progress.step}: the last {streak} steps were not finite. "
            f"{diagnose(trainer.model, trainer.teacher, part, plan, trainer.precision)} "
            f"The last good checkpoint is {self.folder.latest}."
        )

    def _validate(self, epoch: int, monitor: Monitor) -> Scores:
        progress, network = self.progress, self.trainer.deployable()
        if self.settings.has_large_filters:
            network = within_half_range(network)
        scores = self.evaluate(network)
        progress.ap = scores.ap
        paths = [self.folder.history(epoch)] if self.settings.history else []
        if progress.best_ap is None or scores.ap > progress.best_ap or scores.figures["AP"] is None:
            progress.best_ap, progress.best_epoch = scores.ap, epoch
            self.best_scores = scores
            paths.append(self.folder.best)
        progress.out_of_patience = self._out_of_patience()
        monitor.report_scores(progress.step, scores, progress.best_ap)
        # Before the latest checkpoint: a run killed in between then writes these again.
        if self.world.is_main:
            figure = {self.settings.figure_name.lower(): scores.ap}
            for path in paths:
                save_checkpoint(path, network, self.settings.info, epoch=epoch, **figure, run=self.settings.provenance)
            if self.settings.history:
                self.folder.trim_history(self.settings.history)
        monitor.show_validation(progress.step, network)
        return scores

    def _look_for_overtaking(self, validation: Scores | None) -> None:
        """Notes when the student's AP first reaches the teacher's, which ends the default recipe's distillation."""
        teacher_score, stops = self.settings.teacher_score, self.settings.loader_after_overtaking is not None
        if teacher_score is None or self.progress.overtook_at is not None or not (validation or stops):
            return
        ap = (
            validation
            if validation and teacher_score.is_whole_split
            else teacher_score.evaluate(self.trainer.deployable())
        ).ap
        margin = _OVERTAKING_MARGIN * (1 - self.progress.step / self.schedule.steps) if stops else 0.0
        if ap <= teacher_score.ap * (1 - margin):
            return
        self.progress.overtook_at = self.progress.step
        if stops:
            forget_gradients(self.trainer.optimizer)
        verb = "has overtaken" if ap > teacher_score.ap else "is about to overtake"
        logger.info(
            f"The student {verb} its teacher on validation: "
            f"AP {100 * ap:.2f} to {100 * teacher_score.ap:.2f}. "
            + (
                "Distillation stops here."
                if stops
                else "Distillation goes on as it was asked for, and may hold it back."
            )
        )

    def _is_validation_due(self) -> bool:
        """Returns whether an epoch has just ended that is a multiple of `eval_interval`, or in the closing phase."""
        epoch, into_epoch = divmod(self.progress.step, self.schedule.steps_per_epoch)
        is_closing = self.progress.step > self.schedule.mosaic_steps
        return not into_epoch and (epoch % self.settings.eval_interval == 0 or is_closing)

    def _out_of_patience(self) -> bool:
        progress, patience = self.progress, self.settings.patience
        waited = progress.step // self.schedule.steps_per_epoch - progress.best_epoch
        return bool(patience and self._is_validation_due() and progress.best_ap is not None and waited >= patience)

    def _save_latest(self) -> None:
        now = time.monotonic()
        self.progress.seconds += now - self._saved_at
        self._saved_at = now
        network = self.trainer.deployable()
        state = {
            "progress": asdict(self.progress),
            "trainer": self.trainer.state_dict(),
            "meter": self._meter.state_dict(),
        }
        if self.world.is_main:
            epoch = self.progress.step // self.schedule.steps_per_epoch
            save_checkpoint(
                self.folder.latest,
                network,
                self.settings.info,
                epoch=epoch,
                run=self.settings.provenance,
                training=state,
            )
