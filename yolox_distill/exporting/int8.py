"""Putting a graph's tensors and weights into int8, between QuantizeLinear and DequantizeLinear nodes.

Marks carry the places of the scheme through the exporter, and keep that from fusing anything into a convolution.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from yolox_distill.errors import require
from yolox_distill.exporting.opsets import bypass
from yolox_distill.exporting.rewriting import merge_stem
from yolox_distill.quantisation.dataflow import Site
from yolox_distill.quantisation.equalising import rescale
from yolox_distill.quantisation.scheme import SYMMETRIC_ZERO_POINT, QuantisationParameters, Scheme
from yolox_distill.quantisation.simulation import FakeQuantisedConvolution

_DOMAIN = "yolox_distill"
_KEEP_INTEGERS = ("MaxPool", "Concat", "Resize", "Relu", "Clip")
_LARGEST_BIAS = 2**30  # which leaves room in int32 for the products
_SMALLEST_SCALE = 1e-20


@torch.no_grad()
def mark_convolutions(network: nn.Module, scheme: Scheme) -> None:
    """Prepares a network with folded BatchNorm for `quantise`, in place. It can then be traced, but not run."""
    for path, layer in scheme.layers.items():
        conv: Any = network.get_submodule(path)
        rounded = FakeQuantisedConvolution(conv, layer, scheme).parameters(conv.weight, conv.bias)
        conv.weight, conv.bias = (nn.Parameter(tensor, False) for tensor in rounded)
        if layer.input.channel_scales:
            conv.register_buffer("input_factors", 1 / torch.tensor(layer.input.channel_scales).view(1, -1, 1, 1))
            conv.register_forward_pre_hook(lambda conv, inputs: inputs[0] * conv.input_factors)
    for path, output in _outputs(scheme).items():
        module = network.get_submodule(path)
        module.register_forward_hook(partial(_marked, path))
        for scales in filter(None, (output.channel_scales, output.folded_scales) if output else ()):
            rescale(network, {Site(path, "output"): torch.tensor(scales)})
        if output and output.channel_scales:
            module.register_buffer("output_factors", torch.tensor(output.channel_scales).view(1, -1, 1, 1))
            module.register_forward_hook(lambda conv, _, result: result * conv.output_factors)
    merge_stem(network)  # so that no float layer precedes it


def _outputs(scheme: Scheme) -> dict[str, QuantisationParameters | None]:
    return {path: layer.output for path, layer in scheme.layers.items()} | scheme.outputs


def _marked(path: str, _: nn.Module, __: object, x: Any) -> Tensor:
    return torch.onnx.ops.symbolic(f"{_DOMAIN}::Mark", (x,), {"path": path}, dtype=x.dtype, shape=x.shape, version=1)


def quantise(model: Any, scheme: Scheme) -> None:
    """Gives the ONNX model of a marked network its Q/DQ nodes, in place."""
    graph, outputs, writer = model.graph, _outputs(scheme), _Writer(model.graph, scheme)
    marks = {node.input[0]: node.attribute[0].s.decode() for node in graph.node if node.domain == _DOMAIN}
    for node in graph.node:
        node.input[:] = [writer.renamed.get(name, name) for name in node.input]
        if node.domain == _DOMAIN:
            output = None if scheme.symmetric else outputs[node.attribute[0].s.decode()]
            writer.renamed[node.output[0]] = writer.quantised(node.input[0], output) if output else node.input[0]
        elif node.op_type == "Conv" and (layer := scheme.layers.get(marks.get(node.output[0], ""))):
            writer.add_convolution(node, layer.input)
        else:
            writer.add_other(node, keeps_range=node.output[0] not in marks)
    for value in (value for value in graph.output if value.name in writer.renamed):
        for node in writer.nodes:  # The output's name passes to its quantised form.
            for names in (node.input, node.output):
                names[:] = [f"{name}_float" if name == value.name else name for name in names]
        writer.add("Identity", [writer.renamed[value.name]], value.name)
    nodes = [node.SerializeToString() for node in writer.nodes]
    del graph.node[:]
    for node in nodes:
        graph.node.add().ParseFromString(node)
    bypass(graph, {})
    model.opset_import.remove(next(entry for entry in model.opset_import if entry.domain == _DOMAIN))


class _Writer:
    """Collects the nodes of a quantised graph. onnxruntime's own quantiser cannot be told all of this."""

    def __init__(self, graph: Any, scheme: Scheme) -> None:
        self.onnx, self.graph, self.scheme = require("onnx", "onnx", "Exporting in int8"), graph, scheme
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.nodes: list[Any] = []
        self.renamed: dict[str, str] = {}
        self.ranges: dict[str, tuple[float, int]] = {}  # the scale and zero point of each dequantised tensor
        self.made: dict[tuple[str, tuple[float, int]], str] = {}

    def add(self, operator: str, inputs: list[str], output: str, **attributes: int) -> str:
        self.nodes.append(self.onnx.helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    def constant(self, name: str, values: np.ndarray) -> str:
        self.graph.initializer.append(self.onnx.numpy_helper.from_array(values, name))
        return name

    def quantised(self, name: str, parameters: QuantisationParameters) -> str:
        """Returns the name of the tensor once it is quantised and dequantised, which it may be already."""
        wanted = parameters.scale, parameters.zero_point
        if self.ranges.get(name) != wanted and (name, wanted) not in self.made:
            own = f"q{len(self.nodes)}"
            shift, kind = (SYMMETRIC_ZERO_POINT, np.int8) if self.scheme.symmetric else (0, np.uint8)
            scale = self.constant(f"{own}_scale", np.array(parameters.scale, np.float32))
            zero = self.constant(f"{own}_zero", np.array(parameters.zero_point - shift, kind))
            self.add("DequantizeLinear", [self.add("QuantizeLinear", [name, scale, zero], own), scale, zero], f"d{own}")
            self.made[name, wanted], self.ranges[f"d{own}"] = f"d{own}", wanted
        return self.made.get((name, wanted), name)

    def add_convolution(self, conv: Any, of_input: QuantisationParameters) -> None:
        weight, *given = (self.onnx.numpy_helper.to_array(self.constants[name]) for name in conv.input[1:])
        bias = given[0] if given else np.zeros(len(weight), np.float32)
        scales = np.abs(weight).max(axis=(1, 2, 3)) / self.scheme.highest_weight
        # A filter that has died keeps its bias.
        scales = np.maximum(scales, np.abs(bias) / of_input.scale / _LARGEST_BIAS).clip(_SMALLEST_SCALE)
        conv.input[0] = self.quantised(conv.input[0], of_input)
        conv.input[1] = self._by_filter(weight, scales, np.int8)
        if given and not self.scheme.symmetric:
            conv.input[2] = self._by_filter(bias, scales * np.float32(of_input.scale), np.int32)
        self.nodes.append(conv)

    def _by_filter(self, values: np.ndarray, scales: np.ndarray, kind: type) -> str:
        own, integers = f"w{len(self.nodes)}", (values.T / scales).T.round().astype(kind)
        parts = {"integers": integers, "scale": scales.astype(np.float32), "zero": np.zeros(len(scales), kind)}
        return self.add("DequantizeLinear", [self.constant(f"{own}_{key}", parts[key]) for key in parts], own, axis=0)

    def add_other(self, node: Any, keeps_range: bool) -> None:
        """Adds a node that is no convolution. If it only picks among quantised values, its output keeps their range."""
        read = node.input if node.op_type == "Concat" else node.input[:1]
        ranges = {self.ranges.get(name) for name in read}
        shared = ranges.pop() if len(ranges) == 1 else None
        if node.op_type == "Relu" and shared and shared[1] == 0:
            self.renamed[node.output[0]] = node.input[0]  # A range that starts at 0 has done its work.
            return
        self.nodes.append(node)
        blends = node.op_type == "Resize" and any(one.name == "mode" and one.s != b"nearest" for one in node.attribute)
        if keeps_range and shared and not blends and node.op_type in _KEEP_INTEGERS:
            self.renamed[node.output[0]] = self.quantised(node.output[0], QuantisationParameters(*shared))
