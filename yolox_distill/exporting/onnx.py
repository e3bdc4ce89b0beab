"""Making ONNX models: the network's through torch's exporter, and NMS in ONNX's own operators."""

from pathlib import Path
from typing import Any

import torch

from yolox_distill import __version__
from yolox_distill.errors import UserError, require
from yolox_distill.exporting import NEWEST_OPSET
from yolox_distill.exporting.graph import Run, Source, exporting, simplified, trace
from yolox_distill.exporting.int8 import quantise
from yolox_distill.exporting.opsets import drop_needless_nodes, lower, reverse_colours
from yolox_distill.inference.layouts import INPUT_NAME, OUTPUT_NAME, ExportInfo
from yolox_distill.inference.onnx_model import OnnxModel
from yolox_distill.precision import Precision

_BATCH = "batch"
_PRODUCER = "yolox_distill"
_MAX_BYTES = 2**31 - 1

# Each anchor competes only in its best class. The survivors are marked on the anchors, so that TopK has a fixed shape.
_NMS = """
<ir_version: 8, opset_import: ["" : {opset}]>
nms (float[{batch}, {anchors}, {columns}] decoded) => (float[{batch}, {most}, 6] detections)
<int64[4] parts = {{2, 2, 1, {classes}}}, int64[1] last = {{2}}, int64[1] most = {{{most}}},
 int64[2] image_and_anchor = {{0, 2}}, int64[3] row_shape = {{1, 1, 6}}, int64[1, {groups}, 1] labels = {{{labels}}},
 float half = {{0.5}}, float dropped = {{-1.0}}, float[6] filler = {{0, 0, 0, 0, 0, -1}},
 float[1] iou = {{{iou:.9f}}}, float[1] confidence = {{{confidence:.9f}}}>
{{
    centres, sizes, objectness, probabilities = Split <axis = 2> (decoded, parts)
    reach = Mul(sizes, half)
    low = Sub(centres, reach)
    high = Add(centres, reach)
    boxes = Concat <axis = 2> (low, high)
    best = ReduceMax(probabilities, last)
    label = ArgMax <axis = 2> (probabilities)
    score = Mul(objectness, best)

    label_row = Transpose <perm = [0, 2, 1]> (label)
    score_row = Transpose <perm = [0, 2, 1]> (score)
    {competes}
    selected = NonMaxSuppression(boxes, by_class, most, iou, confidence)

    indices = Gather <axis = 1> (selected, image_and_anchor)
    kept_scores = GatherND(score, indices)
    score_shape = Shape(score)
    all_dropped = Expand(dropped, score_shape)
    marked = ScatterND(all_dropped, indices, kept_scores)
    top_scores, top_anchors = TopK <axis = 1> (marked, most)

    label_number = Cast <to = 1> (label)
    rows = Concat <axis = 2> (boxes, score, label_number)
    picks = Expand(top_anchors, row_shape)
    top_rows = GatherElements <axis = 1> (rows, picks)
    found = Greater(top_scores, dropped)
    detections = Where(found, top_rows, filler)
}}
"""
_BY_CLASS = "competes = Equal(label_row, labels) by_class = Where(competes, score_row, dropped)"
_ACROSS_CLASSES = "by_class = Identity(score_row)"


def require_onnx() -> Any:
    """Returns the onnx package, or stops if it or another package that an export needs is missing."""
    return [require(name, "onnx", "Exporting to ONNX") for name in ("onnxruntime", "onnxscript", "onnx")][-1]


def write_onnx(source: Source, path: Path) -> None:
    require_onnx()
    program = trace(simplified(source), source.info.size, source.batch_size)
    with exporting("The ONNX exporter"):
        exported = torch.onnx.export(
            program,
            input_names=[INPUT_NAME],
            output_names=list(source.info.outputs),
            opset_version=NEWEST_OPSET,
            dynamo=True,
            verbose=False,
        )
        assert exported
        model = exported.model_proto
    graph = model.graph
    drop_needless_nodes(graph)
    # The exporter's notes hold this machine's paths, and need a newer IR version.
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    for value in () if source.batch_size else (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = _BATCH
    lower(model, source.opset)
    if source.scheme:
        quantise(model, source.scheme)
    if source.info.colour_order == "RGB":
        reverse_colours(model.graph)
    _save(model, source.info, path)


def read_onnx(_: Source, path: Path) -> Run:
    return OnnxModel(path, Precision(torch.device("cpu"))).run


def is_export(path: Path) -> bool:
    return bool(require_onnx().load_from_string(path.read_bytes()).producer_name == _PRODUCER)


def add_nms(info: ExportInfo, path: Path) -> None:
    """Turns a file in the decoded layout into one in the nms layout."""
    assert info.nms
    onnx = require_onnx()
    decoded = onnx.load_from_string(path.read_bytes())
    batch, anchors, columns = (side.dim_value for side in decoded.graph.output[0].type.tensor_type.shape.dim)
    groups = 1 if info.nms.class_agnostic else info.class_count
    text = _NMS.format(
        opset=NEWEST_OPSET,
        batch=batch or _BATCH,
        anchors=anchors,
        columns=columns,
        classes=info.class_count,
        groups=groups,
        labels=", ".join(map(str, range(groups))),
        competes=_ACROSS_CLASSES if info.nms.class_agnostic else _BY_CLASS,
        most=info.nms.max_detections,
        iou=info.nms.iou,
        confidence=info.nms.confidence,
    )
    ending = onnx.compose.add_prefix(onnx.parser.parse_model(text), "nms/")
    lower(ending, next(entry.version for entry in decoded.opset_import if not entry.domain))
    model = onnx.compose.merge_models(decoded, ending, io_map=[(OUTPUT_NAME, ending.graph.input[0].name)])
    names = {OUTPUT_NAME: "decoded", model.graph.output[0].name: OUTPUT_NAME}
    for node in model.graph.node:
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
    model.graph.output[0].name = OUTPUT_NAME
    _save(model, info, path)


def _save(model: Any, info: ExportInfo, path: Path) -> None:
    onnx = require_onnx()
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _MAX_BYTES:
        raise UserError("The weights pass the 2 GB that one ONNX file can hold. Try --fp16, or export to .pt2.")
    model.producer_name, model.producer_version = _PRODUCER, __version__
    onnx.helper.set_model_props(model, info.as_metadata())
    with exporting("ONNX's checker"):
        onnx.checker.check_model(model, full_check=True)
    path.write_bytes(model.SerializeToString())
