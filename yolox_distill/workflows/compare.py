"""Training the student alone and distilled, from the same weights on the same batches."""

import copy
import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from loguru import logger

from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.resolve import Plan, resolve, run_folder
from yolox_distill.assembly.resume import identity
from yolox_distill.assembly.teachers import has_teacher
from yolox_distill.distill.methods import method_weights
from yolox_distill.distributed import ALONE, World
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy, has_own
from yolox_distill.inference.latency import latency_ms, parameter_count
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import random_state_kept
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
    with logger.contextualize(file_only=True), random_state_kept(Precision.choose(options.device).device):
        plan = resolve(exp, replace(options, resume=False), world)
    if not (plan.data.dataset and plan.data.labelled):
        raise UserError("compare trains the student alone too, which takes labelled training images. Pass --data PATH.")
    for recipe in recipes:
        method_weights([recipe])
    if split:
        plan.data.dataset.split(split)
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
        _teacher(plan, precision, split),
        _students(exp, alone, precision, split),
        {title: _students(exp, results, precision, split) for title, results in distilled.items()},
    )
    draw_curves(comparison, next(iter(distilled.values()))[0].teacher_ap, folder / "curves.png")
    logger.info(f"The curves are drawn in {folder / 'curves.png'}")
    return comparison


def _own_title(exp: Exp) -> str:
    if has_own(exp, "get_distill_losses"):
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


def _teacher(plan: Plan, precision: Precision, split: str | None) -> Contestant:
    """Returns the teacher's figures on the same images, at the same size, as the students'."""
    teacher, evaluator = plan.teacher, plan.evaluator
    assert teacher and plan.data.dataset
    if split:
        evaluator = replace(evaluator, annotations=plan.data.dataset.split(split))
    aps = [evaluator.evaluate(teacher.predict, precision).ap] if teacher.knows_every_class else []
    return Contestant(aps, parameter_count(teacher.network), latency_ms(teacher, evaluator.size, precision))


def run_trial(
    exp: Exp, options: TrainOptions, folder: Path, recipe: str | None, seed: int, world: World = ALONE
) -> TrainResult:
    """Trains under `folder` with `recipe` as `distill`, or with the Exp's own if that is None.

    The run is named by its identity, so an unfinished one is resumed and a finished one is only read back.
    """
    exp = copy.deepcopy(exp)
    exp.merge(["seed", str(seed), "output_dir", str(folder.absolute()), *(["distill", recipe] if recipe else [])])
    options = replace(options, resume=False, allow_changes=False)
    with logger.contextualize(file_only=True), random_state_kept(Precision.choose(options.device).device):
        record = resolve(exp, options, world).record
    title = re.sub(r"[^\w.=]+", "+", recipe or "distilled")[:80] if record["teacher"] else "alone"
    digest = hashlib.sha256(repr(identity(record)).encode()).hexdigest()[:8]
    exp.merge(["exp_name", f"{title}_seed{seed}_{digest}"])
    started = world.gather(run_folder(exp).latest.exists())[0]
    return train(exp, replace(options, resume=started), world)
