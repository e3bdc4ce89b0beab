"""What a checkpoint records about its run, and continuing that run from it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from loguru import logger

from yolox_distill.assembly.options import TrainOptions
from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.checkpoint.weights import for_plain_input, load_strictly
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.settings import setting, setting_types
from yolox_distill.precision import float32_function
from yolox_distill.precision.pins import is_float32_island
from yolox_distill.training.folder import RunFolder
from yolox_distill.training.loop import TrainingLoop
from yolox_distill.training.model import TrainingModel
from yolox_distill.training.optimizer import load_fitting_state
from yolox_distill.training.preflight import layers_by_role

# These settings leave the weights as they are. The data and the start count by their contents, so they may move.
_NO_PART_OF_IDENTITY = {
    *("print_interval", "max_bad_steps", "teacher_check_images", "fp32_modules", "teacher_fp32_modules"),
    *("output_dir", "exp_name", "save_minutes", "save_history_ckpt", "max_history_ckpts", "data_num_workers"),
    *("data_dir", "train_ann", "val_ann", "test_ann", "use_sample_data", "unlabeled_dir", "pretrained"),
}
_NEED_A_TEACHER = ("distill", "teacher", "lad", "unlabeled")
_MEANT_TO_CHANGE = ("max_epoch", "patience", "eval_interval")
_CHANGE_WITH_A_WARNING = ("precision", "ranks")


def recorded_settings(exp: Exp) -> dict[str, Any]:
    """Returns the Exp's part of a run's record. Its own settings are text, without the addresses of objects."""
    return {
        "settings": {key: setting(exp, key) for key in setting_types()},
        "own_settings": {key: re.sub(r" at 0x[0-9a-fA-F]+", "", repr(getattr(exp, key))) for key in exp.own_settings()},
    }


def identity(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of a run's record that make it the run that it is."""
    settings = {
        key: value
        for key, value in record["settings"].items()
        if key not in _NO_PART_OF_IDENTITY
        and (record["teacher"] or key == "teacher_size" or not key.startswith(_NEED_A_TEACHER))
        and ("int8" in record or not key.startswith("int8_"))
    }
    made = ("accumulate", "precision", "ranks", "legacy_teacher", "losses", "train_data", "val_data")
    teacher = {"teacher": record["teacher"] and record["teacher"]["sha256"]}
    start = {}
    if "start" in record:
        start = {"start": record["start"]["sha256"], "stops_when_overtaken": record["stops_when_overtaken"]}
    # Only where they apply, so that a comparison still finds the runs that it made without them.
    optional = {key: record.get(key) for key in ("teacher_orders", "standardised")}
    optional["start_order"] = record.get("start", {}).get("classes")
    start |= {key: value for key, value in optional.items() if value}
    return teacher | start | settings | record.get("own_settings", {}) | {key: record[key] for key in made}


def refuse_changes(saved: Mapping[str, Any], current: Mapping[str, Any], path: Path, allow_changes: bool) -> None:
    """Stops a run that differs from the saved one, or warns where it may go on."""

    def teacher(record: Mapping[str, Any]) -> str:
        return "{path} (sha256 {sha256:.12})".format(**record["teacher"]) if record["teacher"] else "none"

    before, now = {"teacher_size": None} | identity(saved), identity(current)
    changes = {
        key: f"{key} was {before[key]!r}, is {value!r}"
        for key, value in now.items()
        if before.get(key, value) != value and key not in _MEANT_TO_CHANGE
    }
    changes |= {key: f"{key} was {before[key]}, is {now[key]}" for key in _CHANGE_WITH_A_WARNING if key in changes}
    for key, which in (("train_files", "training or unlabelled"), ("val_files", "validation")):
        if saved.get(key, current[key]) != current[key]:
            changes[key] = f"the files of the {which} images, or their crowd or difficult marks, have changed"
    if "teacher" in changes:
        changes["teacher"] = f"the teacher was {teacher(saved)}, is {teacher(current)}"
    listed = "; ".join(changes.values())
    if changes.keys() - _CHANGE_WITH_A_WARNING and not allow_changes:
        raise UserError(
            f"This is not the run that {path} saved: {listed}. Resume with the same arguments, or add --allow-changes."
        )
    if changes:
        logger.warning(f"The run goes on with changes, so it will differ from an unbroken one: {listed}")


def find_resume_checkpoint(folder: RunFolder, options: TrainOptions) -> Checkpoint:
    """Returns the folder's latest checkpoint, or the one after -c, unless that is just what the run started from."""
    latest = load_checkpoint(folder.latest) if folder.latest.exists() else None
    named = options.checkpoint
    if latest and (named is None or _started_from(latest.contents.get("run", {}), named)):
        return latest
    if named is None:
        raise UserError(f"There is no {folder.latest} to resume. Check -expn and output_dir, or leave --resume out.")
    checkpoint = load_checkpoint(named)
    if not _has_training_state(checkpoint):
        raise UserError(
            f"{named} holds weights but no training state. Resume from a latest_ckpt.pth, or leave --resume out "
            "to fine-tune these weights."
        )
    return checkpoint


def _started_from(record: Mapping[str, Any], named: Path) -> bool:
    """Returns whether -c is only there because the command that began the run is repeated, wherever that is now."""
    if not record.get("started_from"):
        return False
    started, typed = Path(record["started_from"]), tuple(part for part in named.parts if part != "..")
    if named.resolve() == started or started.parts[-len(typed) :] == typed:
        return True
    if not named.is_file():
        return False
    if sha256 := record.get("start", {}).get("sha256"):
        return bool(file_hash(named) == sha256)
    return named.name == started.name and not _has_training_state(load_checkpoint(named))


def _has_training_state(checkpoint: Checkpoint) -> bool:
    return "training" in checkpoint.contents or "start_epoch" in checkpoint.contents


def with_moved_teachers(options: TrainOptions, folder: RunFolder, saved: Mapping[str, Any]) -> TrainOptions:
    """Returns the options of a resumed run, with teachers from the folder that it moved aside found there again."""

    def found(name: str | Path) -> str | Path:
        path, own = Path(name).resolve(), folder.path.resolve()
        if not (saved.get("teacher") and path.is_relative_to(own)):
            return name
        moved = [file for aside in folder.moved_aside() if (file := aside / path.relative_to(own)).is_file()]
        same = [file for file in (path, *moved) if file.is_file() and file_hash(file) == saved["teacher"]["sha256"]]
        return next(iter((*same, *moved)), name)

    return replace(
        options, teacher=list(map(found, options.teachers)), teacher_exp=list(map(found, options.teacher_exps))
    )


def continues_in(folder: RunFolder, resumed: Checkpoint | None) -> bool:
    """Returns whether the run resumes its own folder. Any other starts a new one, and overwrites nothing."""
    return bool(resumed and resumed.is_ours and resumed.path.resolve() == folder.latest.resolve())


def float32_islands(model: TrainingModel) -> list[str]:
    return [path for path, layer in layers_by_role(model, None).named_modules() if is_float32_island(layer)]


def load_saved_student(model: TrainingModel, checkpoint: Checkpoint, *, legacy: bool) -> None:
    """Gives the student its saved weights and float32 islands."""
    if checkpoint.is_ours:
        for path, layer in layers_by_role(model, None).named_modules():
            if path in checkpoint.contents["run"]["islands"]:
                float32_function(layer)
    elif legacy:
        checkpoint = for_plain_input(checkpoint)
    load_strictly(model.student, checkpoint, "Resume with the Exp and the overrides that made it.")


def resume(loop: TrainingLoop, checkpoint: Checkpoint) -> None:
    """Takes the loop to the step at which the checkpoint was saved."""
    if checkpoint.is_ours:
        loop.restore(checkpoint)
    else:
        _resume_from_yolox(loop, checkpoint)
    has_best = continues_in(loop.folder, checkpoint) and loop.world.gather(loop.folder.best.exists())[0]
    saved, current = checkpoint.contents.get("run", {}), loop.settings.provenance
    if not (has_best and all(saved.get(key, current[key]) == current[key] for key in ("val_data", "val_files"))):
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
