"""Training the student distilled, and as well as it can be without that teacher, on the same batches."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from loguru import logger
from torch import nn

from yolox_distill.commands.train import TrainResult, train
from yolox_distill.config.options import CompareOptions, TimingOptions
from yolox_distill.data.box_sizes import Aspect
from yolox_distill.data.loading.source import Size
from yolox_distill.data.table import Annotations
from yolox_distill.distill.methods import method_weights
from yolox_distill.distill.teachers.frozen import BaseTeacher
from yolox_distill.distributed import ALONE, World
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.scores import percent
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.exporting.costs import latency_ms, parameter_count
from yolox_distill.exporting.latency import BUSY
from yolox_distill.exporting.onnx import require_onnx
from yolox_distill.exporting.sizing import network_latencies
from yolox_distill.exporting.targets import TARGETS
from yolox_distill.inputs.networks import configured_model
from yolox_distill.inputs.teachers import TeacherSource, has_teacher, open_teachers
from yolox_distill.precision import Precision
from yolox_distill.progress import quiet, task
from yolox_distill.report import ModelRow, Report, SplitDetections, write_report
from yolox_distill.text import duration
from yolox_distill.training.folder import RunFolder
from yolox_distill.trials.comparison import FROM_TEACHER, Comparison, ModelScores, draw_curves, read_curve
from yolox_distill.trials.frontier import Frontier, Point
from yolox_distill.trials.runs import Trial, Trials, verdict_images

_KINDS = {"baseline": "the student alone", FROM_TEACHER: "from the teacher's weights"}


def compare(config: RunConfig, options: CompareOptions, world: World = ALONE, number: str = "") -> Comparison | None:
    """Scores each run's best checkpoint on a split. Only rank 0 gets the result. `number` ends its files' names.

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
    split, table = verdict_images(run.data, options.split)
    scored, val = replace(run.evaluator, annotations=table), run.data.val
    teacher, teacher_ap, precision = run.teacher, run.plan.teacher_ap, Precision(run.precision.device)
    for_teacher = replace(scored, size=run.teacher_eval_size)
    results: dict[str, list[TrainResult]] = {}
    for seed in numbers:
        # The distilled runs go first, so that a fault of the teacher's shows before any long work.
        kinds: dict[str, Callable[[], Trial | None]] = {
            **{title: partial(trials.distilled, chosen, seed) for title, chosen in titled.items()},
            FROM_TEACHER: partial(trials.from_teacher, seed),
            "baseline": partial(trials.alone, seed),
        }
        for key, trial_of in kinds.items():
            if trial := trial_of():
                title = f"{_KINDS.get(key) or titled[key] or 'distilled'}, seed {seed}"
                with task(f"Comparing: {title}"), quiet():
                    results.setdefault(key, []).append(result := train(*trial))
                logger.info(f"{percent(result.best_ap)} AP on val in {duration(result.seconds)}: {title}")
    if not world.is_main:
        return None

    with task("Scoring and timing"), quiet():
        student = configured_model(results["baseline"][0].best_checkpoint, config).network
        timed = (student, scored.size), (teacher, for_teacher.size), open_teachers(config, options)
        timing, student_ms, teacher_ms = _latencies(*timed, precision)
        rows = {key: _students(config, runs, scored, precision, student_ms) for key, runs in results.items()}
        taught = _teacher(teacher, for_teacher, val, precision, teacher_ms)
        alone, started = rows.pop("baseline"), rows.pop(FROM_TEACHER, None)
        comparison = Comparison(split, numbers, taught, alone, rows, len(table), started, timing)
        draw_curves(comparison, teacher_ap, folder / f"curves{number}.png")
        report = _report(comparison, config, run.evaluator, scored, precision, teacher_ap)
        return replace(comparison, page=write_report(report, folder / f"report{number}.html"))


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
        if comparison := compare(student, options, world, f"_{number}"):
            comparisons[name] = comparison
    if not world.is_main:
        return None

    logger.info("Exporting and timing each network")
    students_at = [configured_model(one.baseline.checkpoints[0], configs[name]) for name, one in comparisons.items()]
    networks, points = [(model.network, model.size) for model in students_at], []
    teachers = {one.teacher.size: one.teacher for one in comparisons.values() if one.teacher.aps}
    # Students of other sizes may have run it at theirs. It is shown at its best.
    if size := max(teachers, key=lambda size: teachers[size].val_aps[0], default=None):
        networks += [(source.network, size) for source in open_teachers(config, options) if source.class_count]
    times = network_latencies(networks, Aspect.like(config.input_size), TARGETS["cpu"], timing.threads)
    if times[0].busy:
        logger.warning(BUSY)
    for (name, comparison), own in zip(comparisons.items(), times, strict=False):
        for key, one in comparison.students.items():
            kind: Any = "distilled" if key in comparison.distilled else "alone"
            points.append(Point(name, kind, comparison.titles()[key], one.aps, own.ms, one.checkpoints[0], one.val_aps))
    if size:
        latency = sum(one.ms for one in times[len(comparisons) :])
        aps, val_aps = teachers[size].aps, teachers[size].val_aps
        points.append(Point("teacher", "teacher", f"at {size[0]}x{size[1]} px", aps, latency, val_aps=val_aps))
    frontier = Frontier(points, comparisons, next(iter(comparisons.values())).split, own.runtime, timing.budget)
    frontier.draw(chart := _folder(config) / "students.png")
    logger.info(f"AP against latency is drawn in {chart}")
    return frontier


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
    config: RunConfig, results: Sequence[TrainResult], evaluator: Evaluator, precision: Precision, latency: float
) -> ModelScores:
    aps = []
    for result in results:
        model = configured_model(result.best_checkpoint, config)
        aps.append(evaluator.evaluate(model.network, model.prepare(precision)).ap)
    return ModelScores(
        aps,
        parameter_count(model.network),
        latency,
        [result.seconds for result in results],
        [read_curve(RunFolder(result.folder).metrics) for result in results],
        results[0].start,
        results[0].methods,
        [result.stopped_distilling for result in results],
        evaluator.size,
        [result.best_checkpoint for result in results],
        [result.best_ap or 0.0 for result in results],
    )


def _teacher(
    teacher: BaseTeacher, evaluator: Evaluator, val: Annotations, precision: Precision, latency: float
) -> ModelScores:
    @cache
    def aps(table: Annotations) -> list[float]:
        scoring = replace(evaluator, annotations=table)
        return [scoring.evaluate(teacher.predict, precision).ap] if teacher.knows_every_class else []

    parameters = parameter_count(teacher.network)
    return ModelScores(aps(evaluator.annotations), parameters, latency, size=evaluator.size, val_aps=aps(val))


def _latencies(
    student: tuple[nn.Module, Size],
    teacher: tuple[BaseTeacher, Size],
    sources: Sequence[TeacherSource],
    precision: Precision,
) -> tuple[str, float, float]:
    """Returns how they were timed, and the student's and the teacher's time: as exported files where that can be."""
    detectors = [(source.network, teacher[1]) for source in sources if source.class_count]
    try:
        own, *others = network_latencies([student, *detectors], Aspect.like(student[1]), TARGETS["cpu"])
    except UserError as error:  # as without the onnx extra, which is no reason to lose the verdict
        logger.warning(f"The networks are timed in PyTorch, and not as exported files. {error}")
        in_torch = latency_ms(student[0].to(precision.device), student[1], precision), latency_ms(*teacher, precision)
        return "PyTorch's, for the network alone", *in_torch
    timed = f"the exported file's, from the image to the boxes, in {own.runtime}{', on a busy machine' * own.busy}"
    if others:
        return timed, own.ms, sum(one.ms for one in others)
    return f"{timed}. The teacher's is PyTorch's", own.ms, latency_ms(*teacher, precision)


def _report(
    comparison: Comparison,
    config: RunConfig,
    val: Evaluator,
    scored: Evaluator,
    precision: Precision,
    teacher_ap: float | None,
) -> Report:
    assert comparison.to_ship
    (key, checkpoint), titles = comparison.to_ship, comparison.titles()
    model = configured_model(checkpoint, config)

    def detections(evaluator: Evaluator) -> SplitDetections:
        return SplitDetections(evaluator, evaluator.detect(model.network, model.prepare(precision)))

    teacher, students = comparison.teacher, comparison.students
    rows = [ModelRow(titles[name], one.aps, one.latency_ms, ship=name == key) for name, one in students.items()]
    return Report(
        title=_folder(config).name,
        verdict=[*reversed(comparison.verdicts()), *comparison.advice(), comparison.basis()],
        val=detections(val),
        test=None if comparison.split in ("val", "train") else detections(scored),
        runs={titles[name]: [file.parent for file in one.checkpoints] for name, one in students.items()},
        teacher_ap=teacher_ap,
        models=[*rows, ModelRow("teacher", teacher.aps, teacher.latency_ms)],
        models_note=f"AP is on {comparison.split}. Latency is {comparison.timing}.",
        commands={"Export it": shlex.join(["yolox-distill", "export", "-c", str(checkpoint)])},
    )
