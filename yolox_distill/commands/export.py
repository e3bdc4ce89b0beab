"""Writing a checkpoint's network as a file to deploy, which appears only once it has agreed with PyTorch."""

import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from loguru import logger
from torch import nn

from yolox_distill.atomic import check_output, explaining_failure, replacing
from yolox_distill.checkpoint.contents import ModelInfo
from yolox_distill.commands import int8_export
from yolox_distill.config.options import MAX_DETECTIONS, ExportOptions
from yolox_distill.data.loading.source import Size
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError, naming_the_users_line
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.exporting import NEWEST_OPSET, rknn
from yolox_distill.exporting.formats import Format, output_format
from yolox_distill.exporting.graph import Deployable, Source
from yolox_distill.exporting.targets import TARGETS
from yolox_distill.exporting.verifying import BATCH_SIZES, TOLERANCES, check_nms, check_outputs, drawn_images
from yolox_distill.inference import CONFIDENCE, NMS_IOU
from yolox_distill.inference.layouts import ExportInfo, Layout, Suppression, read_output
from yolox_distill.inference.opening import Model
from yolox_distill.inference.tiles import size_in_words
from yolox_distill.inputs.calibration import refuse_int8_settings
from yolox_distill.inputs.datasets import DATA_SETTINGS
from yolox_distill.inputs.evaluation import sample_of_data
from yolox_distill.inputs.lineage import held_out_of
from yolox_distill.inputs.networks import architecture_of, configured_model
from yolox_distill.models.network import describe
from yolox_distill.progress import task
from yolox_distill.quantisation.calibration import min_max_scheme
from yolox_distill.quantisation.simulation import simulated
from yolox_distill.structures import network_input


@dataclass(frozen=True)
class ExportResult:
    path: Path
    classes: tuple[str, ...] | None
    size: Size  # height and width of the input
    difference: float  # from PyTorch: the largest, or in float16 and int8 the largest among nine anchors in ten
    float_ap: float | None = None  # of the checkpoint and of its int8 file or simulation, where the data has labels
    int8_ap: float | None = None
    float_ms: float | None = None  # for one image in onnxruntime here, of a float file and of the int8 file
    int8_ms: float | None = None
    # For a float file that a toolchain will quantise: a network that rounds as that is expected to
    simulation: nn.Module | None = field(default=None, repr=False, compare=False)


@naming_the_users_line()
def export(
    path: Path, output: Path, config: RunConfig, options: ExportOptions, judged_on: Annotations | None = None
) -> ExportResult:
    """Exports the checkpoint at `path` in the format that the ending of `output` names.

    The loss in int8 is `judged_on` these images of the data, in the network's classes, or else on those of `eval`.
    """
    options = options.for_output(output)
    target = TARGETS[options.target or "cpu"]
    chosen = output_format(output, decode=options.decode, with_nms=options.with_nms, onnx_flags=options.onnx_flags)
    model = configured_model(path, config, legacy=options.legacy)
    _refuse_mistakes(model, output, config, options, chosen)
    size = model.tile or model.size
    data = int8_export.open_export_data(model, config, target) if options.runs_in_int8 else None
    evaluator = int8_export.int8_evaluator(path, model, config, data, legacy=options.legacy) if data else None
    if evaluator and judged_on:
        evaluator = replace(evaluator, annotations=judged_on)
    source = _source(model, config, options, chosen, data)
    info = _with_nms(source.info, options) if options.with_nms else source.info
    logger.info(f"Exporting {path} at {size_in_words(model.size, model.tile)}, in {info.precision}")
    remedy = "Make room or fix the folder. Nothing was replaced."
    with task("Exporting"), explaining_failure(output, remedy), replacing(output, keep_suffix=True) as draft:
        result = ExportResult(output, info.classes, size, _write_and_verify(chosen, source, info, draft))
        if options.runs_in_int8:
            simulation = int8_export.toolchain_simulation(source, data)
            float_ap, int8_ap = int8_export.score_int8(model, target, simulation or draft, evaluator, config, data)
            result = replace(result, float_ap=float_ap, int8_ap=int8_ap, simulation=simulation)
            if target.runs_in_onnxruntime:
                float_ms, int8_ms = int8_export.time_int8(source, info, draft)
                result = replace(result, float_ms=float_ms, int8_ms=int8_ms)
        if data and target.has_build_folder:
            rknn.write_build_folder(output, data.images)
    _announce(output, info, result.difference, source, has_graph=chosen.holds_graph)
    if target.has_build_folder:
        build = shlex.join(["python", str(rknn.script_path(output)), "rk3588"])
        logger.info(f"Where rknn-toolkit2 is installed, build the .rknn file for your chip, as in: {build}")
    return result


def _refuse_mistakes(model: Model, output: Path, config: RunConfig, options: ExportOptions, chosen: Format) -> None:
    """Stops before the work if the model, the settings or the files that are there do not allow this export."""
    if model.checkpoint is None:
        raise UserError(f"{model.path} is an export already. Pass the checkpoint that it was exported from.")
    if output.exists() and output.samefile(model.path):
        raise UserError(f"{output} is the checkpoint itself. Give --output another name.")
    if options.legacy and not (chosen.holds_graph or model.checkpoint.is_ours):
        raise UserError(
            "Slim weights cannot hold the normalisation that --legacy adds. Export to .onnx or .pt2, which can."
        )
    if model.tile and not chosen.holds_graph:
        raise UserError("Slim weights take any size. Leave --tile off here, and give it to eval or predict.")
    if not options.runs_in_int8:
        refuse_int8_settings(config)
        remaps = config.is_overridden("class_map") and config.class_map != model.checkpoint.setting("class_map")
        if remaps and model.recorded.classes:
            raise UserError(
                f"class_map changes the data, and not the classes of {model.path}. Rename those with class_names."
            )
    chosen.require()
    check_output(output, "an earlier export", chosen.is_export, options.overwrite)
    if TARGETS[options.target or "cpu"].has_build_folder:
        rknn.check_build_folder(output, options.overwrite)


def _source(
    model: Model, config: RunConfig, options: ExportOptions, chosen: Format, data: int8_export.ExportData | None
) -> Source:
    """Returns what to write before any NMS. Data, where given, names nameless classes and supplies the images."""
    size, count, classes = model.tile or model.size, max(BATCH_SIZES), None
    if data:
        images = network_input(data.images[torch.arange(count) % len(data.images)]).contiguous()
        if not (data.unlabeled or model.recorded.classes):
            classes = sample_of_data(model, config, 1)[0]
    elif any(config.is_overridden(key) and _is_news(model, config, key) for key in DATA_SETTINGS):
        classes, images = sample_of_data(model, config, count)
    else:
        images = drawn_images(size)
    classes, spec = classes or model.class_names(), describe(model.network, size)
    target = TARGETS[options.target or "cpu"]
    layout: Layout = target.layout or ("decoded" if options.decode or options.with_nms else "raw")
    precision, held_out = "float16" if options.fp16 else "float32", held_out_of(model.checkpoint)
    info = ExportInfo(layout, size, spec.strides, spec.num_classes, classes, None, precision, held_out=held_out)
    info = replace(
        info, colour_order=target.colour_order, dimensions=target.dimensions, whole_size=model.tile and model.size
    )
    architecture = None if chosen.holds_graph else architecture_of(model, config)
    description = ModelInfo(architecture, classes, model.recorded.input_size or size, size, held_out)
    opset = options.opset or NEWEST_OPSET
    source = Source(model.network, info, images, description, opset, options.batch_size, target=target)
    return int8_export.int8_source(source, model, data) if options.runs_in_int8 else source


def _is_news(model: Model, config: RunConfig, key: str) -> bool:
    """Returns whether an override of the data asks for more than to repeat how the model's run read its own."""
    return key == "data_dir" or not model.checkpoint or getattr(config, key) != model.checkpoint.setting(key)


def _with_nms(info: ExportInfo, options: ExportOptions) -> ExportInfo:
    confidence = CONFIDENCE if options.confidence is None else options.confidence
    iou = NMS_IOU if options.nms_iou is None else options.nms_iou
    most = min(options.max_detections or MAX_DETECTIONS, info.output_shape[0])
    return replace(info, layout="nms", nms=Suppression(confidence, iou, most, options.class_agnostic))


def _write_and_verify(chosen: Format, source: Source, info: ExportInfo, path: Path) -> float:
    """Returns the file's difference from PyTorch."""
    with torch.no_grad():
        expected, unrounded = Deployable(source.network, source.info)(source.images), None
        scheme = source.scheme if source.calibration is None else min_max_scheme(source.network, source.calibration)
        if scheme:
            rounding = simulated(source.network, scheme)
            expected, unrounded = Deployable(rounding, source.info)(source.images), expected
    chosen.write(source, path)
    run = chosen.read(source, path)
    difference = check_outputs(run, expected, source.images, source.info, unrounded)
    if info.nms and chosen.add_nms:
        candidates = read_output(run(source.images), "decoded", info.grid())
        chosen.add_nms(info, path)
        check_nms(chosen.read(source, path), candidates, source.images, info.nms)
    return difference


def _announce(output: Path, info: ExportInfo, difference: float, source: Source, *, has_graph: bool) -> None:
    batch, reference = source.batch_size or "batch", "its simulation in PyTorch" if info.int8 else "PyTorch's"
    if source.target.int8 == "toolchain":
        reference = "PyTorch's, for the network as it is prepared for int8"
    image, outputs = (*info.size, 3) if info.dimensions == "NHWC" else (3, *info.size), list(info.outputs.values())
    given = f"{len(outputs)} outputs" if len(outputs) > 1 else f"[{batch}, {', '.join(map(str, outputs[0]))}]"
    colours = " in RGB" * (info.colour_order == "RGB")
    shapes = f", from [{batch}, {', '.join(map(str, image))}]{colours} to {given} in the {info.layout} layout"
    share = TOLERANCES[info.precision][0]
    logger.success(
        f"Wrote {output}: {output.stat().st_size / 1e6:.1f} MB{shapes if has_graph else ''}. On batches of "
        f"{' and '.join(map(str, BATCH_SIZES))}, {'all' if share == 1 else f'{share:.0%} of the'} anchors are "
        f"within {difference:.2g} of {reference}."
    )
