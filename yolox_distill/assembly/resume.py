"""What a checkpoint records about its run, and continuing that run from it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loguru import logger

from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.run import Assembly
from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.checkpoint.weights import for_plain_input, load_strictly
from yolox_distill.data.loading.source import fingerprint
from yolox_distill.errors import UserError
from yolox_distill.exp.settings import setting_types
from yolox_distill.precision import float32_function
from yolox_distill.precision.pins import is_float32_island
from yolox_distill.training.folder import RunFolder
from yolox_distill.training.loop import TrainingLoop
from yolox_distill.training.optimizer import load_fitting_state
from yolox_distill.training.preflight import layers_by_role

# These leave the weights as they are, or are meant to change. The data is compared by its contents.
_FREE_TO_CHANGE = {
    *("max_epoch", "patience", "eval_interval", "print_interval", "max_bad_steps", "teacher_check_images"),
    *("output_dir", "exp_name", "save_minutes", "save_history_ckpt", "max_history_ckpts", "data_num_workers"),
    *("data_dir", "train_ann", "val_ann", "test_ann", "use_sample_data", "fp32_modules", "teacher_fp32_modules"),
    "unlabeled_dir",
}
_NEED_A_TEACHER = ("distill", "teacher", "lad", "unlabeled")


def decisive(settings: Mapping[str, Any], *, with_teacher: bool) -> dict[str, Any]:
    """The settings that a run's weights depend on."""
    return {
        key: value
        for key, value in settings.items()
        if key not in _FREE_TO_CHANGE and (with_teacher or not key.startswith(_NEED_A_TEACHER))
    }


def find_resume_checkpoint(folder: RunFolder, options: TrainOptions) -> Checkpoint:
    """The folder's latest checkpoint, or the one after -c, unless that is just what the run started from."""
    latest = load_checkpoint(folder.latest) if folder.latest.exists() else None
    named = options.checkpoint
    if latest and (named is None or str(named.resolve()) == latest.contents.get("run", {}).get("started_from")):
        return latest
    if named is None:
        raise UserError(f"There is no {folder.latest} to resume. Check -expn and output_dir, or leave --resume out.")
    checkpoint = load_checkpoint(named)
    if "training" not in checkpoint.contents and "start_epoch" not in checkpoint.contents:
        raise UserError(
            f"{named} holds weights but no training state. Resume from a latest_ckpt.pth, or leave --resume out "
            "to fine-tune these weights."
        )
    return checkpoint


def continues_in(folder: RunFolder, resumed: Checkpoint | None) -> bool:
    """Resuming from anywhere else starts a new folder, so that the run that is there is not overwritten."""
    return bool(resumed and resumed.is_ours and resumed.path.resolve() == folder.latest.resolve())


def provenance(assembly: Assembly, folder: RunFolder, resumed: Checkpoint | None) -> dict[str, Any]:
    """Plain values that say how the run was made."""
    options = assembly.options
    started_from = str(options.checkpoint.resolve()) if options.checkpoint else None
    saved = resumed.contents.get("run", {}) if resumed else {}
    teacher = assembly.loaded_teacher
    layers = layers_by_role(assembly.model, None).named_modules()
    return {
        "settings": {key: getattr(assembly.exp, key) for key in setting_types()},
        "own_settings": {key: _stable_text(getattr(assembly.exp, key)) for key in assembly.exp.own_settings()},
        "accumulate": options.accumulate,
        "precision": assembly.precision.name,
        "ranks": assembly.world.size,
        "islands": [path for path, layer in layers if is_float32_island(layer)],
        "started_from": saved["started_from"] if continues_in(folder, resumed) else started_from,
        "fine_tuning": saved.get("fine_tuning", False) if resumed else bool(started_from),
        "legacy_teacher": bool(teacher and options.legacy),
        "teacher": {"path": teacher.name, "sha256": teacher.sha256} if teacher else None,
        "losses": {name: float(loss.loss_weight) for name, loss in assembly.model.losses.items()},
        "train_data": assembly.loader.fingerprint(),
        "val_data": fingerprint(assembly.data.val),
    }


def prepare_to_resume(assembly: Assembly, folder: RunFolder, checkpoint: Checkpoint) -> None:
    """Refuses a run that differs from the saved one, and gives the student its saved weights and islands."""
    if checkpoint.is_ours:
        saved, current = checkpoint.contents["run"], provenance(assembly, folder, checkpoint)
        _compare(saved, current, checkpoint.path, assembly.options.allow_changes)
        layers = dict(layers_by_role(assembly.model, None).named_modules())
        for path in saved["islands"]:
            if path in layers:
                float32_function(layers[path])
    elif assembly.options.legacy:
        checkpoint = for_plain_input(checkpoint)
    load_strictly(assembly.model.student, checkpoint, "Resume with the Exp and the overrides that made it.")


def resume(loop: TrainingLoop, checkpoint: Checkpoint) -> None:
    if checkpoint.is_ours:
        loop.restore(checkpoint)
    else:
        _resume_from_yolox(loop, checkpoint)
    if not continues_in(loop.folder, checkpoint):
        # The best checkpoint so far stays behind, and this folder must get one of its own.
        loop.progress.best_ap = None
    step, steps = loop.progress.step, loop.schedule.steps
    if step > steps:
        epoch = loop.schedule.epoch_of(step)
        raise UserError(
            f"{checkpoint.path} is in epoch {epoch}, past max_epoch {loop.schedule.epochs}. Raise max_epoch."
        )
    logger.info(f"Resuming {checkpoint.path} after step {step} of {steps}")


def _compare(saved: dict[str, Any], current: dict[str, Any], path: Path, allow_changes: bool) -> None:
    def matters(run: dict[str, Any]) -> dict[str, Any]:
        settings = decisive(run["settings"], with_teacher=bool(run["teacher"]))
        return (
            run.get("own_settings", {})
            | settings
            | {key: run[key] for key in ("accumulate", "legacy_teacher", "losses", "train_data", "val_data")}
        )

    def teacher(run: dict[str, Any]) -> str:
        return f"{run['teacher']['path']} (sha256 {run['teacher']['sha256'][:12]})" if run["teacher"] else "none"

    before, now = matters(saved), matters(current)
    changes = [
        f"{key} was {before[key]!r}, is {now[key]!r}" for key in now if key in before and before[key] != now[key]
    ]
    if (saved["teacher"] or {}).get("sha256") != (current["teacher"] or {}).get("sha256"):
        changes.insert(0, f"the teacher was {teacher(saved)}, is {teacher(current)}")
    if changes and not allow_changes:
        raise UserError(
            f"This is not the run that {path} saved: {'; '.join(changes)}. "
            "Resume with the same arguments, or add --allow-changes."
        )
    changes += [
        f"{key} was {saved[key]}, is {current[key]}" for key in ("precision", "ranks") if saved[key] != current[key]
    ]
    if changes:
        logger.warning(f"The run goes on with changes, so it will differ from an unbroken one: {'; '.join(changes)}")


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


def _stable_text(value: Any) -> str:
    """Without the addresses of objects, which differ in every process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
