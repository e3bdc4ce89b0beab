"""Finding, in a quantised ONNX graph, how coarsely its scores are rounded."""

from pathlib import Path

from yolox_distill.errors import require

_ROUNDING = ("QuantizeLinear", "DequantizeLinear")
# Operators that pass values on as they are, and which of their inputs holds the scores: the last columns of a row.
_SCORES_INPUT = {
    **dict.fromkeys((*_ROUNDING, "Identity", "Cast", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), 0),
    **{"Slice": 0, "Split": 0, "ScatterND": 0, "Concat": -1},
}


def score_step(path: Path) -> float:
    """Returns the largest step to which scores are rounded between their sigmoid and the output, or 0 if none."""
    onnx = require("onnx", "onnx", "Running a quantised ONNX file")
    graph = onnx.load(str(path)).graph
    producers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    step, node = 0.0, producers.get(graph.output[0].name)
    while node is not None and node.op_type in _SCORES_INPUT:
        scale = constants.get(node.input[1]) if node.op_type in _ROUNDING else None
        if scale is not None and scale.data_type:
            step = max(step, float(onnx.numpy_helper.to_array(scale).flat[-1]))
        node = producers.get(node.input[_SCORES_INPUT[node.op_type]])
    return step
