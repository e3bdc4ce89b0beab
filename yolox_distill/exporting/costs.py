"""Measuring what a network costs: its parameters, its operations, and the time of its own pass."""

import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from yolox_distill.data.loading.source import PADDING, Size
from yolox_distill.exporting import tflite
from yolox_distill.exporting.clock import in_turns
from yolox_distill.exporting.graph import Source
from yolox_distill.exporting.onnx import add_nms, require_onnx, write_onnx
from yolox_distill.inference.layouts import ExportInfo
from yolox_distill.inference.onnx_model import OnnxModel
from yolox_distill.inference.tflite_model import read_flatbuffer
from yolox_distill.precision import Precision
from yolox_distill.structures import network_input


def parameter_count(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def network_gflops(network: nn.Module, size: Size) -> float:
    """Returns the billions of operations for one image, two for each multiply-add."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 3, *size))
    return counter.get_total_flops() / 1e9


def file_parameters_and_gflops(path: Path, size: Size) -> tuple[int, float]:
    """Returns the parameters and the operations of the convolutions in an ONNX or TFLite file."""
    layers = list(_tflite_convolutions(path) if path.suffix.lower() == ".tflite" else _onnx_convolutions(path, size))
    parameters = sum(weights + filters for weights, filters, _ in layers)
    return parameters, 2 * sum(weights * cells for weights, _, cells in layers) / 1e9


def _onnx_convolutions(path: Path, size: Size) -> Iterator[tuple[int, int, int]]:
    """Yields each convolution's number of weights, of filters and of output cells."""
    onnx = require_onnx()
    model = onnx.load(path)
    for side, value in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], size, strict=True):
        side.dim_value = value
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    values = (*graph.value_info, *graph.output)
    shapes = {value.name: [side.dim_value for side in value.type.tensor_type.shape.dim] for value in values}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Conv", "QLinearConv"):
            weight = shapes[node.input[1 if node.op_type == "Conv" else 3]]
            yield math.prod(weight), weight[0], math.prod(shapes[node.output[0]][2:])


def _tflite_convolutions(path: Path) -> Iterator[tuple[int, int, int]]:
    """Yields the same for a TFLite file."""
    model = read_flatbuffer(path)
    tensors = model.subgraphs[0].tensors
    for operator in tflite.operators(model, tflite.CONVOLUTIONS):
        _, rows, columns, filters = tensors[operator.outputs[0]].shape
        yield math.prod(tensors[operator.inputs[1]].shape), filters, rows * columns


@torch.no_grad()
def latency_ms(network: Callable[[Tensor], object], size: Size, precision: Precision) -> float:
    """Returns the time of one image through the network, without reading, resizing or our own NMS."""
    image = network_input(torch.full((1, *size, 3), PADDING, dtype=torch.uint8, device=precision.device))

    def run() -> None:
        network(image)
        if precision.device.type == "cuda":
            torch.cuda.synchronize(precision.device)

    with precision.autocast():
        return in_turns([run], single_threaded=precision.device.type == "cpu" and torch.get_num_threads() == 1).ms[0]


def int8_latencies(source: Source, info: ExportInfo, file: Path) -> tuple[float, float]:
    """Returns an image's milliseconds on this CPU in a float export of `source`, and in its int8 `file`."""
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, "float.onnx")
        write_onnx(replace(source, scheme=None, info=replace(source.info, precision="float32", int8=None)), plain)
        if info.nms:
            add_nms(replace(info, precision="float32", int8=None), plain)
        passes = [OnnxModel(one, Precision(torch.device("cpu"))).blank_pass() for one in (plain, file)]
    times = in_turns([run for run, _ in passes], single_threaded=torch.get_num_threads() == 1)
    in_float, in_int8 = (ms / images for ms, (_, images) in zip(times.ms, passes, strict=True))
    return in_float, in_int8
