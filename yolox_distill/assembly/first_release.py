"""Continuing the runs and comparisons of the first release under the defaults that they started with.

That release knew no `pretrained`, pruning or filter norms, never stopped distilling by itself, and left `test_size` and
`random_size` as they were when `input_size` changed.
"""

import hashlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loguru import logger

from yolox_distill.assembly.losses import RecipeTable
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.distill.methods import LAD, method_weights
from yolox_distill.exp import Exp
from yolox_distill.exp.settings import is_own, setting_types

# By whether the teacher knows the student's classes, and how the student starts.
_DEFAULT_RECIPE = {
    (True, "scratch"): ("objectness", "cwd", "backbone", LAD),
    (True, "trained"): ("objectness", "cwd"),
    (False, "scratch"): ("backbone",),
    (False, "trained"): ("backbone",),
}
_NO_PART_OF_NAME = {
    *("print_interval", "max_bad_steps", "teacher_check_images", "fp32_modules", "teacher_fp32_modules"),
    *("output_dir", "exp_name", "save_minutes", "save_history_ckpt", "max_history_ckpts", "data_num_workers"),
    *("test_ann", "use_sample_data", "pretrained", "class_map", "use_crowds", "teacher_size"),
}


def is_first_release(record: Mapping[str, Any]) -> bool:
    """Returns whether a run's record was made under the first release's defaults."""
    return bool(record) and "start" not in record


def default_recipe(exp: Exp) -> RecipeTable | None:
    """Returns that release's table, which also served an Exp file that named the four default methods."""
    return _DEFAULT_RECIPE if exp.distill == Exp.distill and not exp.was_overridden("distill") else None


def restore_defaults(exp: Exp, record: Mapping[str, Any]) -> None:
    """Puts back the one setting that the starter files have changed since, unless it is overridden."""
    if not exp.was_overridden("fine_tune_lr_per_img"):
        exp.fine_tune_lr_per_img = record["settings"]["fine_tune_lr_per_img"]
    logger.info("An earlier release began this run, so it keeps that release's start, sizes and fine_tune_lr_per_img")


def with_corrected_data(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the saved record with today's reading of data that the first release misread, such as repeated rows."""
    changed = {key: current[key] for key in ("train_data", "val_data") if saved[key] != current[key]}
    for key, now in changed.items():
        logger.warning(
            f"The labels differ, perhaps only by the corrections noted above, and the run goes on: "
            f"{key} was {saved[key]}, is {now}"
        )
    return {**saved, **changed}


def trial_digest(exp: Exp, options: TrainOptions, ranks: int, record: Mapping[str, Any], *, with_teacher: bool) -> str:
    """Returns the ending of the folder's name that the first release gave this run of a comparison."""
    settings = {
        key: getattr(exp, key)
        for key in (*setting_types(), *exp.own_settings())
        if key not in _NO_PART_OF_NAME or is_own(exp, key)
    }
    if not exp.was_overridden("fine_tune_lr_per_img"):
        settings["fine_tune_lr_per_img"] = record["settings"]["fine_tune_lr_per_img"]
    for key in ("data_dir", "unlabeled_dir"):
        settings[key] = settings[key] and str(Path(settings[key]).expanduser().resolve())
    changed = sorted(
        (key, repr(value))
        for key, value in settings.items()
        if value != getattr(Exp, key, None)
        and (with_teacher or not key.startswith(("distill", "teacher", "lad", "unlabeled")))
    )
    hooks = (getattr(type(exp), name, None) for name in dir(exp) if name.startswith("get_"))
    own = [hook for hook in hooks if inspect.isfunction(hook) and hook is not getattr(Exp, hook.__name__, None)]
    code = Path(own[0].__code__.co_filename) if own else None
    files = [*options.teachers, *options.teacher_exps, options.checkpoint, code if code and code.is_file() else None]
    contents = [file and (file_hash(Path(file)) if Path(file).is_file() else str(file)) for file in files]
    recipe = method_weights(exp.distill) if with_teacher else None
    how = [options.fp16, options.bf16, options.accumulate, options.legacy, ranks]
    return hashlib.sha256(repr([changed, recipe, contents, how]).encode()).hexdigest()[:8]
