"""The table of formats. A new one takes a row here, and a module with its writer and its reader."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from yolox_distill.atomic import check_writable, explaining_failure
from yolox_distill.checkpoint.contents import ModelInfo, description, load_checkpoint, write_slim
from yolox_distill.errors import UserError
from yolox_distill.exporting import onnx, tflite
from yolox_distill.exporting.graph import Deployable, Run, Source, is_program, read_program, write_program
from yolox_distill.inference.layouts import ExportInfo
from yolox_distill.inference.opening import open_model
from yolox_distill.precision import Precision


@dataclass(frozen=True)
class Format:
    """How one kind of file is written, read back and recognised."""

    write: Callable[[Source, Path], None]  # in the raw or the decoded layout
    read: Callable[[Source, Path], Run]  # to compare the file with PyTorch
    is_export: Callable[[Path], bool]  # whether `write` made this file, so that it may be replaced
    holds_graph: bool = True  # and so can decode, and normalise for --legacy
    add_nms: Callable[[ExportInfo, Path], None] | None = None
    require: Callable[[], object] = lambda: None  # stops if a package that `write` needs is missing


def _write_weights(source: Source, path: Path) -> None:
    write_slim(path, source.network, source.description, fp16=source.info.precision == "float16")


def _read_weights(source: Source, path: Path) -> Run:
    custom = None if source.description.architecture else copy.deepcopy(source.network)
    return Deployable(open_model(path, Precision.choose("cpu"), network=custom).network, source.info)


def _is_slim(path: Path) -> bool:
    """Returns whether the file holds only weights and their description, and no state of a run."""
    return load_checkpoint(path).contents.keys() - {"held_out"} == {"model", *description(ModelInfo())}


FORMATS = {
    ".onnx": Format(onnx.write_onnx, onnx.read_onnx, onnx.is_export, add_nms=onnx.add_nms, require=onnx.require_onnx),
    ".tflite": Format(tflite.write_tflite, tflite.read_tflite, tflite.is_export, require=tflite.require_tflite),
    ".pt2": Format(write_program, read_program, is_program),
    ".pth": Format(_write_weights, _read_weights, _is_slim, holds_graph=False),
    ".safetensors": Format(_write_weights, _read_weights, _is_slim, holds_graph=False),
}


def output_format(output: Path, *, decode: bool, with_nms: bool, onnx_flags: Sequence[str] = ()) -> Format:
    """Returns the format that the file's ending names, if it can hold what is asked for."""
    chosen = FORMATS.get(output.suffix.lower())
    if chosen is None:
        raise UserError(f"The ending of {output} chooses the format, and must be one of {', '.join(FORMATS)}.")
    if with_nms and not chosen.add_nms:
        able = " or ".join(ending for ending, other in FORMATS.items() if other.add_nms)
        raise UserError(f"Only an {able} file can hold NMS. Leave --with-nms off for {output}.")
    if onnx_flags and chosen is not FORMATS[".onnx"]:
        raise UserError(f"{onnx_flags[0]} applies only to an .onnx file. Leave it off for {output}.")
    if decode and not chosen.holds_graph:
        raise UserError(f"{output} holds only weights, so it cannot decode. Leave --decode off, or export to .onnx.")
    with explaining_failure(output, "Name a file in another folder."):
        if output.is_dir() or not output.parent.is_dir():
            raise UserError(f"{output} cannot be written. Name a file in a folder that exists.")
    check_writable(output.parent)
    return chosen
