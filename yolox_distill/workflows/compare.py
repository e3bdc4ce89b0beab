"""Training the student distilled, and as well as it can be without that teacher, on the same batches."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from loguru import logger

from yolox_distill.assembly.networks import open_model
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.teachers import has_teacher
from yolox_distill.assembly.trials import Trials
from yolox_distill.distill.methods import method_weights
from yolox_distill.distill.teachers.frozen import Teaching
from yolox_distill.distributed import ALONE, World
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy, has_own
from yolox_distill.inference.latency import latency_ms, parameter_count
from yolox_distill.precision import Precision
from yolox_distill.training.folder import RunFolder
from yolox_distill.workflows.comparison import Comparison, Contestant, draw_curves, read_curve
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
    for recipe in recipes:
        method_weights([recipe])
    folder = Path(exp.output_dir).expanduser() / f"{exp.exp_name or 'exp'}_compare"
    titled: dict[str, str | None] = {recipe: recipe for recipe in recipes} or {_own_title(exp): None}
    numbers = [(exp.seed or 0) + offset for offset in range(seeds)]

    trials = Trials(exp, options, folder, world)
    plan = trials.begin(next(iter(titled.values())), numbers[0])
    if not (plan.data.dataset and plan.data.labelled and plan.teacher):
        raise UserError("compare trains the student alone too, which takes labelled training images. Pass --data PATH.")
    scored = replace(plan.evaluator, annotations=plan.data.dataset.split(split)) if split else plan.evaluator
    teacher, teacher_ap, precision = plan.teacher, plan.teacher_ap, Precision(plan.precision.device)
    del plan  # Its loader may hold a cache.
    alone, distilled = list[TrainResult](), {title: list[TrainResult]() for title in titled}
    for seed in numbers:
        # The distilled runs go first, so that a fault of the teacher's shows before any long work.
        for title, chosen in titled.items():
            logger.info(f"Comparing: {chosen or 'distilled'}, seed {seed}")
            distilled[title].append(train(*trials.distilled(chosen, seed)))
        logger.info(f"Comparing: the student alone, seed {seed}")
        alone.append(train(*trials.alone(seed)))
    if not world.is_main:
        return None

    comparison = Comparison(
        split or "val",
        numbers,
        _teacher(teacher, scored, precision),
        _students(exp, alone, scored, precision),
        {title: _students(exp, results, scored, precision) for title, results in distilled.items()},
    )
    draw_curves(comparison, teacher_ap, folder / "curves.png")
    logger.info(f"The curves are drawn in {folder / 'curves.png'}")
    return comparison


def _own_title(exp: Exp) -> str:
    if has_own(exp, "get_distill_losses"):
        return "custom"
    return ",".join(method_weights(exp.distill)) or "lad"


def _students(exp: Exp, results: Sequence[TrainResult], evaluator: Evaluator, precision: Precision) -> Contestant:
    aps = []
    for result in results:
        model = open_model(result.best_checkpoint, exp)
        aps.append(evaluator.evaluate(model.network, model.prepare(precision)).ap)
    return Contestant(
        aps,
        parameter_count(model.network),
        latency_ms(model.network, evaluator.size, precision),
        [result.seconds for result in results],
        [read_curve(RunFolder(result.folder).metrics) for result in results],
        results[0].start,
        results[0].methods,
        [result.stopped_distilling for result in results],
    )


def _teacher(teacher: Teaching, evaluator: Evaluator, precision: Precision) -> Contestant:
    aps = [evaluator.evaluate(teacher.predict, precision).ap] if teacher.knows_every_class else []
    return Contestant(aps, parameter_count(teacher.network), latency_ms(teacher, evaluator.size, precision))
