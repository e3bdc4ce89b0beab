"""Training a student, with or without a teacher, and checking a run without training it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from loguru import logger
from torch import nn

from yolox_distill.assembly import int8_training
from yolox_distill.assembly.data import labelled_only
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.parts import run_folder, training_sizes
from yolox_distill.assembly.resolve import Plan, resolve
from yolox_distill.assembly.resume import continues_in, float32_islands, resume
from yolox_distill.assembly.run import assemble
from yolox_distill.distributed import ALONE, World
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.scores import Scores, percent
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.training.compiling import compiled
from yolox_distill.training.folder import RunFolder, RunLog
from yolox_distill.training.loop import LoopSettings, TeacherScore, TrainingLoop
from yolox_distill.training.monitor import Monitor
from yolox_distill.training.pictures import Pictures
from yolox_distill.training.preflight import Preflight
from yolox_distill.training.trackers import Tracker, open_trackers

_GPU_SECONDS_BETWEEN_SAVES = 30.0  # An epoch there may take no longer than a save.


@dataclass(frozen=True)
class TrainResult:
    """Where a finished run is, and how well it did."""

    folder: Path
    best_checkpoint: Path
    best_ap: float | None  # a fraction, on the validation split; None where there is none
    best_epoch: int
    final_ap: float | None
    teacher_ap: float | None  # on at most `teacher_check_images` of that split; None where it was not scored
    seed: int
    seconds: float  # in the loop, over all restarts
    best_agreement: float | None = None  # with the teacher, in place of an AP
    start: str = "from scratch"  # or, say, "from yolox-nano" or "pruned from teacher.pth"
    methods: tuple[str, ...] = ()  # the distillation methods that ran
    stopped_distilling: int | None = None  # the epoch after which they stopped, the teacher being overtaken


def train(exp: Exp, options: TrainOptions, world: World = ALONE, like: Mapping[str, Any] | None = None) -> TrainResult:
    """Runs `exp`, which is left as it was. Nothing is written until every check has passed.

    `like` is as in `resolve`.
    """
    exp, options = int8_training.prepared(exp, options)
    folder = run_folder(checked_copy(exp))
    with ExitStack() as stack:
        stack.enter_context(random_state_kept(options.precision().device))
        log = stack.enter_context(RunLog())
        if world.is_main:
            stack.enter_context(folder.locked())
        plan = resolve(exp, options, world, like)
        loop, _ = _build_loop(plan)

        trackers: list[Tracker] = []
        if world.is_main:
            folder.open(resume=continues_in(folder, plan.resumed))
            log.open(folder.log)
            settings = plan.record["settings"]
            logger.bind(file_only=True).info(f"Settings: {settings}")
            step, uploads = loop.progress.step, options.upload_pictures
            trackers = stack.enter_context(open_trackers(options.tracker, folder, step, settings, uploads))
        world.gather(None)  # The others wait for the folder.
        if options.compile:
            logger.info("Compiling: the first steps take minutes")
            teachers = [member.network for member in plan.teacher.members] if plan.teacher else []
            stack.enter_context(compiled([plan.model.student, *teachers], len(training_sizes(plan.exp)) > 1))
        if options.cache != "off":
            stack.enter_context(_cached_images(plan, folder))

        schedule, batch_size, figure = plan.schedule, plan.exp.batch_size, plan.data.figure_name
        logger.info(f"{schedule.epochs} epochs, {schedule.steps} steps of {batch_size} images, into {folder.path}")
        pictures = _pictures(plan, folder) if world.is_main else None
        progress = loop.run(Monitor(schedule, batch_size, trackers, world.is_main, figure, pictures))
        best = (progress.best_ap or 0.0) if len(plan.evaluator.annotations.boxes) else None
        beside = "" if plan.teacher_ap is None else f" (the teacher: {100 * plan.teacher_ap:.2f})"
        logger.success(
            f"Training is done. Best {figure} {percent(best)}{beside}, in epoch {progress.best_epoch}: {folder.best}"
        )
    is_ap = plan.data.dataset is not None
    return TrainResult(
        folder.path,
        folder.best,
        best if is_ap else None,
        progress.best_epoch,
        progress.ap or 0.0 if is_ap else None,
        plan.teacher_ap,
        loop.settings.seed,
        progress.seconds,
        None if is_ap else best,
        str(plan.start),
        (*plan.model.losses, *["lad"] * plan.model.teacher_assigns),
        schedule.epoch_of(progress.overtook_at) if progress.overtook_at and plan.stops_when_overtaken else None,
    )


def doctor(exp: Exp, options: TrainOptions, world: World = ALONE) -> Preflight:
    """Does all that `train` does before its first step, and returns the check's result. No run folder is touched."""
    with random_state_kept(options.precision().device):
        return _build_loop(resolve(*int8_training.prepared(exp, options), world))[1]


def _build_loop(plan: Plan) -> tuple[TrainingLoop, Preflight]:
    exp, folder = plan.exp, run_folder(plan.exp)
    if not continues_in(folder, plan.resumed):
        folder.check_replaceable()
    plan.evaluator.check_images(plan.world)
    trainer, checked = assemble(plan)
    settings = LoopSettings(
        seed=plan.record["settings"]["seed"],
        print_interval=exp.print_interval,
        eval_interval=exp.eval_interval,
        save_minutes=exp.save_minutes,
        least_seconds_between_saves=_GPU_SECONDS_BETWEEN_SAVES * (plan.precision.device.type == "cuda"),
        cuda_graph=plan.options.cuda_graph,
        history=exp.max_history_ckpts if exp.save_history_ckpt else 0,
        patience=exp.patience,
        max_bad_steps=exp.max_bad_steps,
        figure_name=plan.data.figure_name,
        teacher_score=_teacher_score(plan),
        loader_after_overtaking=labelled_only(plan.loader, plan.world) if plan.stops_when_overtaken else None,
        has_large_filters=plan.normalises_filters,
        validates_start=plan.options.int8,
        info=plan.info,
        provenance=plan.record | {"islands": float32_islands(plan.model)},
    )
    loop = TrainingLoop(trainer, plan.loader, plan.schedule, _scoring(plan, plan.evaluator), folder, settings)
    if plan.resumed:
        resume(loop, plan.resumed)
    return loop, checked


def _scoring(plan: Plan, evaluator: Evaluator) -> Callable[[nn.Module], Scores]:
    # In float32: a young network's lagging statistics can overflow half, and `eval` then repeats the figure.
    evaluator = replace(evaluator, may_overflow=True)
    return partial(evaluator.evaluate, precision=Precision(plan.precision.device), world=plan.world)


def _teacher_score(plan: Plan) -> TeacherScore | None:
    if plan.teacher_ap is None or plan.options.teaches_itself or not (plan.teacher and plan.teacher.knows_every_class):
        return None
    evaluator = plan.evaluator.on_some_images(plan.exp.teacher_check_images)
    return TeacherScore(plan.teacher_ap, _scoring(plan, evaluator), len(evaluator.annotations) == len(plan.data.val))


@contextmanager
def _cached_images(plan: Plan, folder: RunFolder) -> Iterator[None]:
    file = folder.path / f".image_cache_{plan.world.rank}" if plan.options.cache == "disk" else None
    try:
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
        plan.loader.cache(file, asked=plan.options.cache is not None)
        yield
    finally:
        for written in file.parent.glob(f"{file.name}_*") if file else ():
            with suppress(OSError):
                written.unlink()


def _pictures(plan: Plan, folder: RunFolder) -> Pictures:
    teacher = plan.teacher.predict if plan.teacher and plan.teacher.knows_every_class else None
    labelled, size = plan.data.dataset is not None, plan.teacher_test_size
    return Pictures(folder.pictures, plan.evaluator, plan.precision, teacher, labelled=labelled, teacher_size=size)
