"""Making TFLite files through litert-torch, and quantising them through ai-edge-quantizer."""

from collections import Counter
from collections.abc import Container
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from yolox_distill.errors import UserError, require
from yolox_distill.exporting.graph import Run, Source, exporting, simplified
from yolox_distill.inference.layouts import INPUT_NAME, VERSION_KEY, ExportInfo
from yolox_distill.inference.tflite_model import (
    TfliteModel,
    flatbuffer_utils,
    metadata_of,
    native_stderr_dropped,
    read_flatbuffer,
)
from yolox_distill.precision import Precision
from yolox_distill.quantisation.gating import FLAT_LOGIT

CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_SIGNATURE = "serving_default"
_PIXEL_RANGE = (0.0, 255.0)  # An int8 input is then each pixel less 128.


class _ChannelsLast(nn.Module):
    """Gives a module of maps the input and the named outputs of a TFLite file."""

    def __init__(self, maps: nn.Module, info: ExportInfo) -> None:
        super().__init__()
        self.maps, self.names = maps, list(info.outputs)
        self.eval()

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        outputs = self.maps(images.permute(0, 3, 1, 2))
        return {name: output.permute(0, 2, 3, 1) for name, output in zip(self.names, outputs, strict=True)}


def require_tflite() -> Any:
    """Returns litert_torch, or stops if it or another package that an export needs is missing."""
    with native_stderr_dropped(), exporting("litert-torch"):
        return [require(name, "tflite", "Exporting to TFLite") for name in ("ai_edge_quantizer", "litert_torch")][-1]


def write_tflite(source: Source, path: Path) -> None:
    converter, utils = require_tflite(), flatbuffer_utils()
    module = _ChannelsLast(simplified(source), source.info)
    with exporting("litert-torch"), native_stderr_dropped(), torch.no_grad():
        converted = converter.convert(module, sample_kwargs={INPUT_NAME: torch.zeros(1, *source.info.size, 3)})
        model = utils.read_model_from_bytearray(converted.model_content())
    _name_tensors(model)
    if source.info.precision == "int8":
        typical = source.images.permute(0, 2, 3, 1) if source.calibration is None else source.calibration
        model = _quantised(model, typical)
    _add_metadata(model, source.info)
    path.write_bytes(utils.convert_object_to_bytearray(model))


def read_tflite(_: Source, path: Path) -> Run:
    return TfliteModel(path, Precision(torch.device("cpu"))).run


def is_export(path: Path) -> bool:
    return VERSION_KEY in metadata_of(read_flatbuffer(path))


def operators(model: Any, kinds: Container[str]) -> list[Any]:
    """Returns the model's operators of these kinds, in the order in which they run."""
    name = flatbuffer_utils().opcode_to_name
    return [operator for operator in model.subgraphs[0].operators if name(model, operator.opcodeIndex) in kinds]


def _name_tensors(model: Any) -> None:
    """Names the input and the outputs as the signature does, and numbers the rest, whose names fill 100 kB."""
    for number, tensor in enumerate(tensor for graph in model.subgraphs for tensor in graph.tensors):
        tensor.name = str(number).encode()
    (signature,) = model.signatureDefs
    for entry in (*signature.inputs, *signature.outputs):
        model.subgraphs[0].tensors[entry.tensorIndex].name = entry.name


def _add_metadata(model: Any, info: ExportInfo) -> None:
    schema = flatbuffer_utils().schema_fb
    for key, text in info.as_metadata().items():
        model.metadata = [*(model.metadata or ()), schema.MetadataT(key, len(model.buffers))]
        model.buffers.append(schema.BufferT(np.frombuffer(text.encode(), np.uint8)))


def _quantised(model: Any, images: Tensor) -> Any:
    """Returns the model with every tensor in int8, in a range that covers its extremes on these images."""
    from ai_edge_quantizer import Quantizer, calibrator, recipe, recipe_manager
    from ai_edge_quantizer.utils.qsv_utils import min_max_update

    utils, manager = flatbuffer_utils(), recipe_manager.RecipeManager()
    kinds = utils.BuiltinOperator
    leaky = [at for at, code in enumerate(model.operatorCodes) if code.builtinCode == kinds.LEAKY_RELU]
    samples = [{INPUT_NAME: image[None].float().contiguous().numpy()} for image in images]
    with exporting("ai-edge-quantizer"), native_stderr_dropped():
        manager.load_quantization_recipe(recipe.static_wi8_ai8())
        contents = utils.convert_object_to_bytearray(model)
        # Its default, a moving average, is mostly the first image's range.
        observer = calibrator.Calibrator(contents, torch.get_num_threads(), qsv_update_func=min_max_update)
        observer.calibrate({_SIGNATURE: samples}, manager)
        ranges = observer.get_model_qsvs()
        _fit_ranges(model, ranges)
        # LiteRT and Vela have an int8 leaky ReLU, but the quantiser knows none. A hard swish needs the same of it.
        _set_kind(model, leaky, kinds.HARD_SWISH)
        quantiser = Quantizer(utils.convert_object_to_bytearray(model), recipe.static_wi8_ai8())
        result = quantiser.quantize(ranges, enable_progress_report=False)
    model = utils.read_model_from_bytearray(result.quantized_model)
    _set_kind(model, leaky, kinds.LEAKY_RELU)
    _refuse_float_operators(model)
    return model


def _set_kind(model: Any, codes: list[int], kind: int) -> None:
    for at in codes:
        model.operatorCodes[at].builtinCode = model.operatorCodes[at].deprecatedBuiltinCode = kind


def _fit_ranges(model: Any, ranges: dict[str, dict[str, np.ndarray]]) -> None:
    """Gives the input the range of pixels, and ends the ranges before a sigmoid or a SiLU where those are flat."""
    graph, products = model.subgraphs[0], {frozenset(one.inputs) for one in operators(model, ["MUL"])}
    readers = Counter(chain(graph.outputs, *(operator.inputs for operator in graph.operators)))
    pixels = ranges[INPUT_NAME]
    pixels["min"], pixels["max"] = (np.full_like(pixels["min"], end) for end in _PIXEL_RANGE)
    for sigmoid in operators(model, ["LOGISTIC"]):
        (logits,), (share,) = sigmoid.inputs, sigmoid.outputs
        is_silu = {logits, share} in products and readers[share] == 1
        if readers[logits] == 1 + is_silu:
            seen = ranges[graph.tensors[logits].name.decode()]
            seen["min"] = seen["min"].clip(min=-FLAT_LOGIT)
            seen["max"] = seen["max"] if is_silu else seen["max"].clip(max=FLAT_LOGIT)


def _refuse_float_operators(model: Any) -> None:
    utils = flatbuffer_utils()
    for graph in model.subgraphs:
        for operator in graph.operators:
            name = utils.opcode_to_name(model, operator.opcodeIndex)
            is_float = any(graph.tensors[at].type == utils.TensorType.FLOAT32 for at in operator.outputs)
            if is_float and name != "DEQUANTIZE":
                raise UserError(
                    f"ai-edge-quantizer has no int8 form of {name}, which this network uses. Replace that layer, or "
                    "export it with --target tflite and without --int8."
                )
