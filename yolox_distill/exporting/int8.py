"""Turning the convolutions of a graph into int8 ones, between QuantizeLinear and DequantizeLinear nodes.

A mark after each convolution carries its path through the exporter, and keeps that from fusing anything into it.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from yolox_distill.errors import require
from yolox_distill.exporting.opsets import bypass
from yolox_distill.models.blocks import BaseConv, Focus
from yolox_distill.quantisation.scheme import SYMMETRIC_ZERO_POINT, LayerScheme, QuantisationParameters, Scheme
from yolox_distill.quantisation.simulation import FakeQuantisedConvolution, FakeQuantiser

_DOMAIN = "yolox_distill"


class _MarkedConvolution(nn.Module):
    """A convolution with fake-quantised weights, between the channel scales of its input and output."""

    def __init__(self, conv: nn.Conv2d, path: str, layer: LayerScheme, highest_weight: int) -> None:
        super().__init__()
        quantised = FakeQuantisedConvolution(conv, layer, highest_weight)
        weight, bias = quantised.parameters(conv.weight, conv.bias)
        after = FakeQuantiser(layer.output, weight.device).channel_scales if layer.output else None
        if after is not None:
            weight, bias = weight / after[..., None], bias / after.flatten()
        conv.weight, conv.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)
        self.conv, self.path = conv, path
        for name, factors in (("before", quantised.quantiser.inverse_channel_scales), ("after", after)):
            self.register_buffer(name, None if factors is None else factors[None])

    def forward(self, x: Any) -> Tensor:
        x = self.conv(x if self.before is None else x * self.before)
        x = torch.onnx.ops.symbolic(
            f"{_DOMAIN}::Mark", (x,), {"path": self.path}, dtype=x.dtype, shape=x.shape, version=1
        )
        return x if self.after is None else x * self.after


def mark_convolutions(network: nn.Module, scheme: Scheme) -> None:
    """Prepares a network with folded BatchNorm for `quantise`, in place. It can then be traced, but not run."""
    marked = {
        conv: _MarkedConvolution(conv, path, scheme.layers[path], scheme.highest_weight)
        for path, conv in network.named_modules()
        if path in scheme.layers
    }
    for path, module in list(network.named_modules()):
        if type(module) is Focus and type(module.conv) is BaseConv:
            conv = module.conv.conv
            if type(conv) is nn.Conv2d and (conv not in marked or marked[conv].before is None):
                _take_over_focus(conv)
                network.set_submodule(path, module.conv)
    for path, module in list(network.named_modules(remove_duplicate=False)):
        if module in marked:
            network.set_submodule(path, marked[module])


def _take_over_focus(conv: Any) -> None:
    """Doubles a convolution's kernel and stride to read the image itself, so that no float layer precedes it."""
    by_square = conv.weight.unflatten(1, (2, 2, -1))  # [filter, dx, dy, colour, row, column]
    conv.weight = nn.Parameter(by_square.permute(0, 3, 4, 2, 5, 1).flatten(4).flatten(2, 3), False)
    conv.stride, conv.padding = (tuple(2 * side for side in pair) for pair in (conv.stride, conv.padding))


def quantise(model: Any, scheme: Scheme, example: Tensor) -> Any:
    """Returns the ONNX model of a marked network with its Q/DQ nodes. `example` is one batch that it takes."""
    onnx, quantization = (require(name, "onnx", "Exporting in int8") for name in ("onnx", "onnxruntime.quantization"))
    graph, by_tensor, names = model.graph, dict[str, QuantisationParameters](), []
    marks = {node.input[0]: node for node in graph.node if node.domain == _DOMAIN}
    for index in reversed(range(len(graph.node))):
        conv = graph.node[index]
        if mark := marks.get(conv.output[0]):
            layer = scheme.layers[mark.attribute[0].s.decode()]
            # A tensor of its own, or a shortcut or a float layer that reads the same one would get it quantised too.
            own = onnx.helper.make_node("Identity", [conv.input[0]], [f"{conv.output[0]}_in"])
            conv.input[0] = own.output[0]
            by_tensor |= {conv.input[0]: layer.input, **({conv.output[0]: layer.output} if layer.output else {})}
            names.append(conv.name)
            graph.node.insert(index, own)
    bypass(graph, {mark.output[0]: name for name, mark in marks.items()})
    model.opset_import.remove(next(entry for entry in model.opset_import if entry.domain == _DOMAIN))

    class OneBatch(quantization.CalibrationDataReader):  # type: ignore[name-defined]
        """quantize_static insists on calibrating, although every range is given."""

        batches = iter([{graph.input[0].name: example.contiguous().numpy()}])

        def get_next(self) -> Any:
            return next(self.batches, None)

    types = quantization.QuantType
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        onnx.save(model, file)
        quantization.quantize_static(
            file,
            file,
            OneBatch(),
            op_types_to_quantize=["Conv"],
            nodes_to_quantize=names,
            per_channel=True,
            reduce_range=not scheme.symmetric,
            activation_type=types.QInt8 if scheme.symmetric else types.QUInt8,
            weight_type=types.QInt8,
            extra_options={
                "TensorQuantOverrides": {name: [_override(one, scheme)] for name, one in by_tensor.items()},
                "QuantizeBias": not scheme.symmetric,
                "OpTypesToExcludeOutputQuantization": ["Conv"] * scheme.symmetric,
            },
        )
        model = onnx.load(file)
    own_inputs = (node for node in model.graph.node if node.op_type == "Identity" and node.output[0] in by_tensor)
    bypass(model.graph, {node.output[0]: node.input[0] for node in own_inputs})
    del model.graph.value_info[:]
    return model


def _override(parameters: QuantisationParameters, scheme: Scheme) -> dict[str, Any]:
    """Returns a tensor's parameters in the form that onnxruntime's quantiser takes."""
    shift, kind = (SYMMETRIC_ZERO_POINT, np.int8) if scheme.symmetric else (0, np.uint8)
    return {
        "scale": np.array(parameters.scale, np.float32),
        "zero_point": np.array(parameters.zero_point - shift, kind),
    }
