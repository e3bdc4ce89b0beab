"""Measuring what a network costs: parameters, operations, the bytes of its export, and time."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from yolox_distill.checkpoint.contents import ModelInfo
from yolox_distill.data.loading.source import PADDING, Size
from yolox_distill.errors import UserError
from yolox_distill.exporting import openvino, tflite, vela
from yolox_distill.exporting.formats import FORMATS
from yolox_distill.exporting.graph import Source
from yolox_distill.exporting.onnx import add_nms, require_onnx, write_onnx
from yolox_distill.exporting.targets import TARGETS, Target
from yolox_distill.exporting.verifying import drawn_images
from yolox_distill.inference.exported import ExportedModel
from yolox_distill.inference.layouts import ExportInfo
from yolox_distill.inference.onnx_model import OnnxModel
from yolox_distill.inference.opening import open_exported
from yolox_distill.inference.tflite_model import read_flatbuffer
from yolox_distill.models.network import describe
from yolox_distill.precision import Precision
from yolox_distill.structures import network_input

_WARM_UP_PASSES, _TIMED_PASSES = 3, 11
_LEAST_SECONDS = 0.25  # A few passes of a small network would be at the mercy of one interruption.
_UNTIMED = {
    "tensorrt": "its time is that of an engine built for one GPU. Export for it, and run trtexec --onnx=FILE there.",
    "rknn": "Rockchip's simulator gives outputs, and no time. Export for it, and time the .rknn file on the board.",
    "hailo": "only Hailo's own compiler knows its time. Export for it, and run that compiler's profiler.",
}


@dataclass(frozen=True)
class Costs:
    input_size: Size
    parameters: int
    gflops: float  # two for each multiply-add
    file_bytes: int
    latency_ms: float  # of one image, without resizing or NMS
    runtime: str  # with its provider and threads
    # Where the latency is only Vela's estimate: the NPU's cycles, and the operators that it leaves out for the CPU
    estimated_cycles: int | None = None
    cpu_operators: int | None = None


def check_timing(target: Target, device: torch.device, threads: int) -> None:
    """Stops unless this machine can time the target, or estimate its time, on that device and so many threads."""
    if reason := _UNTIMED.get(target.name):
        raise UserError(f"The target {target.name} cannot be timed here: {reason}")
    if device.type != "cpu" and target.name != "cpu":
        raise UserError(f"--device {device} applies only to onnxruntime. Leave it off for the target {target.name}.")
    if target.name == "ethos-u":
        if threads != 1:
            raise UserError("An Ethos-U has no threads. Leave --threads off.")
        vela.require_vela()
    if target.name == "openvino":
        openvino.require_openvino()


def network_costs(
    network: nn.Module, size: Size, device: torch.device, threads: int, target: Target = TARGETS["cpu"]
) -> Costs:
    """Returns the costs of a network in eval mode on the CPU. Its bytes and time are those of the target's file."""
    spec, images = describe(network, size), drawn_images(size)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(images[:1])
    # An NPU's time does not depend on the ranges, so drawn images may calibrate them.
    precision = "int8" if target.int8 == "always" else "float32"
    info = ExportInfo(target.layout or "raw", size, spec.strides, spec.num_classes, precision=precision)
    info = replace(info, dimensions="NHWC" if target.suffix == ".tflite" else "NCHW")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, f"model{target.suffix}")
        FORMATS[target.suffix].write(Source(network, info, images, ModelInfo(), batch_size=1, target=target), file)
        costs = file_costs(file, size, device, threads, target)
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


def file_costs(path: Path, size: Size | None, device: torch.device, threads: int, target: Target) -> Costs:
    """Returns the costs of a file of the target's format. Parameters and operations are those of its convolutions."""
    opened = open_exported(path, Precision(device), size, threads=threads)
    size = opened.info.size
    layers = list(_tflite_convolutions(path) if target.suffix == ".tflite" else _onnx_convolutions(path, size))
    parameters = sum(weights + filters for weights, filters, _ in layers)
    gflops = 2 * sum(weights * cells for weights, _, cells in layers) / 1e9
    costs = partial(Costs, size, parameters, gflops, path.stat().st_size)
    if target.name == "ethos-u":
        found = vela.estimate(path)
        return costs(found.latency_ms, f"Vela's estimate for {found.system}", found.cycles, found.cpu_operators)
    if target.name == "openvino":
        opened = openvino.OpenVinoModel(path, Precision(device), size, threads=threads)
    return costs(file_latency_ms(opened), opened.runtime)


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


def network_gflops(network: nn.Module, size: Size) -> float:
    """Returns the billions of operations for one image, two for each multiply-add."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 3, *size))
    return counter.get_total_flops() / 1e9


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


def file_latency_ms(model: ExportedModel) -> float:
    """Returns the median time that the runtime alone takes for an image."""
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
