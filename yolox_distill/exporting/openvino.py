"""Running an ONNX file in OpenVINO on the CPU, to time it."""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from numpy.typing import NDArray

from yolox_distill.data.loading.source import Size
from yolox_distill.errors import UserError, require
from yolox_distill.inference.exported import thread_count
from yolox_distill.inference.onnx_model import OnnxModel

_TELEMETRY = "openvino_telemetry"


def require_openvino() -> ModuleType:
    """Imports OpenVINO without its telemetry, which has no switch but a file in the user's home."""
    is_hidden = _TELEMETRY not in sys.modules
    if is_hidden:
        sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return require("openvino", "openvino", "Timing in OpenVINO")
    finally:
        if is_hidden:
            del sys.modules[_TELEMETRY]


class OpenVinoModel(OnnxModel):
    """An ONNX file that onnxruntime has read and checked, and that OpenVINO then runs in the file's own precision."""

    def _open(self, size: Size | None) -> None:
        super()._open(size)
        self._session = _Session(self.path, (self._fixed_batch or 1, 3, *self.info.size), self._threads)

    @property
    def runtime(self) -> str:
        return f"OpenVINO, CPU, {thread_count(self._threads)}"


class _Session:
    """A compiled file, which is called as a session of onnxruntime is."""

    def __init__(self, path: Path, shape: tuple[int, ...], threads: int) -> None:
        core = require_openvino().Core()
        # Left alone, it would run a float32 file in bfloat16 on a CPU that has it.
        settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        try:
            model = core.read_model(path)
            model.reshape(list(shape))
            self._request = core.compile_model(model, "CPU", settings).create_infer_request()
        except RuntimeError as error:
            reason = str(error).strip().rpartition("\n")[2].rstrip(".")
            raise UserError(f"OpenVINO cannot run {path}: {reason}. Export it with --target openvino.") from error

    def run(self, _: None, inputs: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
        return list(self._request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple())
