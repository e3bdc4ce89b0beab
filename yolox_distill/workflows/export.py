"""Writing a checkpoint's network as a file to deploy, which appears only once it has agreed with PyTorch."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from loguru import logger

from yolox_distill.assembly import int8
from yolox_distill.assembly.evaluation import prepare_evaluation, sample_of_data
from yolox_distill.assembly.networks import architecture_of, open_model
from yolox_distill.assembly.options import MAX_DETECTIONS, ExportOptions
from yolox_distill.atomic import check_output, explaining_failure, replacing
from yolox_distill.checkpoint.contents import ModelInfo
from yolox_distill.data.loading.source import Size
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy
from yolox_distill.exporting import NEWEST_OPSET
from yolox_distill.exporting.formats import Format, output_format
from yolox_distill.exporting.graph import Deployable, Source
from yolox_distill.exporting.verifying import BATCH_SIZES, TOLERANCES, check_nms, check_outputs, drawn_images
from yolox_distill.inference import CONFIDENCE, NMS_IOU
from yolox_distill.inference.layouts import ExportInfo, Layout, Suppression, read_output
from yolox_distill.inference.onnx_model import OnnxModel
from yolox_distill.inference.preparing import Model
from yolox_distill.models.network import describe
from yolox_distill.precision import Precision
from yolox_distill.quantisation.simulation import simulated
from yolox_distill.structures import network_input
from yolox_distill.user_code import naming_the_users_line

_MUCH_AP, _MUCH_OF_AP = 0.01, 0.03  # An int8 file that loses more than both gets a warning.


@dataclass(frozen=True)
class ExportResult:
    path: Path
    classes: tuple[str, ...] | None
    size: Size  # height and width of the input
    difference: float  # from PyTorch: the largest, or in float16 and int8 the largest among nine anchors in ten
    float_layers: tuple[str, ...] | None = None  # the convolutions of an int8 file that stay in float
    float_ap: float | None = None  # of the checkpoint and of its int8 file, where the data has a val split
    int8_ap: float | None = None


@naming_the_users_line()
def export(path: Path, output: Path, exp: Exp, options: ExportOptions) -> ExportResult:
    """Exports the checkpoint at `path` in the format that the ending of `output` names."""
    chosen = output_format(output, decode=options.decode, with_nms=options.with_nms, onnx_flags=options.onnx_flags)
    model = open_model(path, exp, legacy=options.legacy)
    if model.checkpoint is None:
        raise UserError(f"{path} is an export already. Pass the checkpoint that it was exported from.")
    if output.exists() and output.samefile(model.path):
        raise UserError(f"{output} is the checkpoint itself. Give --output another name.")
    check_output(output, "an earlier export", chosen.is_export, options.overwrite)
    if options.legacy and not (chosen.holds_graph or model.checkpoint.is_ours):
        raise UserError(
            "Slim weights cannot hold the normalisation that --legacy adds. Export to .onnx or .pt2, which can."
        )
    int8.check_settings(exp, options.int8)
    data = int8.open_export_data(model, exp) if options.int8 else None
    source = _source(model, exp, options, chosen, data)
    info = _with_nms(source.info, options) if options.with_nms else source.info
    logger.info(f"Exporting {path} at {info.size[0]}x{info.size[1]} px, in {info.precision}")
    remedy = "Make room or fix the folder. Nothing was replaced."
    with explaining_failure(output, remedy), replacing(output, keep_suffix=True) as draft:
        difference = _write_and_verify(chosen, source, info, draft)
    _announce(output, info, difference, source.batch_size, has_graph=chosen.holds_graph)
    result = ExportResult(output, info.classes, info.size, difference)
    if not source.scheme:
        return result
    aps = _score_int8(path, output, exp, options, info) if data and data.has_val else (None, None)
    return replace(result, float_layers=tuple(source.scheme.float_layers), float_ap=aps[0], int8_ap=aps[1])


def _source(model: Model, exp: Exp, options: ExportOptions, chosen: Format, data: int8.ExportData | None) -> Source:
    """The network before any NMS. Data, where it was given, names nameless classes and supplies the images."""
    has_data, size, count = exp.was_overridden("data_dir"), model.size, max(BATCH_SIZES)
    if data:
        of_data, images = data.classes, network_input(data.images[torch.arange(count) % len(data.images)]).contiguous()
    else:
        of_data, images = sample_of_data(model, exp, count) if has_data else (None, drawn_images(size))
    classes, spec = model.class_names(of_data), describe(model.network, size)
    layout: Layout = "decoded" if options.decode or options.with_nms else "raw"
    info = ExportInfo(
        layout, size, spec.strides, spec.num_classes, classes, None, "float16" if options.fp16 else "float32"
    )
    scheme = int8.scheme_for_export(model, exp, data) if options.int8 else None
    if scheme:
        info = replace(info, precision="int8", int8=scheme.summary() | {"trained": bool(int8.trained_scheme(model))})
    architecture = None if chosen.holds_graph else architecture_of(model, exp)
    description = ModelInfo(architecture, classes, model.recorded.input_size or size, size)
    return Source(model.network, info, images, description, options.opset or NEWEST_OPSET, options.batch_size, scheme)


def _with_nms(info: ExportInfo, options: ExportOptions) -> ExportInfo:
    confidence = CONFIDENCE if options.confidence is None else options.confidence
    iou = NMS_IOU if options.nms_iou is None else options.nms_iou
    most = min(options.max_detections or MAX_DETECTIONS, info.output_shape[0])
    return replace(info, layout="nms", nms=Suppression(confidence, iou, most, options.class_agnostic))


def _write_and_verify(chosen: Format, source: Source, info: ExportInfo, path: Path) -> float:
    """Returns the file's difference from PyTorch."""
    with torch.no_grad():
        expected, unrounded = Deployable(source.network, source.info)(source.images), None
        if source.scheme:
            rounding = simulated(source.network, source.scheme)
            expected, unrounded = Deployable(rounding, source.info)(source.images), expected
    chosen.write(source, path)
    run = chosen.read(source, path)
    difference = check_outputs(run, expected, source.images, source.info, unrounded)
    if info.nms and chosen.add_nms:
        candidates = read_output(run(source.images), "decoded", info.grid())
        chosen.add_nms(info, path)
        check_nms(chosen.read(source, path), candidates, source.images, info.nms)
    return difference


def _score_int8(
    path: Path, output: Path, exp: Exp, options: ExportOptions, info: ExportInfo
) -> tuple[float, float] | tuple[None, None]:
    """Returns the AP of the checkpoint in float and of its int8 file, and warns if much is lost."""
    exp, cpu = checked_copy(exp), Precision(torch.device("cpu"))
    exp.override("test_size", info.size)
    try:
        evaluation = prepare_evaluation(path, exp, cpu, legacy=options.legacy)
    except UserError as error:
        logger.warning(f"{output} is written, but cannot be scored on this data. {error}")
        return None, None
    evaluator = evaluation.evaluator
    if info.nms:  # Both get the file's thresholds.
        evaluator = replace(evaluator, confidence=info.nms.confidence, nms_iou=info.nms.iou)
    before, after = (evaluator.evaluate(network, cpu).ap for network in (evaluation.network, OnnxModel(output, cpu)))
    logger.info(f"AP {100 * before:.2f} in float, and {100 * after:.2f} in int8")
    if before - after > max(_MUCH_AP, _MUCH_OF_AP * before):
        remedy = f"Win it back by training: yolox-distill train --int8 -c {path} --data PATH"
        if info.int8 and info.int8["trained"]:
            remedy = "Train with --int8 for longer (max_epoch), or with more layers in int8_float_layers."
        logger.warning(f"INT8 LOSES {100 * (before - after):.1f} AP of {100 * before:.1f}. {remedy}")
    return before, after


def _announce(output: Path, info: ExportInfo, difference: float, batch_size: int | None, *, has_graph: bool) -> None:
    (height, width), (rows, columns) = info.size, info.output_shape
    batch, reference = batch_size or "batch", "its simulation in PyTorch" if info.int8 else "PyTorch's"
    shapes = f", from [{batch}, 3, {height}, {width}] to [{batch}, {rows}, {columns}] in the {info.layout} layout"
    share = TOLERANCES[info.precision][0]
    logger.success(
        f"Wrote {output}: {output.stat().st_size / 1e6:.1f} MB{shapes if has_graph else ''}. On batches of "
        f"{' and '.join(map(str, BATCH_SIZES))}, {'all' if share == 1 else f'{share:.0%} of the'} anchors are "
        f"within {difference:.2g} of {reference}."
    )
