"""Measuring what a network costs: parameters, operations, the bytes of its export, and time."""

import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from yolox_distill.checkpoint.contents import ModelInfo
from yolox_distill.data.loading.source import PADDING, Size
from yolox_distill.exporting.graph import Source
from yolox_distill.exporting.onnx import add_nms, require_onnx, write_onnx
from yolox_distill.exporting.verifying import drawn_images
from yolox_distill.inference.layouts import ExportInfo
from yolox_distill.inference.onnx_model import OnnxModel
from yolox_distill.models.network import describe
from yolox_distill.precision import Precision
from yolox_distill.structures import network_input

_WARM_UP_PASSES, _TIMED_PASSES = 3, 11
_LEAST_SECONDS = 0.25  # A few passes of a small network would be at the mercy of one interruption.


@dataclass(frozen=True)
class Costs:
    input_size: Size
    parameters: int
    gflops: float  # two for each multiply-add
    file_bytes: int
    latency_ms: float  # of one image, without resizing or NMS
    runtime: str  # with its provider and threads


def network_costs(network: nn.Module, size: Size, device: torch.device, threads: int) -> Costs:
    """Returns the costs of a network in eval mode on the CPU. Its bytes and time are those of its ONNX file."""
    spec, images = describe(network, size), drawn_images(size)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(images[:1])
    source = Source(network, ExportInfo("raw", size, spec.strides, spec.num_classes), images, ModelInfo(), batch_size=1)
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(source, file := Path(folder, "model.onnx"))
        costs = file_costs(file, size, device, threads)
    return replace(costs, parameters=parameter_count(network), gflops=counter.get_total_flops() / 1e9)


def int8_latencies(source: Source, info: ExportInfo, file: Path) -> tuple[float, float]:
    """Returns an image's milliseconds on this CPU in a float export of `source`, and in its int8 `file`."""
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, "float.onnx")
        write_onnx(replace(source, scheme=None, info=replace(source.info, precision="float32", int8=None)), plain)
        if info.nms:
            add_nms(replace(info, precision="float32", int8=None), plain)
        in_float, in_int8 = (file_latency_ms(OnnxModel(one, Precision(torch.device("cpu")))) for one in (plain, file))
    return in_float, in_int8


def file_costs(path: Path, size: Size | None, device: torch.device, threads: int) -> Costs:
    """Returns the costs of an ONNX file, whose parameters and operations are those of its convolutions."""
    opened, onnx = OnnxModel(path, Precision(device), size, threads=threads), require_onnx()
    model = onnx.load(path)
    for side, value in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], opened.info.size, strict=True):
        side.dim_value = value
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {value.name: [side.dim_value for side in value.type.tensor_type.shape.dim] for value in graph.value_info}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    parameters = multiply_adds = 0
    for node in graph.node:
        if node.op_type in ("Conv", "QLinearConv"):
            weight = shapes[node.input[1 if node.op_type == "Conv" else 3]]
            parameters += math.prod(weight) + weight[0]
            multiply_adds += math.prod(weight) * math.prod(shapes[node.output[0]][2:])
    latency = file_latency_ms(opened)
    return Costs(opened.info.size, parameters, 2 * multiply_adds / 1e9, path.stat().st_size, latency, opened.runtime)


def parameter_count(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


@torch.no_grad()
def latency_ms(network: Callable[[Tensor], object], size: Size, precision: Precision) -> float:
    """Returns the median time of one image through the network, without reading, resizing or our own NMS."""
    image = network_input(torch.full((1, *size, 3), PADDING, dtype=torch.uint8, device=precision.device))

    def run() -> None:
        network(image)
        if precision.device.type == "cuda":
            torch.cuda.synchronize(precision.device)

    with precision.autocast():
        return _median_ms(run)


def file_latency_ms(model: OnnxModel) -> float:
    """Returns the median time that onnxruntime alone takes for an image."""
    run, images = model.blank_pass()
    return _median_ms(run) / images


def _median_ms(run: Callable[[], object]) -> float:
    """Returns the median time of a call, once it has warmed up."""
    times = list[float]()
    while len(times) < _WARM_UP_PASSES + _TIMED_PASSES or sum(times[_WARM_UP_PASSES:]) < _LEAST_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * median(times[_WARM_UP_PASSES:])
