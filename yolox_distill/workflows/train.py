"""Training a student, with or without a teacher."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from loguru import logger

from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.resume import continues_in, find_resume_checkpoint, prepare_to_resume, provenance, resume
from yolox_distill.assembly.run import Assembly, assemble, cached_images, compile_networks
from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.distributed import ALONE, World
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.training.folder import RunFolder, RunLog
from yolox_distill.training.loop import LoopSettings, TrainingLoop
from yolox_distill.training.monitor import Monitor
from yolox_distill.training.pictures import Pictures
from yolox_distill.training.preflight import Preflight
from yolox_distill.training.trackers import Tracker, check_installed, open_trackers


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    best_checkpoint: Path
    best_ap: float | None  # a fraction, on the validation split; None where there is none
    best_epoch: int
    final_ap: float | None
    teacher_ap: float | None  # on at most `teacher_check_images` of that split; None where it was not scored
    seed: int
    seconds: float  # in the loop, over all restarts
    best_agreement: float | None = None  # with the teacher, in place of an AP


def train(exp: Exp, options: TrainOptions, world: World = ALONE) -> TrainResult:
    """Runs `exp`, which is left as it was. Nothing is written until every check has passed."""
    exp = checked_copy(exp)
    folder = _run_folder(exp)
    check_installed(options.tracker)
    precision = Precision.choose(options.device, fp16=options.fp16, bf16=options.bf16)
    with ExitStack() as stack:
        stack.enter_context(random_state_kept(precision.device))
        log = stack.enter_context(RunLog())
        if world.is_main:
            stack.enter_context(folder.locked())
        assembly, resumed, checked = _prepare(exp, options, precision, world)
        teacher_ap = assembly.score_teacher()
        loop = _build_loop(assembly, folder, resumed, checked)

        trackers: list[Tracker] = []
        if world.is_main:
            folder.open(resume=continues_in(folder, resumed))
            log.open(folder.log)
            settings = loop.settings.provenance["settings"]
            logger.bind(file_only=True).info(f"Settings: {settings}")
            trackers = stack.enter_context(open_trackers(options.tracker, folder, loop.progress.step, settings))
        world.gather(None)  # The others wait for the folder.
        if options.compile:
            compile_networks(assembly)
        if options.cache:
            stack.enter_context(cached_images(assembly, folder))

        logger.info(
            f"{exp.max_epoch} epochs, {loop.schedule.steps} steps of {exp.batch_size} images, into {folder.path}"
        )
        figure, pictures = assembly.data.figure_name, _pictures(assembly, folder) if world.is_main else None
        progress = loop.run(Monitor(loop.schedule, exp.batch_size, trackers, world.is_main, figure, pictures))
        best = progress.best_ap or 0.0
        beside = "" if teacher_ap is None else f" (the teacher: {100 * teacher_ap:.2f})"
        logger.success(
            f"Training is done. Best {figure} {100 * best:.2f}{beside}, in epoch {progress.best_epoch}: {folder.best}"
        )
    is_ap = assembly.data.dataset is not None
    return TrainResult(
        folder.path,
        folder.best,
        best if is_ap else None,
        progress.best_epoch,
        progress.ap or 0.0 if is_ap else None,
        teacher_ap,
        assembly.seed,
        progress.seconds,
        None if is_ap else best,
    )


def doctor(exp: Exp, options: TrainOptions, world: World = ALONE) -> Preflight:
    """All that `train` checks before its first step. No run folder is touched."""
    precision = Precision.choose(options.device, fp16=options.fp16, bf16=options.bf16)
    with random_state_kept(precision.device):
        assembly, _, checked = _prepare(checked_copy(exp), options, precision, world)
        assembly.score_teacher()
    return checked


def _run_folder(exp: Exp) -> RunFolder:
    return RunFolder(Path(exp.output_dir).expanduser() / (exp.exp_name or type(exp).__name__.lower()))


def _prepare(
    exp: Exp, options: TrainOptions, precision: Precision, world: World
) -> tuple[Assembly, Checkpoint | None, Preflight]:
    resumed = find_resume_checkpoint(_run_folder(exp), options) if options.resume else None
    saved_run = resumed.contents["run"] if resumed and resumed.is_ours else {}
    if saved_run and exp.seed is None:
        exp.seed = saved_run["settings"]["seed"]
    start = load_checkpoint(options.checkpoint) if options.checkpoint and not resumed else None
    fine_tuning = bool(start or saved_run.get("fine_tuning"))
    if fine_tuning and exp.fine_tune_lr_per_img and not exp.was_overridden("basic_lr_per_img"):
        exp.basic_lr_per_img = exp.fine_tune_lr_per_img
        logger.info(f"Fine-tuning at fine_tune_lr_per_img: a peak rate of {exp.basic_lr_per_img * exp.batch_size:g}")
    assembly = assemble(exp, options, precision, world, start, fine_tuning)
    if resumed:
        prepare_to_resume(assembly, _run_folder(exp), resumed)
    return assembly, resumed, assembly.check()


def _build_loop(assembly: Assembly, folder: RunFolder, resumed: Checkpoint | None, checked: Preflight) -> TrainingLoop:
    exp = assembly.exp
    settings = LoopSettings(
        seed=assembly.seed,
        print_interval=exp.print_interval,
        eval_interval=exp.eval_interval,
        save_minutes=exp.save_minutes,
        history=exp.max_history_ckpts if exp.save_history_ckpt else 0,
        patience=exp.patience,
        max_bad_steps=exp.max_bad_steps,
        figure_name=assembly.data.figure_name,
        info=assembly.info,
        provenance=provenance(assembly, folder, resumed),
    )
    # In float32: a young network's lagging statistics can overflow half, and `eval` then repeats the figure.
    evaluate = partial(
        assembly.evaluator.evaluate, precision=Precision(assembly.precision.device), world=assembly.world
    )
    loop = TrainingLoop(
        assembly.trainer(checked.loss_scale), assembly.loader, assembly.schedule, evaluate, folder, settings
    )
    if resumed:
        resume(loop, resumed)
    return loop


def _pictures(assembly: Assembly, folder: RunFolder) -> Pictures:
    loaded = assembly.loaded_teacher
    teacher = loaded.teacher.predict if loaded and loaded.knows_every_class else None
    labelled = assembly.data.dataset is not None
    return Pictures(folder.pictures, assembly.evaluator, assembly.precision, teacher, labelled=labelled)
