"""Several checkpoints on one split: a table of their scores and a picture of their detections."""

from collections.abc import Mapping
from pathlib import Path

from PIL import Image

from yolox_distill.evaluators.scores import percent
from yolox_distill.exp import Exp
from yolox_distill.inference.drawing import draw_detections, sheet
from yolox_distill.inference.latency import parameter_count
from yolox_distill.precision import Precision
from yolox_distill.text import table
from yolox_distill.workflows.evaluate import prepare_evaluation

_SHOWN_IMAGES = 4
_SHOWN_SIDE = 320
_SHOWN_SCORE = 0.3


def side_by_side(
    checkpoints: Mapping[str, Path], exp: Exp, precision: Precision, split: str | None = None
) -> tuple[str, Image.Image]:
    """The table and the picture, with a row or a column for each checkpoint under its title."""
    lines, columns, titles = [], [], []
    for title, path in checkpoints.items():
        evaluation = prepare_evaluation(path, exp, precision, split)
        truth = evaluation.evaluator.annotations
        detections = evaluation.evaluator.detect(evaluation.network, evaluation.precision)
        scores = evaluation.evaluator.score(detections)
        parameters = parameter_count(evaluation.network)
        weight = f"{parameters / 1e6:.2f} M" if parameters else "-"  # an ONNX file shows none
        lines.append([title, weight, percent(scores.ap), percent(scores.figures["AP50"])])
        titles.append(f"{title}: AP {percent(scores.ap)}")
        column = []
        for row in range(min(_SHOWN_IMAGES, len(truth))):
            shown = detections[(detections[:, 0] == row) & (detections[:, 5] >= _SHOWN_SCORE)]
            image = evaluation.evaluator.read(truth.paths[row], truth.size(row))
            column.append(draw_detections(image, shown[:, 1:5], shown[:, 5], shown[:, 6], truth.classes, _SHOWN_SIDE))
        columns.append(column)
    return table(["model", "parameters", "AP", "AP50"], lines), sheet(list(zip(*columns, strict=True)), titles)
