"""Several checkpoints on one split: a table of their scores and a picture of their detections."""

from collections.abc import Sequence
from pathlib import Path

from yolox_distill.config.options import ScoringOptions
from yolox_distill.errors import UserError
from yolox_distill.evaluators.scores import percent
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.exporting.costs import parameter_count
from yolox_distill.inference.drawing import check_picture_output, draw_detections, picture_mark, save_picture, sheet
from yolox_distill.inputs.evaluation import prepare_evaluation
from yolox_distill.inputs.lineage import model_record
from yolox_distill.inputs.networks import configured_model
from yolox_distill.release_names import named_release
from yolox_distill.text import table

_SHOWN_IMAGES = 4
_SHOWN_SIDE = 320
_SHOWN_SCORE = 0.3


def side_by_side(checkpoints: Sequence[Path], output: Path, config: RunConfig, options: ScoringOptions) -> str:
    """Draws a column for each checkpoint into `output`, and returns the table of their scores."""
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"--output {output} must end in .png or .jpg.")
    check_picture_output(output, "side-by-side", options.overwrite)
    lines, columns, titles = [], [], []
    # All are scored on the same images, which none of them has learnt.
    records = [model_record(configured_model(path, config, legacy=options.legacy)) for path in checkpoints]
    for title, path in titled(checkpoints).items():
        evaluation = prepare_evaluation(
            path, config, options.precision(), options.split, legacy=options.legacy, beside=records
        )
        truth = evaluation.evaluator.annotations
        detections = evaluation.evaluator.detect(evaluation.network, evaluation.precision)
        scores = evaluation.evaluator.score(detections)
        parameters = parameter_count(evaluation.network)
        weight = f"{parameters / 1e6:.2f} M" if parameters else "-"  # an ONNX file shows none
        lines.append([title, weight, percent(scores.ap), percent(scores.figures["AP50"])])
        titles.append(f"{title}: AP {percent(scores.ap)}")
        column = []
        for row in range(min(_SHOWN_IMAGES, len(truth))):
            shown = detections[(detections.images == row) & (detections.scores >= _SHOWN_SCORE)]
            image = evaluation.evaluator.read(truth.paths[row], truth.size(row))
            column.append(draw_detections(image, shown, truth.classes, _SHOWN_SIDE))
        columns.append(column)
    save_picture(sheet(list(zip(*columns, strict=True)), titles), output, exif=picture_mark("side-by-side"))
    return table(["model", "parameters", "AP", "AP50"], lines)


def titled(paths: Sequence[Path]) -> dict[str, Path]:
    """The checkpoints by the names of their runs' folders, where those tell them apart."""
    by_run = {path.name if named_release(path) else path.absolute().parent.name: path for path in paths}
    return by_run if len(by_run) == len(paths) else {str(path): path for path in paths}
