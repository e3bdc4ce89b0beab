"""Writing a checkpoint's network as a file to deploy, which appears only once it has agreed with PyTorch."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from loguru import logger
from torch import Tensor, nn

from yolox_distill.assembly import parts
from yolox_distill.assembly.datasets import image_reader
from yolox_distill.assembly.networks import (
    builder_of,
    chosen_classes,
    chosen_size,
    load_network,
    standard_architecture,
)
from yolox_distill.atomic import explaining_failure, replacing
from yolox_distill.checkpoint.contents import Checkpoint, ModelInfo, load_checkpoint, write_slim
from yolox_distill.checkpoint.weights import read_architecture
from yolox_distill.data.loading.source import Size
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy
from yolox_distill.export.formats import ExportOptions, output_format
from yolox_distill.export.graph import Deployable, simplified, write_program
from yolox_distill.export.onnx import require_onnx, to_onnx, with_nms, write_onnx
from yolox_distill.export.verifying import BATCH_SIZES, TOLERANCES, check_nms, check_outputs, drawn_images
from yolox_distill.inference.layouts import ExportInfo, Suppression
from yolox_distill.inference.onnx_model import OnnxModel
from yolox_distill.inference.preparing import default_size, known_classes
from yolox_distill.models.network import describe
from yolox_distill.precision import Precision
from yolox_distill.precision.pins import pin_matching
from yolox_distill.structures import NetworkSpec, network_input
from yolox_distill.user_code import naming_the_users_line
from yolox_distill.workflows.evaluate import network_classes, open_split


@dataclass(frozen=True)
class ExportResult:
    path: Path
    classes: tuple[str, ...] | None
    size: Size  # height and width of the input
    difference: float  # from PyTorch: the largest, or in float16 the largest among nine anchors in ten


@naming_the_users_line()
def export(path: Path, output: Path, exp: Exp, options: ExportOptions) -> ExportResult:
    """`output`'s ending chooses the format. The Exp serves as in `prepare_evaluation`."""
    kind = output_format(output, options)
    if kind == "onnx":
        require_onnx()
    checkpoint = load_checkpoint(path)
    if output.exists() and output.samefile(checkpoint.path):
        raise UserError(f"{output} is the checkpoint itself. Give --output another name.")
    if kind == "weights" and options.legacy and not checkpoint.is_ours:
        raise UserError(
            "Slim weights cannot hold the normalisation that --legacy adds. Export to .onnx or .pt2, which can."
        )
    exp = checked_copy(exp)
    builder = builder_of(checkpoint, exp)
    network = load_network(checkpoint, copy.deepcopy(builder), "-f", legacy=options.legacy)
    pin_matching(network, exp.fp32_modules, "fp32_modules")
    size = chosen_size(exp, checkpoint.info) or default_size(checkpoint.path)
    spec = describe(network, size)
    exp.num_classes = spec.num_classes
    classes, images = _classes_and_images(checkpoint, exp, spec.num_classes, size)
    info = _export_info(spec, size, classes, options)
    with torch.no_grad():
        expected = Deployable(network, info)(images)

    logger.info(f"Exporting {path} at {size[0]}x{size[1]} px, in {info.precision}")
    remedy = "Make room or mend the folder. Nothing was replaced."
    with explaining_failure(output, remedy), replacing(output, keep_suffix=True) as draft:
        if kind == "onnx":
            difference = _export_onnx(simplified(network, info, images), info, draft, expected, images)
        elif kind == "program":
            program = write_program(simplified(network, info, images), info, draft)
            difference = check_outputs(program, expected, images, info)
        else:
            architecture = standard_architecture(builder, network) if builder else read_architecture(checkpoint, "-f")
            slim = ModelInfo(architecture, classes, checkpoint.info.input_size or size, size)
            write_slim(draft, network, slim, fp16=options.fp16)
            read_back = load_network(load_checkpoint(draft), None if architecture else builder, "-f")
            difference = check_outputs(Deployable(read_back, info), expected, images, info)
    _announce(output, info, difference, has_graph=kind != "weights")
    return ExportResult(output, classes, size, difference)


def _announce(output: Path, info: ExportInfo, difference: float, *, has_graph: bool) -> None:
    (height, width), (rows, columns) = info.size, info.output_shape
    shapes = f", from [batch, 3, {height}, {width}] to [batch, {rows}, {columns}] in the {info.layout} layout"
    share = TOLERANCES[info.precision][0]
    logger.success(
        f"Wrote {output}: {output.stat().st_size / 1e6:.1f} MB{shapes if has_graph else ''}. On batches of "
        f"{' and '.join(map(str, BATCH_SIZES))}, {'all' if share == 1 else f'{share:.0%} of the'} anchors are "
        f"within {difference:.2g} of PyTorch's."
    )


def _classes_and_images(
    checkpoint: Checkpoint, exp: Exp, count: int, size: Size
) -> tuple[tuple[str, ...] | None, Tensor]:
    """Data, where it was given, names nameless classes and supplies the images to compare on."""
    given = chosen_classes(exp, checkpoint.info)
    if not exp.was_overridden("data_dir"):
        return known_classes(checkpoint.path, count, given, None), drawn_images(size)
    dataset, annotations = open_split(exp, None, checkpoint.info.classes)
    names = network_classes(checkpoint.path, given, count, dataset)
    chosen = annotations.select([row % len(annotations) for row in range(max(BATCH_SIZES))])
    batch = replace(parts.evaluator(exp, chosen, len(chosen), image_reader(dataset)), size=size)[0]
    if batch.faults:
        raise UserError(batch.faults[0])
    return known_classes(checkpoint.path, count, names, None), network_input(batch.images).contiguous()


def _export_info(spec: NetworkSpec, size: Size, classes: tuple[str, ...] | None, options: ExportOptions) -> ExportInfo:
    precision = "float16" if options.fp16 else "float32"
    info = ExportInfo(
        "decoded" if options.decode else "raw", size, spec.strides, spec.num_classes, classes, None, precision
    )
    if not options.with_nms:
        return info
    confidence, iou, most = options.nms_settings
    return replace(
        info, layout="nms", nms=Suppression(float(confidence), float(iou), min(int(most), info.output_shape[0]))
    )


def _export_onnx(module: nn.Module, info: ExportInfo, path: Path, expected: Tensor, images: Tensor) -> float:
    cpu = Precision(torch.device("cpu"))
    model = to_onnx(module, info.size)
    before_nms = replace(info, layout="decoded", nms=None) if info.nms else info
    write_onnx(model, before_nms, path)
    written = OnnxModel(path, cpu)
    difference = check_outputs(written.run, expected, images, before_nms)
    if info.nms:
        candidates = written(images)
        write_onnx(with_nms(model, info.nms), info, path)
        check_nms(OnnxModel(path, cpu).run, candidates, images, info.nms)
    return difference
