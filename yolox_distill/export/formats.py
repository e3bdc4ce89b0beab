"""What to export. This needs no torch, so that the command line refuses a mistake at once."""

from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Literal

from yolox_distill.errors import UserError
from yolox_distill.inference.defaults import CONFIDENCE, NMS_IOU

Format = Literal["onnx", "program", "weights"]
_FORMATS: dict[str, Format] = {".onnx": "onnx", ".pt2": "program", ".pth": "weights", ".safetensors": "weights"}
MAX_DETECTIONS = 100


@dataclass(frozen=True)
class ExportOptions:
    decode: bool = False
    with_nms: bool = False
    confidence: float | None = None
    nms_iou: float | None = None
    max_detections: int | None = None
    fp16: bool = False
    legacy: bool = False

    def __post_init__(self) -> None:
        if not self.with_nms and (self.confidence, self.nms_iou, self.max_detections) != (None, None, None):
            raise UserError("--conf, --nms and --max-detections set the NMS inside the file. Add --with-nms.")
        confidence, iou, most = self.nms_settings
        for flag, share in (("--conf", confidence), ("--nms", iou)):
            if not (isinstance(share, Real) and 0 <= share <= 1):
                raise UserError(f"{flag} must be from 0 to 1, not {share!r}.")
        if not (isinstance(most, Integral) and most >= 1):
            raise UserError(f"--max-detections must be a whole number from 1, not {most!r}.")

    @property
    def nms_settings(self) -> tuple[float, float, int]:
        return (
            CONFIDENCE if self.confidence is None else self.confidence,
            NMS_IOU if self.nms_iou is None else self.nms_iou,
            MAX_DETECTIONS if self.max_detections is None else self.max_detections,
        )


def output_format(output: Path, options: ExportOptions) -> Format:
    """The format that the file's ending names, if it can hold what `options` ask for."""
    kind = _FORMATS.get(output.suffix.lower())
    if kind is None:
        raise UserError(f"The ending of {output} chooses the format, and must be one of {', '.join(_FORMATS)}.")
    if options.with_nms and kind != "onnx":
        raise UserError(f"Only an .onnx file can hold NMS. Leave --with-nms off for {output}.")
    if options.decode and kind == "weights":
        raise UserError(f"{output} holds only weights, so it cannot decode. Leave --decode off, or export to .onnx.")
    if output.is_dir() or not output.parent.is_dir():
        raise UserError(f"{output} cannot be written. Name a file in a folder that exists.")
    return kind
