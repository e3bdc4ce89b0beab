"""Training runs that are found again by their settings, so that a comparison resumes and reuses them."""

import copy
import hashlib
import inspect
import re
from dataclasses import replace
from pathlib import Path

from yolox_distill.checkpoint.files import file_hash
from yolox_distill.distill.recipes import method_weights
from yolox_distill.distributed import ALONE, World
from yolox_distill.exp import Exp
from yolox_distill.exp.settings import setting_types
from yolox_distill.training.folder import RunFolder
from yolox_distill.workflows.options import TrainOptions
from yolox_distill.workflows.resuming import decisive
from yolox_distill.workflows.teacher_sources import has_teacher
from yolox_distill.workflows.train import TrainResult, train

ALONE_TITLE = "alone"


def run_trial(
    exp: Exp, options: TrainOptions, folder: Path, recipe: str | None, seed: int, world: World = ALONE
) -> TrainResult:
    """Trains under `folder` with `recipe` as `distill`, or with the Exp's own if that is None.

    Without a teacher in `options` it trains the student alone. A finished run is only read back.
    """
    exp = copy.deepcopy(exp)
    if recipe:
        exp.merge(["distill", recipe])
    exp.check()
    exp.seed, exp.output_dir = seed, str(folder)
    title = re.sub(r"[^\w.=]+", "+", recipe or "distilled")[:80] if has_teacher(exp, options) else ALONE_TITLE
    exp.exp_name = f"{title}_seed{seed}_{_identity(exp, options, world)}"
    started = world.gather(RunFolder(folder / exp.exp_name).latest.exists())[0]
    return train(exp, replace(options, resume=started), world)


def _identity(exp: Exp, options: TrainOptions, world: World) -> str:
    settings = {key: getattr(exp, key) for key in (*setting_types(), *exp.own_settings())}
    kept = decisive(settings, with_teacher=has_teacher(exp, options))
    # A run may be extended or moved to other data, but it is then no fair partner for a fresh one.
    kept |= {key: settings[key] for key in ("max_epoch", "patience", "eval_interval", "train_ann", "val_ann")}
    for key in ("data_dir", "unlabeled_dir") if has_teacher(exp, options) else ("data_dir",):
        kept[key] = settings[key] and str(Path(settings[key]).expanduser().resolve())
    # Only what differs from the defaults, so that a release with new settings finds the old runs.
    changed = sorted((key, repr(value)) for key, value in kept.items() if value != getattr(Exp, key, None))
    recipe = method_weights(exp.distill) if has_teacher(exp, options) else None
    files: list[str | Path | None] = [
        *options.teachers,
        *options.teacher_exps,
        options.checkpoint,
        _file_with_hooks(exp),
    ]
    how = [options.fp16, options.bf16, options.accumulate, options.legacy, world.size]
    return hashlib.sha256(
        repr([changed, recipe, [file and _contents(file) for file in files], how]).encode()
    ).hexdigest()[:8]


def _contents(file: str | Path) -> str:
    """A release or a hub's model is known by its name."""
    return file_hash(Path(file)) if Path(file).is_file() else str(file)


def _file_with_hooks(exp: Exp) -> Path | None:
    """Settings say all about an Exp unless it overrides a hook."""
    for name in dir(exp):
        hook = getattr(type(exp), name, None)
        if name.startswith("get_") and inspect.isfunction(hook) and hook is not getattr(Exp, name, None):
            file = Path(hook.__code__.co_filename)
            return file if file.is_file() else None
    return None
