"""Exports for a target, and ONNX files whose outputs are maps."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch import nn

import yolox_distill as yd
from tests.inference import small, toy
from tests.support.commands import command
from yolox_distill.checkpoint.contents import ModelInfo, save_checkpoint
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.inference.detector import Detector
from yolox_distill.models.blocks import BaseConv
from yolox_distill.structures import network_input

onnx, onnxruntime, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnxscript"))
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


class ReluExp(small.Exp):
    def get_model(self):
        return with_relu(super().get_model())


def with_relu(network):
    for block in network.modules():
        if isinstance(block, BaseConv):
            block.act = nn.ReLU()
    return network


@pytest.fixture(scope="module")
def pixels(tiny_data):
    return np.stack([cv2.imread(str(file)) for file in sorted(tiny_data.glob("train2017/*"))])


@pytest.fixture(scope="module")
def network(pixels):
    """One of its stem's channels dwarfs the others, which int8 cannot hold unless they are equalised."""
    images = network_input(torch.from_numpy(pixels))
    network = with_relu(small.small_network(images)).train()
    with torch.no_grad():
        network(images)
        network.backbone[0].conv.bn.weight[0] *= 300
        network.backbone[0].conv.bn.bias[0] *= 300
        network.backbone[1].dconv.conv.weight[0] /= 300
    return network.eval()


@pytest.fixture(scope="module")
def checkpoint(network, tmp_path_factory):
    return small.small_checkpoint(tmp_path_factory.mktemp("relu") / "relu.pth", network)


@pytest.fixture(scope="module")
def for_rknn(checkpoint, tiny_data, tmp_path_factory):
    file = tmp_path_factory.mktemp("for rknn") / "it's small.onnx"
    return yd.export(checkpoint, file, exp=ReluExp, target="rknn", data=tiny_data)


@pytest.fixture(scope="module")
def rknn_file(for_rknn):
    return for_rknn.path


@pytest.fixture(scope="module")
def toy_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("toy") / "toy.pth"
    save_checkpoint(file, toy.toy_network(), ModelInfo(None, small.CLASSES[:3], small.SIZE, small.SIZE))
    return file


@torch.no_grad()
def level_of(network, pixels):
    """[images, 5 + classes, 8, 8], by hand from the network's rows."""
    found = network(network_input(torch.from_numpy(pixels)))
    rows = torch.cat([found.raw_boxes, found.objectness[..., None].sigmoid(), found.classes.sigmoid()], 2)
    return rows.view(len(pixels), 8, 8, -1).permute(0, 3, 1, 2).numpy()


def error_of(level, network, pixels):
    """The mean error, as a share of that from passing the colours in the wrong order."""
    expected, swapped = (level_of(network, one) for one in (pixels, pixels[..., ::-1].copy()))
    return np.abs(level - expected).mean() / np.abs(swapped - expected).mean()


@pytest.mark.slow
def test_the_file_for_rknn_takes_rgb_and_gives_levels_through_npu_operators(rknn_file, network, pixels):
    model, session = onnx.load(rknn_file), onnxruntime.InferenceSession(rknn_file)
    (level,) = session.run(["output_8"], {"images": pixels[:1, :, :, ::-1].transpose(0, 3, 1, 2).astype(np.float32)})
    # Its weights are rounded already.
    assert error_of(level, network, pixels[:1]) < 0.1
    assert model.opset_import[0].version == 12 and session.get_inputs()[0].shape == [1, 3, 64, 64]
    assert json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])["colour_order"] == "RGB"
    assert {node.op_type for node in model.graph.node} == {
        "Conv",
        "Clip",
        "Add",
        "MaxPool",
        "Concat",
        "Resize",
        "Sigmoid",
    }
    windows = [one.ints for node in model.graph.node for one in node.attribute if one.name == "kernel_shape"]
    assert [5, 5] not in windows
    stem = next(one for one in model.graph.initializer if one.name == model.graph.node[0].input[1])
    sizes = np.abs(onnx.numpy_helper.to_array(stem)).max(axis=(1, 2, 3))
    assert stem.dims == [8, 3, 6, 6] and sizes[0] < 10 * np.median(sizes)

    images = sorted(rknn_file.with_name("it's small_rknn").glob("*.png"))
    assert sorted(cv2.imread(str(file)).tobytes() for file in images) == sorted(one.tobytes() for one in pixels)


@pytest.mark.slow
def test_commands_open_it_as_they_do_its_checkpoint(rknn_file, checkpoint, pixels, tiny_data, tmp_path):
    found = Detector.load(rknn_file)(pixels[0])
    expected = Detector.load(checkpoint, network=ReluExp().get_model())(pixels[0])
    assert found.names[0] == expected.names[0] and found.scores[0] == pytest.approx(expected.scores[0], abs=0.02)
    assert np.median(np.abs(found.boxes[:, None] - expected.boxes).max(axis=2).min(axis=1)) < 0.5
    assert command("eval", "-c", rknn_file, "--data", tiny_data) == 0
    assert command("predict", "-c", rknn_file, tiny_data / "val2017", "--output", tmp_path) == 0
    assert command("profile", rknn_file) == 0


@pytest.mark.slow
def test_an_export_for_a_toolchain_comes_with_its_simulation_in_int8(for_rknn, network, pixels):
    rounded = level_of(for_rknn.simulation, pixels)
    assert error_of(rounded, network, pixels) < 0.3 and len(np.unique(rounded[:, :4])) <= 256


@pytest.mark.slow
def test_a_custom_head_is_cut_into_branches_for_hailo(toy_file, pixels, tiny_data, tmp_path):
    file = yd.export(toy_file, tmp_path / "m.onnx", exp=toy.Exp, target="hailo", data=tiny_data).path
    images = {"images": pixels[:1].transpose(0, 3, 1, 2).astype(np.float32)}
    branches = onnxruntime.InferenceSession(file).run(["boxes_8", "objectness_8", "classes_8"], images)
    np.testing.assert_allclose(np.hstack(branches), level_of(toy.toy_network(), pixels[:1]), atol=1e-4)
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.slow
def test_the_folder_for_rknn_is_replaced_only_while_its_script_is_unedited(tiny_data, tmp_path):
    network = toy.toy_network(pixel_scale=1.0)
    torch.save({"model": network.state_dict()}, weights := tmp_path / "old.pth")
    # With --legacy, the first layer is no convolution that could take the colours in the other order.
    settings = {"exp": toy.Exp, "legacy": True, "test_size": 64, "target": "rknn", "int8_max_loss": 1}
    settings["data"] = shutil.copytree(tiny_data / "val2017", tmp_path / "photos")
    settings["num_classes"] = 3
    export, folder = partial(yd.export, weights, tmp_path / "m.onnx", **settings), tmp_path / "m_rknn"
    folder.mkdir()
    for name in ("build.py", "calibration_40.png", "notes.txt"):
        (folder / name).write_text("mine")
    with pytest.raises(UserError, match=r"build\.py exists"):
        export()
    (folder / "build.py").unlink()
    with pytest.raises(UserError, match=r"calibration_40\.png exists"):
        export()
    assert not (tmp_path / "m.onnx").exists()
    export(overwrite=True)
    export()
    assert len(list(folder.glob("*.png"))) == 5 and (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m.onnx --target rknn --decode", "Leave --decode off"),
        ("m.onnx --target hailo --with-nms", "Leave --with-nms off"),
        ("m.onnx --target rknn -b 2", "takes batches of 1"),
        ("m.onnx --target tensorrt --opset 18", "takes opset 13"),
        ("m.onnx --target rknn --int8", "its toolchain quantises"),
        ("m.onnx --target hailo", "Pass --data PATH"),
        ("m.onnx --target ethos-u", "takes a .tflite file"),
        ("m.pt2 --target cpu", "takes a .onnx file"),
        ("m.tflite --fp16", "The target tflite has no file in float16"),
        ("m.tflite --decode", "Leave --decode off"),
        ("m.tflite --opset 12", "only to an .onnx file"),
    ],
)
def test_what_contradicts_the_target_is_refused(words, message, toy_file, tmp_path, capsys):
    name, *flags = words.split()
    assert command("export", "-c", toy_file, "-f", toy.__file__, "--output", tmp_path / name, *flags) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_collapse_in_the_simulation_is_refused_with_the_training_command(
    pixels, tiny_data, tmp_path, monkeypatch, logged
):
    photos = tiny_data / "val2017"  # which train takes only as unlabelled images
    weights = small.small_checkpoint(
        tmp_path / "silu.pth", small.small_network(network_input(torch.from_numpy(pixels)))
    )
    aps = iter([0.3, 0.1])
    monkeypatch.setattr(Evaluator, "evaluate", lambda *_: type("Scores", (), {"figures": {"AP50": next(aps)}}))
    with pytest.raises(UserError, match=r"falls from 30\.0 to 10\.0") as error:
        yd.export(weights, tmp_path / "m.onnx", exp=small.Exp, target="rknn", data=photos)
    remedy = f"yolox-distill train -f EXP --teacher {weights} --unlabeled {photos} --target rknn"
    assert remedy in str(error.value) and any(line.startswith("WARNING") and remedy in line for line in logged)
    assert list(tmp_path.iterdir()) == [weights]


def cut_file(path, channels, boxes="0.5, 0.5, 0, -0.001"):
    """Another tool's file, without metadata. At every anchor it finds the second of two classes, with 0.8 × 0.5."""
    values = np.array([*map(float, boxes.split(",")), 0.8, 0.1, 0.5], np.float32)
    parts = np.split(values, np.cumsum(channels)[:-1])
    maps = [np.tile(part[None, :, None, None], (1, 1, side, side)) for side in (8, 4, 2) for part in parts]
    helper, names = onnx.helper, [str(number) for number in range(len(maps))]
    nodes = [
        helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(one))
        for name, one in zip(names, maps, strict=True)
    ]
    images, *outputs = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in [("x", (1, 3, 64, 64)), *((name, None) for name in names)]
    )
    graph = helper.make_graph(nodes, "cut", [images], outputs)
    onnx.save(helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 12)]), path)
    return path


@pytest.mark.parametrize("channels", [[7], [4, 1, 2]])
def test_another_tools_file_with_three_or_nine_outputs_is_read(channels, tmp_path):
    found = Detector.load(cut_file(tmp_path / "a.onnx", channels), classes=["a", "b"])(np.zeros((64, 64, 3), np.uint8))
    assert found.names == ("b",) * 84 and found.scores == pytest.approx(0.4)
    assert [32, 32, 64, 64] in found.boxes.round().tolist()


def test_the_maps_of_other_detectors_are_refused(tmp_path):
    with pytest.raises(UserError, match="not YOLOX's levels or branches"):
        Detector.load(cut_file(tmp_path / "v6.onnx", [4, 2, 1]))
    with pytest.raises(UserError, match="not YOLOX's raw values"):
        Detector.load(cut_file(tmp_path / "v5.onnx", [7], "0.5, 0.5, 0.4, 0.4"))


@pytest.mark.devices
def test_the_script_builds_a_file_that_rockchips_simulator_runs_as_pytorch_does(
    rknn_file, network, pixels, tiny_data, tmp_path
):
    if not (python := os.environ.get("YOLOX_DISTILL_RKNN_PYTHON")):
        pytest.skip("set YOLOX_DISTILL_RKNN_PYTHON to an interpreter with rknn-toolkit2, or run `make devices`")
    script = rknn_file.with_name("it's small_rknn") / "build.py"
    subprocess.run([python, script, "rk3566"], check=True, cwd=tmp_path)
    assert script.with_name("it's small_rk3566.rknn").read_bytes().startswith(b"RKNN") and not list(tmp_path.iterdir())

    np.save(images := tmp_path / "rgb.npy", pixels[..., ::-1])
    words = [script, "rk3588", "{}", images, tmp_path / "outputs.npz"]
    subprocess.run([python, BENCHMARKS / "rknn_inference.py", *words], check=True)
    (level,) = np.load(tmp_path / "outputs.npz").values()
    assert error_of(level, network, pixels) < 0.3

    words = [rknn_file, "--data", tiny_data, "--python", python]
    assert subprocess.check_output([sys.executable, BENCHMARKS / "rknn_simulator.py", *words]).startswith(b"AP ")
