"""Rewriting the exporter's graph, in place, for runtimes that know fewer operators and older opsets.

onnx.version_converter cannot step Resize, Split or the reductions down from opset 18, so that is done here.
"""

from typing import Any

import numpy as np

from yolox_distill.errors import UserError, require
from yolox_distill.exporting import NEWEST_OPSET

# By the opset that made an operator's second input out of an attribute.
_WAS_AN_ATTRIBUTE = {
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum"), (13, "axes")),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "ReduceMean", "ReduceL2", "ReduceProd"), (18, "axes")),
    "Split": (13, "split"),
}


def drop_needless_nodes(graph: Any) -> None:
    """Removes each Unsqueeze that undoes a Squeeze, and gives Reshape constant shapes. It reads `graph.value_info`."""
    onnx = require("onnx", "onnx", "Exporting to ONNX")
    producers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name for tensor in graph.initializer}
    shapes = {
        value.name: [side.dim_value or -1 for side in value.type.tensor_type.shape.dim] for value in graph.value_info
    }
    same = {}
    for node in graph.node:
        shape = shapes.get(node.output[0])
        if node.op_type == "Unsqueeze" and (earlier := producers.get(node.input[0])) and earlier.op_type == "Squeeze":
            if shape and shape == shapes.get(earlier.input[0]):
                same[node.output[0]] = earlier.input[0]
        elif node.op_type == "Reshape" and node.input[1] not in constants and shape and shape.count(-1) <= 1:
            node.input[1] = f"{node.output[0]}_shape"
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(shape, np.int64), node.input[1]))
    bypass(graph, same)


def reverse_colours(graph: Any) -> None:
    """Makes a float32 graph take its input's channels in the opposite order, with no operator but a convolution."""
    onnx, images = require("onnx", "onnx", "Exporting to ONNX"), graph.input[0].name
    first, *others = (node for node in graph.node if images in node.input)
    weight = next((tensor for tensor in graph.initializer if tensor.name in first.input[1:2]), None)
    if first.op_type == "Conv" and weight and weight.dims[1] == 3 and not others:
        weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight)[:, ::-1], weight.name))
        return
    bypass(graph, {images: "reversed"})
    graph.initializer.append(onnx.numpy_helper.from_array(np.eye(3, dtype=np.float32)[::-1, :, None, None], "reverse"))
    graph.node.insert(0, onnx.helper.make_node("Conv", [images, "reverse"], ["reversed"], kernel_shape=[1, 1]))


def bypass(graph: Any, same: dict[str, str]) -> None:
    """Makes all nodes read each key of `same` from its value, and removes what nothing reads any more."""
    for node in graph.node:
        node.input[:] = [same.get(name, name) for name in node.input]
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return  # A branch or a loop may read any tensor.
    needed = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(graph.node[index].input)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def lower(model: Any, opset: int) -> None:
    """Turns a model of the newest opset into one of `opset`, in the oldest file format that holds it."""
    onnx = require("onnx", "onnx", "Exporting to ONNX")
    graph, value_of = model.graph, onnx.helper.get_attribute_value
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in (node for node in graph.node if not node.domain and opset < NEWEST_OPSET):
        if not onnx.defs.has(node.op_type, opset):
            raise UserError(f"The network needs {node.op_type}, which opset {opset} lacks. Raise --opset.")
        new, old = (onnx.defs.get_schema(node.op_type, version) for version in (NEWEST_OPSET, opset))
        for attribute in [one for one in node.attribute if one.name not in old.attributes]:
            default = new.attributes[attribute.name].default_value
            is_default = default.name and value_of(attribute) == value_of(default)
            # No shape here holds a zero, and equal parts are an older Split's default.
            if not (is_default or attribute.name in ("allowzero", "num_outputs")):
                raise UserError(
                    f"The network needs {node.op_type}'s {attribute.name}, which opset {opset} lacks. Raise --opset."
                )
            node.attribute.remove(attribute)
        since, name = _WAS_AN_ATTRIBUTE.get(node.op_type, (0, ""))
        if opset < since and len(node.input) == 2 and node.input[1] in constants:
            values = onnx.numpy_helper.to_array(constants[node.input.pop()]).flatten().tolist()
            node.attribute.append(onnx.helper.make_attribute(name, values))
        if node.op_type == "Resize" and opset < 13:  # Its optional inputs were empty tensors then.
            node.input[:] = [name or f"{node.output[0]}_unused" for name in node.input]
            graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(0, np.float32), f"{node.output[0]}_unused"))
    bypass(graph, {})
    own = next(entry for entry in model.opset_import if not entry.domain)
    own.version = opset
    model.ir_version = onnx.helper.find_min_ir_version_for([own])
