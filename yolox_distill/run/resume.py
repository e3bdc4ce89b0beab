"""Continuing a run from its checkpoint."""

from dataclasses import replace
from pathlib import Path

from loguru import logger

from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.checkpoint.weights import for_plain_input, load_strictly
from yolox_distill.config.options import TrainOptions
from yolox_distill.data.dataset import Dataset
from yolox_distill.errors import UserError
from yolox_distill.inputs.calibration import SCHEME_KEY
from yolox_distill.precision import float32_function
from yolox_distill.precision.pins import is_float32_island
from yolox_distill.run.plan import Plan
from yolox_distill.training.folder import RunFolder
from yolox_distill.training.loop import TrainingLoop
from yolox_distill.training.model import TrainingModel
from yolox_distill.training.optimizer import load_fitting_state

_CHANGE_WITH_A_WARNING = ("precision", "ranks")


def refuse_changes(saved: Plan, plan: Plan, dataset: Dataset | None, path: Path, allow_changes: bool) -> None:
    """Stops a run that differs from the saved one, or warns where it may go on."""
    changes = plan.changes_since(saved)
    if saved.has_uncorrected_labels and dataset and dataset.has_new_corrections:
        for change in filter(None, (changes.pop("train_data", None), changes.pop("val_data", None))):
            logger.warning(
                f"The labels differ, perhaps only by the corrections noted above, and the run goes on: {change}"
            )
    listed = "; ".join(changes.values())
    if changes.keys() - _CHANGE_WITH_A_WARNING and not allow_changes:
        raise UserError(
            f"This is not the run that {path} saved: {listed}. Resume with the same arguments, or add --allow-changes."
        )
    if changes:
        logger.warning(f"The run goes on with changes, so it will differ from an unbroken one: {listed}")


def find_resume_checkpoint(folder: RunFolder, options: TrainOptions) -> Checkpoint:
    """Returns the folder's latest checkpoint, or the one after -c, unless that is just what the run started from."""
    checkpoint, named = load_checkpoint(folder.latest) if folder.latest.exists() else None, options.checkpoint
    if named and not _started_from(Plan.of(checkpoint), named):
        checkpoint = load_checkpoint(named)
        if not _has_training_state(checkpoint):
            raise UserError(
                f"{named} holds weights but no training state. Resume from a latest_ckpt.pth, or leave --resume out "
                "to fine-tune these weights."
            )
    if checkpoint is None:
        raise UserError(f"There is no {folder.latest} to resume. Check -expn and output_dir, or leave --resume out.")
    was_int8 = checkpoint.is_ours and SCHEME_KEY in checkpoint.contents["run"]
    if was_int8 and not options.int8:
        raise UserError(f"{checkpoint.path} is of a run with --int8. Resume it with that flag.")
    if options.int8 and not was_int8:
        raise UserError(f"{checkpoint.path} is of a float run. To adapt its weights to int8, leave --resume out.")
    return checkpoint


def _started_from(saved: Plan | None, named: Path) -> bool:
    """Returns whether -c is only there because the command that began the run is repeated, wherever that is now."""
    if not (saved and saved.started_from):
        return False
    started, typed = Path(saved.started_from), tuple(part for part in named.parts if part != "..")
    if named.resolve() == started or started.parts[-len(typed) :] == typed:
        return True
    if not named.is_file():
        return False
    if saved.start.sha256:
        return file_hash(named) == saved.start.sha256
    return named.name == started.name and not _has_training_state(load_checkpoint(named))


def _has_training_state(checkpoint: Checkpoint) -> bool:
    return "training" in checkpoint.contents or "start_epoch" in checkpoint.contents


def with_moved_teachers(options: TrainOptions, folder: RunFolder, saved: Plan | None) -> TrainOptions:
    """Returns the options of a resumed run, with teachers from the folder that it moved aside found there again."""

    def found(name: str | Path) -> str | Path:
        path, own = Path(name).resolve(), folder.path.resolve()
        if not (saved and saved.teacher and path.is_relative_to(own)):
            return name
        moved = [file for aside in folder.moved_aside() if (file := aside / path.relative_to(own)).is_file()]
        same = [file for file in (path, *moved) if file.is_file() and file_hash(file) == saved.teacher["sha256"]]
        return next(iter((*same, *moved)), name)

    return replace(
        options, teacher=list(map(found, options.teachers)), teacher_exp=list(map(found, options.teacher_exps))
    )


def continues_in(folder: RunFolder, resumed: Checkpoint | None) -> bool:
    """Returns whether the run resumes its own folder. Any other starts a new one, and overwrites nothing."""
    return bool(resumed and resumed.is_ours and resumed.path.resolve() == folder.latest.resolve())


def float32_islands(model: TrainingModel) -> list[str]:
    return [path for path, layer in model.named_modules() if is_float32_island(layer)]


def load_saved_student(model: TrainingModel, checkpoint: Checkpoint, *, legacy: bool) -> None:
    """Gives the student its saved weights and float32 islands."""
    if checkpoint.is_ours:
        for path, layer in model.named_modules():
            if path in checkpoint.contents["run"]["islands"]:
                float32_function(layer)
    elif legacy:
        checkpoint = for_plain_input(checkpoint)
    load_strictly(model.student, checkpoint, "Resume with the Exp and the overrides that made it.")


def resume(loop: TrainingLoop, checkpoint: Checkpoint, plan: Plan) -> None:
    """Takes the loop to the step at which the checkpoint was saved."""
    if checkpoint.is_ours:
        loop.restore(checkpoint)
    else:
        _resume_from_yolox(loop, checkpoint)
    has_best = continues_in(loop.folder, checkpoint) and loop.world.gather(loop.folder.best.exists())[0]
    saved = Plan.of(checkpoint)
    if not (has_best and saved) or plan.changes_since(saved).keys() & {"val_data", "val_files"}:
        # The best checkpoint so far stayed behind, or was chosen on other images or labels.
        loop.progress.best_ap = None
    step, steps = loop.progress.step, loop.schedule.steps
    if step > steps:
        epoch = loop.schedule.epoch_of(step)
        raise UserError(
            f"{checkpoint.path} is in epoch {epoch}, past max_epoch {loop.schedule.epochs}. Raise max_epoch."
        )
    logger.info(f"Resuming {checkpoint.path} after step {step} of {steps}")


def _resume_from_yolox(loop: TrainingLoop, checkpoint: Checkpoint) -> None:
    contents, trainer = checkpoint.contents, loop.trainer
    loop.progress.step = int(contents["start_epoch"]) * loop.schedule.steps_per_epoch
    if trainer.ema:
        trainer.ema.updates.fill_(loop.progress.step)
    missing = ["the weights behind the EMA", "the loss scale", "the data order", "the best checkpoint"]
    optimizer = contents.get("optimizer")
    has_state = isinstance(optimizer, dict) and optimizer.get("state") and "param_groups" in optimizer
    if not (has_state and load_fitting_state(trainer.optimizer, contents["optimizer"])):
        missing.append("the momentum of weights that it trained otherwise or not at all")
    logger.warning(f"{checkpoint.path} was saved by YOLOX. It lacks, and this run starts afresh: {', '.join(missing)}")
