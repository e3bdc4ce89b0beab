"""Giving an exported file another input size without converting it again, so that many sizes can be timed."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from yolox_distill.data.loading.source import Size
from yolox_distill.errors import require
from yolox_distill.exporting import tflite
from yolox_distill.exporting.onnx import require_onnx
from yolox_distill.inference.layouts import ExportInfo
from yolox_distill.inference.tflite_model import flatbuffer_utils, native_stderr_dropped, read_flatbuffer


def write_resized(file: Path, info: ExportInfo, size: Size, output: Path) -> None:
    """Writes a standard YOLOX's file, which `info` describes and which takes one image, at another size."""
    resized = _resized_tflite if file.suffix == ".tflite" else _resized_onnx
    output.write_bytes(resized(file, info.size, replace(info, size=size)))


def _resized_onnx(file: Path, _: Size, info: ExportInfo) -> bytes:
    onnx = require_onnx()
    model = onnx.load(file)
    graph = model.graph
    # The only sizes inside the graph are the numbers of anchors, in the [image, anchors, channels] of each level.
    shapes = {node.input[1] for node in graph.node if node.op_type == "Reshape"}
    for tensor in graph.initializer:
        if tensor.name in shapes and list(tensor.dims) == [3]:
            images, _anchors, channels = onnx.numpy_helper.to_array(tensor)
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.array([images, -1, channels], np.int64), tensor.name))
    for value, shape in zip((*graph.input, *graph.output), ((3, *info.size), *info.outputs.values()), strict=True):
        for side, length in zip(value.type.tensor_type.shape.dim[1:], shape, strict=True):
            side.dim_value = length
    onnx.helper.set_model_props(model, info.as_metadata())
    return bytes(model.SerializeToString())


def _resized_tflite(file: Path, old: Size, info: ExportInfo) -> bytes:
    litert = require("ai_edge_litert.interpreter", "tflite", "Running a TFLite file")
    model, utils = read_flatbuffer(file), flatbuffer_utils()
    graph = model.subgraphs[0]
    # The only sizes inside the graph are those to which the neck enlarges its maps.
    for at in {graph.tensors[one.inputs[1]].buffer for one in tflite.operators(model, ["RESIZE_NEAREST_NEIGHBOR"])}:
        cells = np.frombuffer(bytes(model.buffers[at].data), np.int32) * info.size // old
        model.buffers[at].data = cells.astype(np.int32).view(np.uint8)
    # Vela reads every tensor's shape from the file, so LiteRT works them out.
    contents = bytes(utils.convert_object_to_bytearray(model))
    plain = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    with native_stderr_dropped():
        interpreter = litert.Interpreter(model_content=contents, experimental_op_resolver_type=plain)
        interpreter.resize_tensor_input(graph.inputs[0], [1, *info.size, 3])
        interpreter.allocate_tensors()
    shapes = {details["index"]: details["shape"] for details in interpreter.get_tensor_details()}
    for at, tensor in enumerate(graph.tensors):
        tensor.shape = shapes[at]
    texts = info.as_metadata()
    for entry in model.metadata:
        if text := texts.get(entry.name.decode()):
            model.buffers[entry.buffer].data = np.frombuffer(text.encode(), np.uint8)
    return bytes(utils.convert_object_to_bytearray(model))
