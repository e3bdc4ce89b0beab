"""Exported files in OpenCV, in OpenVINO and in the example for devices."""

import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import yolox_distill as yd
from tests.commands.test_int8_export import distance, outputs
from tests.inference import small
from yolox_distill.structures import network_input

onnx, onnxruntime, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnxscript"))
pytestmark = pytest.mark.slow
PHOTO = cv2.resize(np.random.default_rng(0).integers(0, 256, (9, 12, 3), dtype=np.uint8), (128, 96))
PIXELS = torch.from_numpy(np.stack([PHOTO[:64, :64], PHOTO[32:, 64:]]))
IMAGES = network_input(PIXELS).contiguous().numpy()
FILES = {
    "default": {},
    "old": {"opset": 11, "batch_size": 2},
    "nms": {"opset": 11, "with_nms": True, "class_agnostic": True, "confidence": 0.2},
    "int8": {"int8": True, "opset": 13},
    "levels": {"target": "rknn", "int8_max_loss": 1.0},
    "branches": {"target": "hailo", "int8_max_loss": 1.0},
}


@pytest.fixture(scope="module")
def network():
    return small.small_network(network_input(PIXELS))


@pytest.fixture(scope="module")
def folder(network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    checkpoint = small.small_checkpoint(folder / "small.pth", network)
    (folder / "images").mkdir()
    for index, image in enumerate(PIXELS.numpy()):
        cv2.imwrite(str(folder / "images" / f"{index}.png"), image)
    for name, keywords in FILES.items():
        data = {"data": folder / "images"} if name in ("int8", "levels", "branches") else {}
        yd.export(checkpoint, folder / f"{name}.onnx", exp=small.Exp, **keywords, **data)
    return folder


def test_files_have_their_opset_and_batch_and_none_of_the_operators_that_old_runtimes_refuse(folder):
    for name, opset, batch in (("default", 18, "batch"), ("old", 11, 2)):
        model = onnx.load(folder / f"{name}.onnx")
        side = model.graph.input[0].type.tensor_type.shape.dim[0]
        assert (model.opset_import[0].version, side.dim_value or side.dim_param) == (opset, batch)
        assert not {"Squeeze", "Unsqueeze", "Shape"} & {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("name", ["default", "old"])
def test_opencv_agrees_with_pytorch(name, folder, network):
    opened = cv2.dnn.readNetFromONNX(str(folder / f"{name}.onnx"))
    opened.setInput(IMAGES)
    np.testing.assert_allclose(opened.forward(), outputs(network, PIXELS), atol=1e-3)


@pytest.mark.parametrize(("name", "limit"), [("default", 1e-4), ("old", 1e-4), ("int8", 0.03)])
def test_openvino_agrees_with_pytorch(name, limit, folder, network, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # OpenVINO then sends no usage reports.
    core = pytest.importorskip("openvino").Core()
    compiled = core.compile_model(folder / f"{name}.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert distance(compiled(IMAGES)[0], outputs(network, PIXELS)) < limit


def test_profile_times_a_file_in_openvino_without_its_telemetry(folder):
    if not find_spec("openvino"):
        pytest.skip("OpenVINO is not installed")
    code = (
        "import atexit, sys; from yolox_distill.cli import main;"
        "atexit.register(lambda: print([one for one in sys.modules if one.startswith('openvino_telemetry')])); main()"
    )
    words = ["profile", folder / "old.onnx", "--target", "openvino"]
    printed = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=True).stdout
    assert printed.endswith("in OpenVINO, CPU, 1 thread.\n[]\n")


def test_the_nms_in_a_file_can_cross_classes(folder):
    by_class, across = (
        yd.Detector.load(folder / "default.onnx", confidence=0.2, class_agnostic=crosses)(PHOTO)
        for crosses in (False, True)
    )
    found = yd.Detector.load(folder / "nms.onnx", confidence=0.2)(PHOTO)
    assert 0 < len(across) < len(by_class) and found.names == across.names
    np.testing.assert_allclose(found.boxes, across.boxes, atol=0.01)


@pytest.mark.parametrize("name", FILES)
def test_the_example_finds_what_the_detector_does(name, folder):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/run_onnx.py"))
    file = folder / f"{name}.onnx"
    # Each 2x2 square is one colour, so that halving it is exact in any arithmetic.
    image = PHOTO[:48, :64].repeat(2, 0).repeat(2, 1)
    rows, expected = example["OnnxDetector"](str(file))(image), yd.Detector.load(file)(image)
    assert len(rows) > 3
    np.testing.assert_allclose(rows, np.column_stack([expected.boxes, expected.scores, expected.labels]), atol=1e-3)
    for size in ((37, 50), (150, 200)):
        assert np.abs(example["resized"](PHOTO, *size) - cv2.resize(PHOTO, size[::-1])).max() <= 1
