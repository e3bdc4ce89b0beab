"""Training the student distilled, and as well as it can be without that teacher, on the same batches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from yolox_distill.commands.train import TrainResult, train
from yolox_distill.config.options import CompareOptions, TimingOptions
from yolox_distill.data.draft import split_called
from yolox_distill.data.table import Annotations
from yolox_distill.distill.methods import method_weights
from yolox_distill.distill.teachers.frozen import BaseTeacher
from yolox_distill.distributed import ALONE, World
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.exporting.costs import latency_ms, network_costs, parameter_count
from yolox_distill.exporting.onnx import require_onnx
from yolox_distill.inputs.networks import configured_model
from yolox_distill.inputs.teachers import has_teacher, open_teachers
from yolox_distill.precision import Precision
from yolox_distill.run.data import RunData
from yolox_distill.training.folder import RunFolder
from yolox_distill.trials.comparison import Comparison, ModelScores, draw_curves, read_curve
from yolox_distill.trials.frontier import Frontier, Point
from yolox_distill.trials.runs import Trials


def compare(
    config: RunConfig, options: CompareOptions, world: World = ALONE, curves: str = "curves.png"
) -> Comparison | None:
    """Scores each run's best checkpoint on a split, and draws the `curves`. Only rank 0 gets the result.

    The checkpoints are chosen on val. By default they are scored on test wherever there is one.
    The seeds count up from the Exp's, or from 0.
    """
    if not has_teacher(config, options):
        raise UserError("compare needs a teacher to distil from. Pass --teacher FILE.")
    for recipe in options.recipes:
        method_weights([recipe])
    folder = _folder(config)
    titled: dict[str, str | None] = {recipe: recipe for recipe in options.recipes} or {_own_title(config): None}
    numbers = [(config.seed or 0) + offset for offset in range(options.seeds)]

    trials = Trials(config, options, folder, world)
    run = trials.begin(next(iter(titled.values())), numbers[0])
    if not (run.data.dataset and run.data.labelled and run.teacher):
        raise UserError("compare trains the student alone too, which takes labelled training images. Pass --data PATH.")
    split, table = _verdict_images(run.data, options.split)
    scored, val = replace(run.evaluator, annotations=table), run.data.val
    teacher, teacher_ap, precision = run.teacher, run.plan.teacher_ap, Precision(run.precision.device)
    for_teacher = replace(scored, size=run.teacher_eval_size)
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
        split,
        numbers,
        _teacher(teacher, for_teacher, val, precision),
        _students(config, alone, scored, precision),
        {title: _students(config, results, scored, precision) for title, results in distilled.items()},
        len(table),
    )
    draw_curves(comparison, teacher_ap, folder / curves)
    logger.info(f"The curves are drawn in {folder / curves}")
    return comparison


def compare_students(
    students: Sequence[Mapping[str, Any]],
    timing: TimingOptions,
    config: RunConfig,
    options: CompareOptions,
    world: World = ALONE,
) -> Frontier | None:
    """Runs `compare` for each student, which is given by its overrides, and draws their AP against their latency."""
    require_onnx()
    configs = {_name(settings, config): config.with_overrides(settings) for settings in students or [{}]}
    # Every student's settings are checked before the first is trained.
    for student in configs.values():
        Trials(student, options, _folder(config), world).begin(next(iter(options.recipes), None), config.seed or 0)
    comparisons = {}
    for number, (name, student) in enumerate(configs.items(), 1):
        logger.info(f"Student {number} of {len(configs)}: {name}")
        if comparison := compare(student, options, world, f"curves_{number}.png"):
            comparisons[name] = comparison
    if not world.is_main:
        return None

    logger.info("Exporting and timing each network")
    costs, points = partial(network_costs, device=torch.device("cpu"), threads=timing.threads), []
    for name, comparison in comparisons.items():
        model, titles = configured_model(comparison.baseline.checkpoints[0], configs[name]), comparison.titles()
        own = costs(model.network, model.size)
        for key, one in {"baseline": comparison.baseline, **comparison.distilled}.items():
            kind: Any = "alone" if one is comparison.baseline else "distilled"
            points.append(Point(name, kind, titles[key], one.aps, own.latency_ms, one.checkpoints[0], one.val_aps))
    teachers = {one.teacher.size: one.teacher for one in comparisons.values() if one.teacher.aps}
    # Students of other sizes may have run it at theirs. It is shown at its best.
    if size := max(teachers, key=lambda size: teachers[size].val_aps[0], default=None):
        detectors = [source.network.eval() for source in open_teachers(config, options) if source.class_count]
        latency = sum(costs(network, size).latency_ms for network in detectors)
        aps, val_aps = teachers[size].aps, teachers[size].val_aps
        points.append(Point("teacher", "teacher", f"at {size[0]}x{size[1]} px", aps, latency, val_aps=val_aps))
    frontier = Frontier(points, comparisons, next(iter(comparisons.values())).split, own.runtime, timing.budget)
    frontier.draw(chart := _folder(config) / "students.png")
    logger.info(f"AP against latency is drawn in {chart}")
    return frontier


def _verdict_images(data: RunData, named: str | None) -> tuple[str, Annotations]:
    """Returns the split that the runs are scored on, and those of its images that none of them has learnt from."""
    dataset = data.labelled
    assert dataset
    test = dataset.partition.test if "test" in dataset.split_names else None
    split = split_called(named) if named else "test" if test else "val"
    if split == "val":
        return split, data.val
    if split == "test" and test:
        return split, test.table
    table = dataset.split(named or "")
    if split == "test":
        raise UserError(
            "No test image is left to score: each is a val image, or one that the teacher or the start was trained on. "
            "Give the test split other images, or leave --split out."
        )
    return "train", table


def _folder(config: RunConfig) -> Path:
    return Path(config.output_dir).expanduser() / f"{config.exp_name or 'exp'}_compare"


def _name(settings: Mapping[str, Any], config: RunConfig) -> str:
    """Returns a student's width and size, and its other settings where they are not the Exp's."""
    own = config.with_overrides(settings)
    height, width = own.input_size
    values, others = own.values | own.own_values, config.values | config.own_values
    changed = [key for key in settings if key not in ("width", "input_size") and values[key] != others[key]]
    size = f"{height} px" if height == width else f"{height}x{width} px"
    return ", ".join([f"width {own.width:g}", size, *(f"{key} {values[key]}" for key in changed)])


def _own_title(config: RunConfig) -> str:
    if config.has_own("get_distill_losses"):
        return "custom"
    return ",".join(method_weights(config.distill)) or "lad"


def _students(
    config: RunConfig, results: Sequence[TrainResult], evaluator: Evaluator, precision: Precision
) -> ModelScores:
    aps = []
    for result in results:
        model = configured_model(result.best_checkpoint, config)
        aps.append(evaluator.evaluate(model.network, model.prepare(precision)).ap)
    return ModelScores(
        aps,
        parameter_count(model.network),
        latency_ms(model.network, evaluator.size, precision),
        [result.seconds for result in results],
        [read_curve(RunFolder(result.folder).metrics) for result in results],
        results[0].start,
        results[0].methods,
        [result.stopped_distilling for result in results],
        evaluator.size,
        [result.best_checkpoint for result in results],
        [result.best_ap or 0.0 for result in results],
    )


def _teacher(teacher: BaseTeacher, evaluator: Evaluator, val: Annotations, precision: Precision) -> ModelScores:
    @cache
    def aps(table: Annotations) -> list[float]:
        scoring = replace(evaluator, annotations=table)
        return [scoring.evaluate(teacher.predict, precision).ap] if teacher.knows_every_class else []

    latency, parameters = latency_ms(teacher, evaluator.size, precision), parameter_count(teacher.network)
    return ModelScores(aps(evaluator.annotations), parameters, latency, size=evaluator.size, val_aps=aps(val))
