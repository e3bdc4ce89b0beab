"""Scoring a checkpoint on a dataset."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loguru import logger

from yolox_distill.config.options import EvalOptions
from yolox_distill.evaluators.scores import NEAR_ZERO_AP, Scores
from yolox_distill.evaluators.thresholds import study_thresholds
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.exporting.costs import latency_ms
from yolox_distill.inputs.evaluation import prepare_evaluation

_IF_FLOAT = (
    "If the network is well trained, check --tsize, its activation (act, with -f or -n) and the order of its classes "
    "(class_names). Weights from before August 2021 need --legacy."
)
_IF_QUANTISED = (
    "Score the float network too. If that does well, quantisation has flattened the scores: export --int8 keeps the "
    "sensitive layers in float."
)


@dataclass(frozen=True)
class EvalReport:
    scores: Scores
    text: str  # for the console
    figures: dict[str, Any]  # for --json


def evaluate(path: Path, config: RunConfig, options: EvalOptions) -> EvalReport:
    """Scores the checkpoint, exported file or release at `path`, and adds what `options` ask for."""
    if options.plots:
        from yolox_distill.evaluators import plots  # matplotlib's figures are slow to import

        plots.check_plots(options.plots, options.overwrite)
    evaluation = prepare_evaluation(path, config, options.precision(), options.split, legacy=options.legacy)
    evaluator = evaluation.evaluator
    detections = evaluator.detect(evaluation.network, evaluation.precision)
    scores = evaluator.score(detections)
    if scores.ap < NEAR_ZERO_AP:
        logger.warning(f"The AP is near zero. {_IF_QUANTISED if evaluation.precision_name == 'int8' else _IF_FLOAT}")
    texts: list[str] = []
    asked: dict[str, Any] = {}
    if options.best_f1 or options.plots:
        study = study_thresholds(evaluator.annotations, detections)
        scores = replace(scores, best_f1=study.overall.best())
        texts.append(study.report())
        asked |= study.as_json()
    if options.latency:
        size, unit = evaluator.tile or evaluator.size, "tile" if evaluator.tile else "image"
        scores = replace(scores, latency_ms=latency_ms(evaluation.network, size, evaluation.precision))
        texts.append(f"One {unit} takes the network {scores.latency_ms:.1f} ms, in {evaluation.runs_in}")
        asked["latency_ms"] = scores.latency_ms
    scores = replace(scores, more_text=tuple(texts), more_figures=asked)
    figures = scores.as_json() | {"images": len(evaluator.annotations), "size": evaluator.size}
    figures |= {"tile_size": evaluator.tile} if evaluator.tile else {}
    figures |= {"metric": evaluator.metric, "precision": evaluation.precision_name}
    if options.plots:
        logger.info(
            f"Drew {', '.join(file.name for file in plots.draw_plots(study, options.plots))} in {options.plots}"
        )
    return EvalReport(scores, scores.report(), figures)
