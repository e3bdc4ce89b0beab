"""Calibrated int8 files, against onnxruntime's own arithmetic."""

import json
import shutil
from collections import Counter
from contextlib import nullcontext

import cv2
import numpy as np
import pytest
import torch

import yolox_distill as yd
from tests.inference import small, toy
from tests.support.commands import command, scored
from tests.support.runs import watched_scoring
from yolox_distill.checkpoint.contents import ModelInfo, load_checkpoint, save_checkpoint
from yolox_distill.data.loading import source
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.scores import Scores
from yolox_distill.exporting.clock import Times
from yolox_distill.inference.onnx_model import OnnxModel
from yolox_distill.quantisation.calibration import calibrate, min_max_scheme
from yolox_distill.quantisation.scheme import QuantisationParameters, Scheme
from yolox_distill.quantisation.simulation import FakeQuantiser, simulated
from yolox_distill.structures import network_input

onnx, onnxruntime, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnxscript"))
# The symmetric form is not timed against a float file, which spares a second export.
QUICK = {"exp": toy.Exp, "int8": True, "target": "tensorrt"}


def training_pixels(data):
    return torch.from_numpy(np.stack([cv2.imread(str(file)) for file in sorted(data.glob("train2017/*"))]))


@pytest.fixture(scope="module")
def pixels(tiny_data):
    return training_pixels(tiny_data)


@pytest.fixture(scope="module")
def network(pixels):
    return small.small_network(network_input(pixels), wide=True)


@pytest.fixture(scope="module")
def checkpoint(network, tmp_path_factory):
    return small.small_checkpoint(tmp_path_factory.mktemp("small") / "small.pth", network)


@pytest.fixture(scope="module")
def toy_file(tmp_path_factory):
    """For tests of what happens around the file, since it exports fastest."""
    file = tmp_path_factory.mktemp("toy") / "toy.pth"
    save_checkpoint(file, toy.toy_network(), ModelInfo(None, small.CLASSES[:3], small.SIZE, small.SIZE))
    return file


@pytest.fixture
def schemes(monkeypatch):
    """Those that the test's exports calibrate."""
    made, summary = [], Scheme.summary
    monkeypatch.setattr(Scheme, "summary", lambda scheme: made.append(scheme) or summary(scheme))
    return made


@torch.no_grad()
def outputs(network, pixels):
    found = network(network_input(pixels))
    return torch.cat([found.raw_boxes, found.objectness[..., None].sigmoid(), found.classes.sigmoid()], 2).numpy()


def file_outputs(file, pixels):
    return onnxruntime.InferenceSession(file).run(None, {"images": network_input(pixels).contiguous().numpy()})[0]


def kernels(file):
    """Counts the operators that onnxruntime runs."""
    options = onnxruntime.SessionOptions()
    # The last level turns some products into convolutions, on some CPUs.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(file.with_stem("optimised")), 3
    onnxruntime.InferenceSession(file, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def distance(first, second):
    return np.abs(first - second).mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_and_its_gradient_are_torchs_in_float32(dtype):
    values = torch.linspace(-3, 9, 1000).to(dtype).view(1, 1, -1, 1).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        rounded = FakeQuantiser(QuantisationParameters(1 / 32, 40), values.device)(values)
    expected = torch.fake_quantize_per_tensor_affine(values.float(), 1 / 32, 40, 0, 255)
    assert rounded.dtype == torch.float32 and torch.equal(rounded, expected)
    ours, torchs = (torch.autograd.grad(result.sum(), values)[0] for result in (rounded, expected))
    assert (ours != torchs).sum() <= 1 and 0 < ours.sum() < 1000


def test_channel_scales_cure_a_wide_channel_of_silu(network, pixels):
    exact, equalised = outputs(network, pixels), calibrate(network, pixels)
    assert len(equalised.layers) == small.CONVOLUTIONS and set(small.WIDE) <= set(equalised.equalised_layers)
    schemes = min_max_scheme(network, pixels), equalised
    before, after = (distance(outputs(simulated(network, scheme), pixels), exact) for scheme in schemes)
    assert after < before / 3
    assert Scheme.of_record(json.loads(json.dumps(equalised.as_record()))) == equalised
    assert np.array_equal(outputs(network, pixels), exact)


@pytest.mark.slow
def test_the_file_runs_in_int8_as_simulated(
    schemes, network, checkpoint, pixels, tiny_data, tmp_path, monkeypatch, logged
):
    monkeypatch.setattr("yolox_distill.exporting.costs.in_turns", lambda *_, **__: Times([2.0, 3.0], busy=False))
    file = tmp_path / "int8.onnx"
    result = yd.export(checkpoint, file, exp=small.Exp, data=tiny_data, int8=True, opset=13)
    assert (result.float_ms, result.int8_ms) == (2, 3) and any("slower than float" in line for line in logged)
    found, exact = file_outputs(file, pixels), outputs(network, pixels)
    simulation = outputs(simulated(network, schemes[-1]), pixels)
    assert distance(found, simulation) < 0.1 * distance(found, exact) < 0.005

    kinds = kernels(file)
    assert (kinds["QLinearConv"], kinds["Conv"] + kinds["FusedConv"]) == (small.CONVOLUTIONS, 0)

    model = onnx.load(file)
    summary = json.loads({entry.key: entry.value for entry in model.metadata_props}["int8"])
    assert (summary["calibration_images"], summary["trained"]) == (12, False)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 13)]
    report = scored(tmp_path, "-c", file, "--data", tiny_data)
    assert (report["precision"], report["AP"]) == ("int8", pytest.approx(result.int8_ap))
    assert "int8 on the CPU" in repr(yd.Detector.load(file))
    cv2.imwrite(str(image := tmp_path / "image.png"), np.zeros((64, 64, 3), np.uint8))
    assert command("predict", "-c", file, image, "--output", tmp_path / "found") == 0
    assert json.loads((tmp_path / "found/detections.json").read_text())["info"]["precision"] == "int8"
    # As if another tool had quantised a float export.
    next(entry for entry in model.metadata_props if entry.key == "precision").value = "float32"
    onnx.save(model, tmp_path / "other.onnx")
    assert scored(tmp_path, "-c", tmp_path / "other.onnx", "--data", tiny_data)["precision"] == "int8"


@pytest.mark.slow
def test_a_relu_network_stays_in_integers_from_its_input_to_its_last_convolutions(schemes, pixels, tiny_data, tmp_path):
    network = small.small_network(network_input(pixels), wide=True, exp=small.ReluExp)
    network.backbone[2].conv1.bn.weight.data[0], network.backbone[2].conv1.bn.bias.data[0] = 1e-12, 1.0  # a dead filter
    checkpoint, file = small.small_checkpoint(tmp_path / "relu.pth", network), tmp_path / "int8.onnx"
    yd.export(checkpoint, file, exp=small.ReluExp, data=tiny_data, int8=True, target="openvino")
    kinds = kernels(file)
    counted = ("QuantizeLinear", "QLinearConv", "QLinearAdd", "QLinearLeakyRelu", "DequantizeLinear", "Mul", "Relu")
    assert [kinds[kind] for kind in counted] == [1, small.CONVOLUTIONS, 1, 1, 3, 0, 0]
    found, exact = file_outputs(file, pixels), outputs(network, pixels)
    simulation = outputs(simulated(network, schemes[-1]), pixels)
    assert distance(found, simulation) < 0.3 * distance(found, exact) < 0.01


@pytest.mark.slow
def test_the_symmetric_form_from_a_folder_of_images(schemes, network, checkpoint, pixels, tiny_data, tmp_path):
    folder, file = shutil.copytree(tiny_data / "train2017", tmp_path / "photos"), tmp_path / "int8.onnx"
    result = yd.export(checkpoint, file, exp=small.Exp, data=folder, int8=True, target="tensorrt", int8_max_loss=0.2)
    graph = onnx.load(file).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zeros = [constants[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert len(zeros) == 3 * small.CONVOLUTIONS - 4 and result.int8_ap is None  # Two inputs are read twice.
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    assert all(constants[node.input[2]].dtype == np.float32 for node in graph.node if node.op_type == "Conv")
    simulation = outputs(simulated(network, schemes[-1]), pixels)
    assert distance(file_outputs(file, pixels), simulation) < 0.1 * distance(simulation, outputs(network, pixels))


@pytest.mark.slow
def test_a_large_loss_is_refused_and_leaves_the_earlier_file(checkpoint, tiny_data, tmp_path, monkeypatch):
    def evaluate(evaluator, network, _):
        scored.append(len(evaluator.annotations))
        return Scores({"AP": 0.05 if isinstance(network, OnnxModel) else 0.3}, {})

    scored, file = [], tmp_path / "a.onnx"
    data = shutil.copytree(tiny_data, tmp_path / "data", ignore=shutil.ignore_patterns("*val2017*"))
    monkeypatch.setattr(Evaluator, "evaluate", evaluate)
    file.write_text("earlier")
    with pytest.raises(UserError, match=r"falls from 30\.0 to 5\.0.* train -f EXP --teacher .* --target cpu act relu"):
        yd.export(checkpoint, file, exp=small.Exp, data=data, int8=True, with_nms=True, batch_size=2, overwrite=True)
    assert file.read_text() == "earlier" and sorted(tmp_path.iterdir()) == [file, data]
    assert scored == [2, 2]  # 15 % of the twelve training images


@pytest.mark.parametrize(
    ("before", "after", "limit", "passes"),
    [(0.336, 0.321, 0.1, True), (0.336, 0.276, 0.1, False), (0.336, 0.276, 0.2, True), (0.02, 0.012, 0.1, True)],
)
def test_the_limit_is_a_share_of_the_ap_and_more_than_a_point(
    before, after, limit, passes, toy_file, tiny_data, tmp_path, monkeypatch
):
    def evaluate(_, network, *__):
        return Scores({"AP": after if isinstance(network, OnnxModel) else before}, {})

    monkeypatch.setattr(Evaluator, "evaluate", evaluate)
    with nullcontext() if passes else pytest.raises(UserError, match="a loss of 18%"):
        result = yd.export(toy_file, tmp_path / "a.onnx", **QUICK, data=tiny_data, int8_max_loss=limit)
        assert (result.float_ap, result.int8_ap) == (before, after)


@pytest.mark.parametrize("is_trained", [False, True])
def test_without_a_train_split_no_image_both_calibrates_and_scores(
    is_trained, toy_file, pixels, tiny_data, tmp_path, monkeypatch, logged
):
    options = QUICK
    if is_trained:  # A converter calibrates it all the same, and the log says so.
        record = {"int8_scheme": calibrate(toy.toy_network(), pixels).as_record()}
        info, toy_file = load_checkpoint(toy_file).info, tmp_path / "trained.pth"
        save_checkpoint(toy_file, toy.toy_network(), info, run=record)
        options = {"exp": toy.Exp, "target": "hailo"}
    data = shutil.copytree(tiny_data, tmp_path / "data", ignore=shutil.ignore_patterns("*train2017*"))
    calibrating, read = set(), source.read_image
    monkeypatch.setattr(source, "read_image", lambda path, *a, **k: calibrating.add(path) or read(path, *a, **k))
    with watched_scoring() as passes:
        yd.export(toy_file, tmp_path / "a.onnx", **options, data=data, int8_max_loss=1)
    paths = set(passes[-1].truth.paths)
    assert (len(calibrating), len(paths), len(paths | calibrating)) == (3, 2, 5)
    assert is_trained == any("learnt in train --int8 are not used" in line for line in logged)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.onnx --int8", "Pass --data"),
        ("a.pt2 --int8", "only to an .onnx"),
        ("a.pth --batch-size 2", "only to an .onnx"),
        ("a.onnx --int8 --fp16", "one precision"),
        ("a.onnx --int8 --opset 12", "from 13 to 18 for int8"),
        ("a.onnx --opset 19", "from 11 to 18"),
        ("a.onnx --class-agnostic", "Add --with-nms"),
        ("a.onnx int8_max_loss 0.5", "Add --int8"),
    ],
)
def test_mistakes_are_named(words, message, checkpoint, tmp_path, capsys):
    name, *flags = words.split()
    assert command("export", "-c", checkpoint, "-f", small.__file__, "--output", tmp_path / name, *flags) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
