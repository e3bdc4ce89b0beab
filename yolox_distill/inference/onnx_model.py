"""Running an ONNX file through onnxruntime: ours in any layout, or YOLOX's own export."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loguru import logger
from torch import Tensor

from yolox_distill.data.loading.source import PADDING, Size
from yolox_distill.errors import UserError, first_line, require
from yolox_distill.inference.exported import ExportedModel, describes, shapes, thread_count
from yolox_distill.inference.layouts import BRANCHES, VERSION_KEY, ExportInfo, Layout, as_rows
from yolox_distill.precision import Precision

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
# A node's op_type as protobuf stores it: field 4, a length, and the name.
_QUANTISED_OPERATOR = re.compile(rb"\x22(\x10DequantizeLinear|\x0bQLinearConv|\x0bConvInteger)")
# Beside raw boxes, 8 bits leave scores a step of about 0.03; beside boxes in pixels, one of 0.25 at 64 px, or more.
_COARSEST_SCORE_STEP = 0.2
_QDQ = ("QuantizeLinear", "DequantizeLinear")
# Operators that pass values on as they are, and which of their inputs holds the scores: the last columns of a row.
_SCORES_INPUT = {
    **dict.fromkeys((*_QDQ, "Identity", "Cast", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), 0),
    **{"Slice": 0, "Split": 0, "ScatterND": 0, "Concat": -1},
}
_YOLOX_STRIDES = ((8, 16, 32), (8, 16, 32, 64))
_NEAR_ITS_CELL = 1.5  # strides between the typical box's centre and its anchor
_ONLY_FATAL_MESSAGES = 4  # the others reach us as exceptions


class OnnxModel(ExportedModel):
    """An ONNX file, on the GPU where onnxruntime can use it."""

    library = "onnxruntime"

    def _open(self, size: Size | None) -> None:
        path, precision = self.path, self.precision
        self._session = _open_session(path, precision.device, self._threads)
        on_gpu = _CUDA in self._session.get_providers()
        self.precision = precision if on_gpu else Precision(torch.device("cpu"))
        if self.precision != precision:
            logger.warning(f"{path} runs on the CPU: this onnxruntime cannot use the GPU. onnxruntime-gpu can.")

        inputs = self._session.get_inputs()
        if len(inputs) != 1:
            raise self._foreign(f"it has {len(inputs)} inputs, not one")
        self._input = inputs[0]
        shape = [side if isinstance(side, int) and side > 0 else None for side in self._input.shape]
        if len(shape) != 4 or shape[1] != 3 or self._input.type not in _INPUT_TYPES:
            raise self._foreign(f"its input is {self._input.type} {self._input.shape}, not floats [batch, 3, H, W]")
        self._fixed_batch = shape[0]
        own_size = (shape[2], shape[3]) if shape[2] and shape[3] else size
        if own_size is None:
            raise UserError(f"{path} does not fix its input size. Give one with --tsize.")
        is_quantised = _QUANTISED_OPERATOR.search(path.read_bytes())
        if is_quantised and (step := _score_step(path)) > _COARSEST_SCORE_STEP:
            raise UserError(
                f"Quantisation has flattened the scores of {path}: they run from 0 to 1 and are rounded to steps of "
                f"{step:.2g}, as when they share one scale with the boxes. Keep the output in float when quantising, "
                "or export the checkpoint with: yolox-distill export --int8 -c CKPT --data PATH"
            )
        self.info = self._describe(own_size)
        # A file that another tool quantised still has the float file's metadata, or none.
        if is_quantised:
            self.info = replace(self.info, precision="int8")

    def _outputs(self, images: Tensor) -> list[Tensor]:
        array = np.ascontiguousarray(images.cpu().numpy(), dtype=_INPUT_TYPES[self._input.type])
        step = self._fixed_batch or len(array)
        batches = [array[at : at + step] for at in range(0, len(array), step)]
        if len(batches[-1]) < step:  # np.resize fills it by repeating its images.
            batches[-1] = np.resize(batches[-1], (step, *array.shape[1:]))
        try:
            runs = [self._session.run(None, {self._input.name: batch}) for batch in batches]
            outputs = runs[0] if len(runs) == 1 else map(np.concatenate, zip(*runs, strict=True))
            return [torch.from_numpy(output[: len(array)]).float() for output in outputs]
        except Exception as error:  # onnxruntime's exceptions share no other base
            raise UserError(f"onnxruntime cannot run {self.path}: {first_line(error)}. {self._export_again}") from error

    @property
    def runtime(self) -> str:
        return f"onnxruntime, {self._session.get_providers()[0]}, {thread_count(self._threads)}"

    def blank_pass(self) -> tuple[Callable[[], object], int]:
        batch = self._fixed_batch or 1
        images = np.full((batch, 3, *self.info.size), PADDING, _INPUT_TYPES[self._input.type])
        return lambda: self._session.run(None, {self._input.name: images}), batch

    def _describe(self, size: Size) -> ExportInfo:
        outputs = self._outputs(torch.full((1, 3, *size), float(PADDING)))
        metadata = self._session.get_modelmeta().custom_metadata_map
        if VERSION_KEY not in metadata:
            info = self._recognise(outputs[0], size) if len(outputs) == 1 else self._recognise_maps(outputs, size)
            logger.info(
                f"{self.path} has no metadata. It is read as YOLOX's export: {info.layout} boxes, BGR 0 to 255"
                if len(outputs) == 1
                else f"{self.path} has no metadata. It is read in the {info.layout} layout, from BGR 0 to 255"
            )
            return replace(info, precision=_INPUT_TYPES[self._input.type].__name__)
        return self._recorded(metadata, size, outputs)

    def _recognise(self, output: Tensor, size: Size) -> ExportInfo:
        """Returns the layout of YOLOX's export, which has no metadata, as its output for a blank image shows it."""
        columns = output.shape[-1]
        options = (ExportInfo("raw", size, strides, columns - 5, held_out="") for strides in _YOLOX_STRIDES)
        info = next((option for option in options if option.output_shape == output.shape[1:]), None)
        if info is None or info.class_count < 1:
            raise self._foreign(f"its output is {list(output.shape)}, not [batch, anchors, 5 + classes]")
        probabilities = output[0, :, 4:]
        # Other detectors with this shape take other input, and fill the objectness column with ones.
        if not ((probabilities >= 0) & (probabilities <= 1)).all() or (probabilities[:, 0] == 1).all():
            raise self._foreign("its output does not end in objectness and class probabilities")
        cells, strides = info.grid()
        centres, sizes = output[0, :, :2], output[0, :, 2:4]
        raw = bool((centres - 0.5).abs().median() < _NEAR_ITS_CELL)
        decoded = bool((centres / strides - cells - 0.5).abs().median() < _NEAR_ITS_CELL and (sizes >= 0).all())
        # Corners would also start near their cell, but the second grows with the first.
        as_corners = bool((sizes >= centres).all())
        if raw == decoded or (decoded and as_corners):
            raise self._foreign("its boxes are neither YOLOX's raw values nor decoded centres and sizes")
        return replace(info, layout="raw" if raw else "decoded")

    def _recognise_maps(self, outputs: Sequence[Tensor], size: Size) -> ExportInfo:
        """Returns the layout of a YOLOX that another tool has cut at its levels or its branches."""
        is_split = len(outputs) > max(map(len, _YOLOX_STRIDES))
        layout: Layout = "branches" if is_split else "levels"
        channels = sum(output.shape[1] for output in outputs[: len(BRANCHES) if is_split else 1] if output.dim() == 4)
        options = (ExportInfo(layout, size, strides, channels - 5, held_out="") for strides in _YOLOX_STRIDES)
        info = next((option for option in options if describes(option, outputs)), None)
        if info is None:
            raise self._foreign(f"its {len(outputs)} outputs are {shapes(outputs)}, not YOLOX's levels or branches")
        rows = as_rows(outputs, layout)
        # YOLOv5 is cut into maps of such shapes too, but passes its boxes through the sigmoid as well.
        if self._recognise(rows, size).layout != "raw" or ((rows >= 0) & (rows <= 1)).all():
            raise self._foreign("its boxes are not YOLOX's raw values")
        return info

    def _foreign(self, reason: str) -> UserError:
        return UserError(f"{self.path} is not laid out as YOLOX's ONNX files are: {reason}. {self._export_again}")


def _open_session(path: Path, device: torch.device, threads: int) -> Any:
    if not path.is_file():
        raise UserError(f"There is no ONNX file at {path}. Check the path.")
    runtime = require("onnxruntime", "onnx", "Running an ONNX file")
    # The variable comes too late if the program imported onnxruntime before us, and Windows' own tracing ignores it.
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_MESSAGES
    options.intra_op_num_threads = threads
    providers: list[Any] = [_CPU]
    if device.type == "cuda" and _CUDA in runtime.get_available_providers():
        providers.insert(0, (_CUDA, {"device_id": device.index or 0}))
    try:
        return runtime.InferenceSession(str(path), options, providers=providers)
    except Exception as error:  # onnxruntime's exceptions share no other base
        raise UserError(
            f"onnxruntime cannot load {path}: {first_line(error)}. If it is cut short or damaged, copy it again."
        ) from error


def _score_step(path: Path) -> float:
    """Returns the largest step to which scores are rounded between their sigmoid and the output, or 0 if none."""
    onnx = require("onnx", "onnx", "Running a quantised ONNX file")
    graph = onnx.load(str(path)).graph
    producers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    step, node = 0.0, producers.get(graph.output[-1].name)
    while node is not None and node.op_type in _SCORES_INPUT:
        scale = constants.get(node.input[1]) if node.op_type in _QDQ else None
        if scale is not None and scale.data_type:
            step = max(step, float(onnx.numpy_helper.to_array(scale).flat[-1]))
        node = producers.get(node.input[_SCORES_INPUT[node.op_type]])
    return step
