"""The report of one training run."""

import shlex
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.data.box_sizes import too_small_warning
from yolox_distill.evaluators.scores import NEAR_ZERO_AP, Scores
from yolox_distill.exporting.costs import parameter_count
from yolox_distill.precision import Precision
from yolox_distill.report.contents import Report, SplitDetections
from yolox_distill.report.page import warning_of_failure, write_report
from yolox_distill.run.planning import Run
from yolox_distill.text import duration
from yolox_distill.training.loop import TrainingLoop


def write_run_report(run: Run, loop: TrainingLoop) -> Path | None:
    """Writes the report of a finished run into its folder, as `write_report` does. Only rank 0 calls it."""
    with warning_of_failure():
        scores = loop.best_scores or _score_best_checkpoint(run, loop)
        assert scores.detections is not None
        name = loop.folder.path.name
        report = Report(
            title=f"Training run “{name}”",
            verdict=_verdict(run, loop, scores),
            val=SplitDetections(run.evaluator, scores.detections, scores),
            runs={name: [loop.folder.path]},
            teacher_ap=run.plan.teacher_ap,
            facts=_facts(run, loop),
            commands=_commands(run, loop.folder.best),
            figure_name=run.data.figure_name,
        )
        return write_report(report, loop.folder.report)
    return None


def _score_best_checkpoint(run: Run, loop: TrainingLoop) -> Scores:
    """Returns the scores of a best checkpoint from before the run was resumed."""
    # Not `deployable()`, which would wait for the other ranks.
    trainer = loop.trainer
    network = deepcopy(trainer.ema.network if trainer.ema else trainer.model.student).eval()
    network.load_state_dict(load_checkpoint(loop.folder.best).weights)
    return replace(run.evaluator, may_overflow=True).evaluate(network, Precision(run.precision.device))


def _verdict(run: Run, loop: TrainingLoop, scores: Scores) -> list[str]:
    images, teacher_ap, ap = len(run.evaluator.annotations), run.plan.teacher_ap, 100 * scores.ap
    if scores.figures["AP"] is None:
        return ["The model could not be scored", f"There is no box in its {images:,} validation images."]
    if not run.data.dataset:
        return [
            f"The student's agreement with its teacher is {ap:.1f} of 100",
            f"That is measured on {images:,} images without labels, so it is not accuracy: on this page, the teacher's "
            "boxes stand in for the labels. A labelled val split in --data would give AP.",
        ]
    lines = [f"The {'student' if run.teacher else 'model'} reaches {ap:.1f} AP on {images:,} validation images"]
    if scores.ap < NEAR_ZERO_AP:
        lines.append("It has learnt almost nothing. Look at the labels with check-data, and train for more epochs.")
    if teacher_ap is not None:
        gap, checked = round(ap, 1) - round(100 * teacher_ap, 1), run.config.teacher_check_images
        relation = f"{abs(gap):.1f} {'above' if gap > 0 else 'below'}" if gap else "level with"
        lines.append(
            f"That is {relation} its teacher, which reaches {100 * teacher_ap:.1f}."
            if checked >= images
            else f"Its teacher reaches {100 * teacher_ap:.1f} on {checked:,} of them."
        )
    if too_small := too_small_warning(run.evaluator.annotations, run.evaluator.size):
        lines.append(f"{too_small}.")
    return [
        *lines,
        f"The checkpoint (epoch {loop.progress.best_epoch}) and the threshold were chosen on these images, so the "
        "figures are a little high.",
    ]


def _facts(run: Run, loop: TrainingLoop) -> dict[str, str]:
    plan, progress, (height, width) = run.plan, loop.progress, run.evaluator.size
    epochs, time = loop.schedule.epoch_of(progress.step), duration(progress.seconds)
    facts = {
        "Checkpoint": str(loop.folder.best),
        "Data": str(run.data.dataset.root if run.data.dataset else run.config.unlabeled_dir),
        "Network": f"{parameter_count(run.student) / 1e6:.2f} M parameters, started {plan.start}",
        "Input": f"{height}x{width} px (height by width)",
        "Training": f"{epochs} epoch{'s' * (epochs != 1)} in {time}, {plan.precision}, seed {loop.settings.seed}",
    }
    if plan.teacher:
        facts["Teacher"] = plan.teacher["path"]
    if progress.overtook_at and plan.stops_when_overtaken:
        facts["Teacher"] += f", until the student caught up in epoch {loop.schedule.epoch_of(progress.overtook_at)}"
    return facts


def _commands(run: Run, checkpoint: Path) -> dict[str, str]:
    model = f"-c {shlex.quote(str(checkpoint))}{'' if run.info.architecture else ' -f EXP_FILE'}"
    commands = {"See what it finds": f"yolox-distill predict {model} IMAGES_OR_VIDEO"}
    # The export for a device needs further flags, which the command line suggests.
    return (
        commands if run.plan.int8 or run.options.target else commands | {"Export it": f"yolox-distill export {model}"}
    )
