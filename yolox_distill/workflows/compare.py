"""Training the student alone and distilled, from the same weights on the same batches."""

import copy
import hashlib
import inspect
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from loguru import logger

from yolox_distill.assembly.data import can_train_on, names_a_dataset
from yolox_distill.assembly.datasets import open_data
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.resume import decisive
from yolox_distill.assembly.teacher_check import check_teacher
from yolox_distill.assembly.teachers import has_teacher, open_teachers, prepare_teachers
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.distill.methods import method_weights
from yolox_distill.distributed import ALONE, World
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy
from yolox_distill.exp.settings import setting_types
from yolox_distill.inference.latency import latency_ms, parameter_count
from yolox_distill.models.network import describe
from yolox_distill.precision import Precision
from yolox_distill.training.folder import RunFolder
from yolox_distill.workflows.comparison import Comparison, Contestant, draw_curves, read_curve
from yolox_distill.workflows.evaluate import prepare_evaluation
from yolox_distill.workflows.train import TrainResult, train


def compare(
    exp: Exp,
    options: TrainOptions,
    recipes: Sequence[str] = (),
    seeds: int = 3,
    split: str | None = None,
    world: World = ALONE,
) -> Comparison | None:
    """Scores each run's best checkpoint on `split`, and draws curves.png. Only rank 0 gets the result.

    Without `recipes`, the Exp's own is compared. The seeds count up from the Exp's, or from 0.
    """
    if not has_teacher(exp, options):
        raise UserError("compare needs a teacher to distil from. Pass --teacher FILE.")
    exp = checked_copy(exp)
    if exp.unlabeled_dir and not (names_a_dataset(exp) and can_train_on(open_data(copy.deepcopy(exp)))):
        raise UserError("compare trains the student alone too, which takes labelled training images. Pass --data PATH.")
    for recipe in recipes:
        method_weights([recipe])
    if split:
        open_data(copy.deepcopy(exp)).split(split)
    folder = Path(exp.output_dir).expanduser() / f"{exp.exp_name or 'exp'}_compare"
    titled: dict[str, str | None] = {recipe: recipe for recipe in recipes} or {_own_title(exp): None}
    numbers = [(exp.seed or 0) + offset for offset in range(seeds)]

    without_teacher = replace(
        options, teacher=None, teacher_exp=None, alone=True, legacy=options.legacy and bool(options.checkpoint)
    )
    alone, distilled = list[TrainResult](), {title: list[TrainResult]() for title in titled}
    for seed in numbers:
        # The distilled runs go first, so that a fault of the teacher's shows before any long work.
        for title, chosen in titled.items():
            logger.info(f"Comparing: {title}, seed {seed}")
            distilled[title].append(run_trial(exp, options, folder, chosen, seed, world))
        logger.info(f"Comparing: the student alone, seed {seed}")
        alone.append(run_trial(exp, without_teacher, folder, None, seed, world))
    if not world.is_main:
        return None

    precision = Precision.choose(options.device)
    comparison = Comparison(
        split or "val",
        numbers,
        _teacher(exp, options, alone[0], precision, split),
        _students(exp, alone, precision, split),
        {title: _students(exp, results, precision, split) for title, results in distilled.items()},
    )
    draw_curves(comparison, next(iter(distilled.values()))[0].teacher_ap, folder / "curves.png")
    logger.info(f"The curves are drawn in {folder / 'curves.png'}")
    return comparison


def _own_title(exp: Exp) -> str:
    if type(exp).get_distill_losses is not Exp.get_distill_losses:
        return "custom"
    return ",".join(method_weights(exp.distill)) or "lad"


def _students(exp: Exp, results: Sequence[TrainResult], precision: Precision, split: str | None) -> Contestant:
    aps = []
    for result in results:
        evaluation = prepare_evaluation(result.best_checkpoint, exp, precision, split)
        aps.append(evaluation.scores().ap if split else result.best_ap or 0.0)
    return Contestant(
        aps,
        parameter_count(evaluation.network),
        latency_ms(evaluation.network, evaluation.evaluator.size, precision),
        [result.seconds for result in results],
        [read_curve(RunFolder(result.folder).metrics) for result in results],
    )


def _teacher(
    exp: Exp, options: TrainOptions, student: TrainResult, precision: Precision, split: str | None
) -> Contestant:
    """Scored on the same images, at the same size, as the students."""
    evaluation = prepare_evaluation(student.best_checkpoint, exp, precision, split)
    evaluator, strides = evaluation.evaluator, describe(evaluation.network, evaluation.evaluator.size).strides
    loaded = prepare_teachers(
        open_teachers(exp, options), exp, evaluator.annotations.classes, precision.device, strides
    )
    ap = check_teacher(loaded, evaluator, precision, len(evaluator.annotations)) if loaded.knows_every_class else None
    parameters = parameter_count(loaded.teacher.network)
    return Contestant([] if ap is None else [ap], parameters, latency_ms(loaded.teacher, evaluator.size, precision))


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
