"""Writing a checkpoint's network as a file to deploy, which appears only once it has agreed with PyTorch."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from loguru import logger

from yolox_distill.assembly.evaluation import sample_of_data
from yolox_distill.assembly.networks import architecture_of, open_model
from yolox_distill.assembly.options import MAX_DETECTIONS, ExportOptions
from yolox_distill.atomic import check_output, explaining_failure, replacing
from yolox_distill.checkpoint.contents import ModelInfo
from yolox_distill.data.loading.source import Size
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exporting.formats import Format, output_format
from yolox_distill.exporting.graph import Deployable, Source
from yolox_distill.exporting.verifying import BATCH_SIZES, TOLERANCES, check_nms, check_outputs, drawn_images
from yolox_distill.inference import CONFIDENCE, NMS_IOU
from yolox_distill.inference.layouts import ExportInfo, Layout, Suppression, read_output
from yolox_distill.inference.preparing import Model
from yolox_distill.models.network import describe
from yolox_distill.user_code import naming_the_users_line


@dataclass(frozen=True)
class ExportResult:
    path: Path
    classes: tuple[str, ...] | None
    size: Size  # height and width of the input
    difference: float  # from PyTorch: the largest, or in float16 the largest among nine anchors in ten


@naming_the_users_line()
def export(path: Path, output: Path, exp: Exp, options: ExportOptions) -> ExportResult:
    """Exports the checkpoint at `path` in the format that the ending of `output` names."""
    chosen = output_format(output, decode=options.decode, with_nms=options.with_nms)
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
    source = _source(model, exp, options, chosen)
    info = _with_nms(source.info, options) if options.with_nms else source.info
    logger.info(f"Exporting {path} at {info.size[0]}x{info.size[1]} px, in {info.precision}")
    remedy = "Make room or fix the folder. Nothing was replaced."
    with explaining_failure(output, remedy), replacing(output, keep_suffix=True) as draft:
        difference = _write_and_verify(chosen, source, info, draft)
    _announce(output, info, difference, has_graph=chosen.holds_graph)
    return ExportResult(output, info.classes, info.size, difference)


def _source(model: Model, exp: Exp, options: ExportOptions, chosen: Format) -> Source:
    """The network before any NMS. Data, where it was given, names nameless classes and supplies the images."""
    has_data, size = exp.was_overridden("data_dir"), model.size
    of_data, images = sample_of_data(model, exp, max(BATCH_SIZES)) if has_data else (None, drawn_images(size))
    classes, spec = model.class_names(of_data), describe(model.network, size)
    layout: Layout = "decoded" if options.decode or options.with_nms else "raw"
    info = ExportInfo(
        layout, size, spec.strides, spec.num_classes, classes, None, "float16" if options.fp16 else "float32"
    )
    architecture = None if chosen.holds_graph else architecture_of(model, exp)
    return Source(
        model.network, info, images, ModelInfo(architecture, classes, model.recorded.input_size or size, size)
    )


def _with_nms(info: ExportInfo, options: ExportOptions) -> ExportInfo:
    confidence = CONFIDENCE if options.confidence is None else options.confidence
    iou = NMS_IOU if options.nms_iou is None else options.nms_iou
    most = min(options.max_detections or MAX_DETECTIONS, info.output_shape[0])
    return replace(info, layout="nms", nms=Suppression(confidence, iou, most))


def _write_and_verify(chosen: Format, source: Source, info: ExportInfo, path: Path) -> float:
    """Returns the file's difference from PyTorch."""
    with torch.no_grad():
        expected = Deployable(source.network, source.info)(source.images)
    chosen.write(source, path)
    run = chosen.read(source, path)
    difference = check_outputs(run, expected, source.images, source.info)
    if info.nms and chosen.add_nms:
        candidates = read_output(run(source.images), "decoded", info.grid())
        chosen.add_nms(info, path)
        check_nms(chosen.read(source, path), candidates, source.images, info.nms)
    return difference


def _announce(output: Path, info: ExportInfo, difference: float, *, has_graph: bool) -> None:
    (height, width), (rows, columns) = info.size, info.output_shape
    shapes = f", from [batch, 3, {height}, {width}] to [batch, {rows}, {columns}] in the {info.layout} layout"
    share = TOLERANCES[info.precision][0]
    logger.success(
        f"Wrote {output}: {output.stat().st_size / 1e6:.1f} MB{shapes if has_graph else ''}. On batches of "
        f"{' and '.join(map(str, BATCH_SIZES))}, {'all' if share == 1 else f'{share:.0%} of the'} anchors are "
        f"within {difference:.2g} of PyTorch's."
    )
