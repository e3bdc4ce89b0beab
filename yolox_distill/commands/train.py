"""Training a student, with or without a teacher, and checking a run without training it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from yolox_distill.config.options import TrainOptions
from yolox_distill.data.loading.loader import BatchLoader
from yolox_distill.distributed import ALONE, World
from yolox_distill.evaluators.scores import Scores, percent
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.exporting.costs import parameter_count
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.progress import briefly, detailed, details, task
from yolox_distill.report.training import write_run_report
from yolox_distill.run import int8
from yolox_distill.run.build import build_loop
from yolox_distill.run.planning import Run, plan_run
from yolox_distill.run.resume import continues_in
from yolox_distill.text import duration, one_line
from yolox_distill.training.compiling import compiled
from yolox_distill.training.folder import RunLog
from yolox_distill.training.loop import Progress, TrainingLoop
from yolox_distill.training.monitor import Monitor
from yolox_distill.training.pictures import Pictures
from yolox_distill.training.preflight import Preflight
from yolox_distill.training.trackers import Tracker, open_trackers

_NAMED_CLASSES = 4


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
    report: Path | None = None  # report.html, if it was written
    epochs: int = 0  # that it ran, which are fewer than max_epoch where its patience ran out


def train(
    config: RunConfig,
    options: TrainOptions,
    world: World = ALONE,
    *,
    with_report: bool = False,
    goes_on: Callable[[float], bool] | None = None,
) -> TrainResult:
    """Plans, builds and runs a training. Nothing is written until every check has passed."""
    config = int8.settle(config, options)
    folder = config.run_folder
    with ExitStack() as stack:
        stack.enter_context(random_state_kept(options.precision().device))
        log = stack.enter_context(RunLog())
        if world.is_main:
            stack.enter_context(folder.locked())
        run, loop, _ = _checked_run(config, options, world)
        plan = run.plan

        trackers: list[Tracker] = []
        if world.is_main:
            folder.open(resume=continues_in(folder, run.resumed))
            log.open(folder.log)
            details.info(f"Settings: {plan.settings}")
            step, uploads = loop.progress.step, options.upload_pictures
            trackers = stack.enter_context(open_trackers(options.tracker, folder, step, plan.settings, uploads))
        world.gather(None)  # The others wait for the folder.
        if options.compile:
            logger.info("Compiling: the first steps take minutes")
            teachers = [member.network for member in run.teacher.members] if run.teacher else []
            stack.enter_context(compiled([run.student, *teachers], len(plan.training_sizes) > 1))
        if options.cache != "off":
            stack.enter_context(_cached_images(run, loop.loader))

        schedule, batch_size, figure = loop.schedule, run.config.batch_size, run.data.figure_name
        epochs = f"{schedule.epochs} epoch{'s' * (schedule.epochs != 1)}"
        briefly(f"Training for {epochs} in {run.precision}, into {folder.path}").info(
            f"{epochs}, {schedule.steps} steps of {batch_size} images, into {folder.path}"
        )
        pictures = _pictures(run) if world.is_main else None
        monitor = Monitor(schedule, batch_size, trackers, figure, pictures, plan.teacher_ap)
        progress = loop.run(monitor, goes_on)
        best = (progress.best_ap or 0.0) if len(run.evaluator.annotations.boxes) else None
        report = write_run_report(run, loop) if with_report and world.is_main else None
        _log_outcome(run, progress, best, loop.best_scores, report)
    is_ap = run.data.dataset is not None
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
        plan.methods.names,
        schedule.epoch_of(progress.overtook_at) if progress.overtook_at and plan.stops_when_overtaken else None,
        report,
        schedule.epoch_of(progress.step),
    )


def doctor(config: RunConfig, options: TrainOptions, world: World = ALONE) -> Preflight:
    """Does all that `train` does before its first step, and returns the check's result. No run folder is touched."""
    with detailed(), random_state_kept(options.precision().device):
        return _checked_run(int8.settle(config, options), options, world)[2]


def _checked_run(config: RunConfig, options: TrainOptions, world: World) -> tuple[Run, TrainingLoop, Preflight]:
    with task("Reading the data and the networks"):
        run = plan_run(config, options, world)
    briefly(_short_plan(run)).info("\n".join(run.plan.summary()))
    if not continues_in(run.config.run_folder, run.resumed):
        run.config.run_folder.check_replaceable()
    with task("Preparing and checking the first step"):
        run.evaluator.check_images(world)
        return run, *build_loop(run)


def _short_plan(run: Run) -> str:
    plan, (height, width) = run.plan, run.config.eval_size
    network = f"{parameter_count(run.student) / 1e6:.2f} M parameters at {height}x{width} px"
    if plan.teacher:
        is_taught = plan.methods.names or plan.methods.uses_pseudo_labels
        return f"Student: {network}, {'distilled, ' if is_taught else ''}starting {plan.start}"
    return f"Network: {network}, starting {plan.start}"


def _log_outcome(run: Run, progress: Progress, best: float | None, scores: Scores | None, report: Path | None) -> None:
    """Says how well the run did, and what it made."""
    figure, folder, teacher_ap = run.data.figure_name, run.config.run_folder, run.plan.teacher_ap
    beside = "" if teacher_ap is None else f" (the teacher: {percent(teacher_ap)})"
    logger.success(
        f"Training is done. Best {figure} {percent(best)}{beside}, in epoch {progress.best_epoch}. "
        f"It took {duration(progress.seconds)}."
    )
    aps = {name: row["AP"] for name, row in (scores.per_class if scores else {}).items() if row["AP"] is not None}
    lines = {"Model": str(folder.best), **({"Report": str(report)} if report else {}), "Log": str(folder.log)}
    if len(aps) > 1:
        named = sorted(aps, key=aps.__getitem__)[:_NAMED_CLASSES]
        title = "Classes" if len(named) == len(aps) else "Weakest"
        lines = {title: ", ".join(f"{name} {percent(aps[name])}" for name in named)} | lines
    logger.info("\n".join(f"  {title + ':':9}{one_line(text)}" for title, text in lines.items()))


@contextmanager
def _cached_images(run: Run, loader: BatchLoader) -> Iterator[None]:
    file = run.config.run_folder.path / f".image_cache_{run.world.rank}" if run.options.cache == "disk" else None
    try:
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
        loader.cache(file, asked=run.options.cache is not None)
        yield
    finally:
        for written in file.parent.glob(f"{file.name}_*") if file else ():
            with suppress(OSError):
                written.unlink()


def _pictures(run: Run) -> Pictures:
    teacher = run.teacher.predict if run.teacher and run.teacher.knows_every_class else None
    folder, labelled = run.config.run_folder.pictures, run.data.dataset is not None
    return Pictures(
        folder, run.evaluator, run.precision, teacher, labelled=labelled, teacher_size=run.teacher_eval_size
    )
