"""Training the student alone and distilled, from the same weights on the same batches."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from loguru import logger

from yolox_distill.distill.recipes import method_weights
from yolox_distill.distributed import ALONE, World
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy
from yolox_distill.inference.latency import latency_ms, parameter_count
from yolox_distill.models.network import describe
from yolox_distill.precision import Precision
from yolox_distill.training.folder import RunFolder
from yolox_distill.workflows.comparison import Comparison, Contestant
from yolox_distill.workflows.curves import draw_curves, read_curve
from yolox_distill.workflows.datasets import open_data
from yolox_distill.workflows.evaluate import prepare_evaluation
from yolox_distill.workflows.options import TrainOptions
from yolox_distill.workflows.run_data import can_train_on, names_a_dataset
from yolox_distill.workflows.teacher_check import check_teacher
from yolox_distill.workflows.teacher_sources import has_teacher, open_teachers
from yolox_distill.workflows.teachers import prepare_teachers
from yolox_distill.workflows.train import TrainResult
from yolox_distill.workflows.trials import run_trial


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
