"""Running an ONNX file in OpenVINO on the CPU, to time it."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np

from yolox_distill.data.loading.source import PADDING, Size
from yolox_distill.errors import UserError, require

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


def blank_pass(path: Path, size: Size, batch_size: int, threads: int) -> Callable[[], object]:
    """Returns a call that runs the file on blank images, in the file's own precision."""
    core, shape = require_openvino().Core(), (batch_size, 3, *size)
    # Left alone, it would run a float32 file in bfloat16 on a CPU that has it.
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    try:
        model = core.read_model(path)
        model.reshape(list(shape))
        request = core.compile_model(model, "CPU", settings).create_infer_request()
    except RuntimeError as error:
        reason = str(error).strip().rpartition("\n")[2].rstrip(".")
        raise UserError(f"OpenVINO cannot run {path}: {reason}. Export it with --target openvino.") from error
    images = np.full(shape, PADDING, model.input().get_element_type().to_dtype())
    return lambda: request.infer(images, share_inputs=True, share_outputs=True)
