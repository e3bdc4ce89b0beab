"""Running a TFLite file of ours, in float or int8, through LiteRT on the CPU."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolox_distill.data.loading.source import PADDING, Size
from yolox_distill.errors import UserError, first_line, require
from yolox_distill.inference.exported import ExportedModel
from yolox_distill.inference.layouts import VERSION_KEY
from yolox_distill.precision import Precision

_VELA_OPERATOR = b"ethos-u"
_STDERR = 2


class TfliteModel(ExportedModel):
    """A TFLite file, which takes one image at a time with its channels last."""

    library = "LiteRT"

    def _open(self, size: Size | None) -> None:
        model = read_flatbuffer(self.path)
        if any(code.customCode == _VELA_OPERATOR for code in model.operatorCodes):
            raise UserError(f"Vela has compiled {self.path}, so only an Ethos-U runs it. Pass the file that Vela read.")
        metadata = metadata_of(model)
        if VERSION_KEY not in metadata:
            raise UserError(f"{self.path} does not record its layout and classes. {self._export_again}")
        self.precision = Precision(torch.device("cpu"))
        interpreter = require("ai_edge_litert.interpreter", "tflite", "Running a TFLite file").Interpreter
        try:
            with native_stderr_dropped():
                # From bytes, since a mapped file must not be replaced while it is open.
                self._interpreter = interpreter(model_content=self.path.read_bytes(), num_threads=self._threads)
                self._interpreter.allocate_tensors()
            (self._input,) = self._interpreter.get_input_details()
            self._output_details = self._interpreter.get_output_details()
            _, height, width, _ = self._input["shape"].tolist()
            outputs = self._outputs(torch.full((1, 3, height, width), float(PADDING)))
        except (RuntimeError, ValueError) as error:
            raise UserError(f"LiteRT cannot run {self.path}: {first_line(error)}. {self._export_again}") from error
        self.info = self._recorded(metadata, (height, width), outputs)

    def _outputs(self, images: Tensor) -> list[Tensor]:
        by_image = [self._invoke(image[None]) for image in self._as_input(images)]
        maps = (torch.from_numpy(np.concatenate(output)).permute(0, 3, 1, 2) for output in zip(*by_image, strict=True))
        steps = (output["quantization"] for output in self._output_details)
        return [(one.float() - zero) * (scale or 1) for one, (scale, zero) in zip(maps, steps, strict=True)]

    def blank_pass(self) -> tuple[Callable[[], object], int]:
        image = self._as_input(torch.full((1, 3, *self.info.size), float(PADDING)))
        return lambda: self._invoke(image), 1

    def _as_input(self, images: Tensor) -> np.ndarray:
        pixels, (scale, zero_point) = images.cpu().permute(0, 2, 3, 1), self._input["quantization"]
        if scale:
            limits = np.iinfo(self._input["dtype"])
            pixels = (pixels / scale + zero_point).round().clamp(limits.min, limits.max)
        return np.ascontiguousarray(pixels.numpy(), self._input["dtype"])

    def _invoke(self, image: np.ndarray) -> list[np.ndarray]:
        self._interpreter.set_tensor(self._input["index"], image)
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(output["index"]) for output in self._output_details]


def flatbuffer_utils() -> Any:
    """Returns LiteRT's module that reads and writes its files."""
    return require("ai_edge_litert.tools.flatbuffer_utils", "tflite", "A TFLite file")


def read_flatbuffer(path: Path) -> Any:
    """Returns a TFLite file's contents, as the objects of LiteRT's schema."""
    if not path.is_file():
        raise UserError(f"There is no TFLite file at {path}. Check the path.")
    utils, contents = flatbuffer_utils(), path.read_bytes()
    try:
        if not utils.Model.ModelBufferHasIdentifier(contents, 0):
            raise ValueError("it does not start as one")
        return utils.read_model_from_bytearray(contents)
    except Exception as error:  # A flatbuffer has no checks, so damage shows as any error.
        raise UserError(
            f"{path} cannot be read as TFLite: {first_line(error)}. If it is cut short or damaged, copy it again."
        ) from error


def metadata_of(model: Any) -> dict[str, str]:
    entries = ((entry.name, model.buffers[entry.buffer].data) for entry in model.metadata or ())
    return {name.decode(): bytes(data).decode(errors="replace") for name, data in entries if data is not None}


@contextmanager
def native_stderr_dropped() -> Iterator[None]:
    """Drops what LiteRT's C++ logs, for which it has no switch. Its errors reach us as exceptions."""
    sys.stderr.flush()
    saved = os.dup(_STDERR)
    try:
        with Path(os.devnull).open("wb") as sink:
            os.dup2(sink.fileno(), _STDERR)
        yield
    finally:
        os.dup2(saved, _STDERR)
        os.close(saved)
