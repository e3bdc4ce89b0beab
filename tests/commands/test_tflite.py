"""TFLite files in LiteRT, in the example for devices and in Vela."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import yolox_distill as yd
from tests.inference import small
from tests.support.commands import command
from yolox_distill.exporting.resizing import write_resized
from yolox_distill.structures import network_input

pytestmark = pytest.mark.devices
EXAMPLE = Path(__file__).parents[2] / "examples/run_tflite.py"
SIZE = (64, 96)
PHOTO = cv2.resize(np.random.default_rng(0).integers(0, 256, (9, 18, 3), dtype=np.uint8), (192, 96))
PIXELS = torch.from_numpy(np.stack([PHOTO[:64, :96], PHOTO[32:, 96:]]))
FILES = {"float": {}, "int8": {"target": "ethos-u", "int8_max_loss": 1.0}}


@pytest.fixture(scope="module")
def network():
    return small.small_network(network_input(PIXELS))


@pytest.fixture(scope="module")
def folder(network, tmp_path_factory):
    pytest.importorskip("ai_edge_quantizer")
    folder = tmp_path_factory.mktemp("tflite")
    checkpoint = small.small_checkpoint(folder / "small.pth", network)
    (images := folder / "images").mkdir()
    for index, image in enumerate(PIXELS.numpy()):
        cv2.imwrite(str(images / f"{index}.png"), image)
    for name, keywords in FILES.items():
        data = {"data": images} if name == "int8" else {}
        yd.export(checkpoint, folder / f"{name}.tflite", exp=small.Exp, test_size=SIZE, **keywords, **data)
    return folder


def interpreter_of(file):
    return pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(file))


@pytest.mark.parametrize(("name", "limit"), [("float", 1e-4), ("int8", 0.05)])
def test_litert_gives_pytorchs_maps_with_their_channels_last(name, limit, folder, network):
    run = interpreter_of(folder / f"{name}.tflite").get_signature_runner()
    image = PIXELS[:1].numpy()
    found = run(images=(image.astype(int) - 128).astype(np.int8) if name == "int8" else image.astype(np.float32))
    with torch.no_grad():
        own = network(network_input(PIXELS[:1]))
    expected = {"boxes_8": own.raw_boxes, "objectness_8": own.objectness.sigmoid(), "classes_8": own.classes.sigmoid()}
    assert found.keys() == expected.keys()
    for key, details in run.get_output_details().items():
        step, zero_point = details["quantization"]
        values = (found[key].astype(float) - zero_point) * (step or 1)
        assert np.abs(values - expected[key].reshape(1, 8, 12, -1).numpy()).mean() < limit


def test_an_int8_file_has_no_float_tensor_and_takes_pixels_less_128(folder):
    interpreter = interpreter_of(folder / "int8.tflite")
    assert {tensor["dtype"] for tensor in interpreter.get_tensor_details()} == {np.int8, np.int32}
    assert interpreter.get_input_details()[0]["quantization"] == (1.0, -128)


def test_a_float_file_detects_what_its_checkpoint_does(folder):
    detector = yd.Detector.load(folder / "float.tflite")
    assert (detector.classes, detector.size) == (small.CLASSES, SIZE)
    original = yd.Detector.load(folder / "small.pth", network=small.Exp().get_model(), size=SIZE, device="cpu")
    for found, expected in zip(detector(list(PIXELS.numpy())), original(list(PIXELS.numpy())), strict=True):
        assert len(found) > 3 and found.names == expected.names
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)


@pytest.mark.parametrize("name", FILES)
def test_the_example_finds_what_the_detector_does(name, folder):
    file = folder / f"{name}.tflite"
    example = runpy.run_path(str(EXAMPLE))["TfliteDetector"](str(file))
    # Each 2x2 square is one colour, so that halving it is exact in any arithmetic.
    image = PHOTO[:48, :96].repeat(2, 0).repeat(2, 1)
    rows, expected = example(image), yd.Detector.load(file)(image)
    assert len(rows) > 3 and tuple(example.names) == small.CLASSES
    np.testing.assert_allclose(rows, np.column_stack([expected.boxes, expected.scores, expected.labels]), atol=1e-3)


def test_the_example_needs_neither_torch_nor_this_package(folder):
    code = (
        "import runpy, sys, numpy; sys.modules.update(torch=None, yolox_distill=None, cv2=None);"
        "runpy.run_path(sys.argv[1])['TfliteDetector'](sys.argv[2])(numpy.zeros((9, 9, 3), 'uint8'))"
    )
    subprocess.run([sys.executable, "-c", code, EXAMPLE, folder / "int8.tflite"], check=True)


def test_predict_label_and_eval_run_a_file(folder, tmp_path, capfd):
    file, images = folder / "int8.tflite", shutil.copytree(folder / "images", tmp_path / "images")
    assert command("predict", "-c", file, images, "--output", tmp_path / "found") == 0
    assert command("label", images, "--teacher", file, "--output", images / "labels.json", "--conf", 0.3) == 0
    scores = tmp_path / "scores.json"
    words = ["--data", images / "labels.json", "--split", "train", "--conf", 0.3, "--nms", 0.45, "--json", scores]
    assert command("eval", "-c", file, *words) == 0
    assert json.loads(scores.read_text())["precision"] == "int8" and json.loads(scores.read_text())["AP50"] > 0.5
    assert "XNNPACK" not in capfd.readouterr().err


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_given_another_size_is_the_network_at_that_size(name, network, folder, tmp_path):
    file, images = folder / f"{name}.tflite", network_input(torch.from_numpy(PHOTO[None, :, :160]))
    write_resized(file, yd.Detector.load(file).network.info, (96, 160), tmp_path / "resized.tflite")
    found = yd.Detector.load(tmp_path / "resized.tflite").network.run(images)[..., :4]
    assert (found - network(images).raw_boxes).abs().median() < (0.05 if name == "int8" else 1e-4)


def test_profile_times_litert_and_marks_velas_estimate(folder, tmp_path, capsys):
    pytest.importorskip("ethosu.vela")

    def profiled(*words):
        assert command("profile", "--json", tmp_path / "profile.json", *words) == 0
        return json.loads((tmp_path / "profile.json").read_text())["models"]

    (timed,) = profiled(folder / "float.tflite")
    assert (timed["runtime"], timed["estimated_cycles"]) == ("LiteRT, 1 thread", None)
    words = ["-f", small.__file__, "-c", folder / "small.pth", "--tsize", "64,96", "--target", "ethos-u"]
    file, weights = profiled(folder / "int8.tflite", *words)
    assert "Nothing was timed: this is Vela's estimate for ethos-u65-256 at 1000 MHz" in capsys.readouterr().out
    assert file["cpu_operators"] == weights["cpu_operators"] == 0
    assert file["latency_ms"] == pytest.approx(file["estimated_cycles"] / 1e6, rel=0.01)
    assert timed["gflops"] == pytest.approx(weights["gflops"], rel=0.2)
    assert timed["parameters"] == pytest.approx(weights["parameters"], rel=0.05)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("profile float.tflite --target ethos-u", "runs only int8"),
        ("profile float.tflite --target openvino", "runs .onnx files"),
        ("profile float.tflite --tsize 64", "takes only 64x96 px"),
        ("predict images -c float.tflite --fp16", "runs in the precision that it was exported in"),
        ("predict images -c absent.tflite", "absent.tflite"),
        ("predict images -c short.tflite", "cut short or damaged"),
        ("predict images -c empty.tflite", "cut short or damaged"),
        ("predict images -c foreign.tflite", "does not record its layout"),
        ("export -c float.tflite --output again.tflite", "is an export already"),
        (f"export -f {small.__file__} -c small.pth --output foreign.tflite", "--overwrite"),
    ],
)
def test_mistakes_are_named(words, message, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    contents = (folder / "float.tflite").read_bytes()
    (folder / "short.tflite").write_bytes(contents[: len(contents) // 2])
    (folder / "empty.tflite").touch()
    (folder / "foreign.tflite").write_bytes(contents.replace(b"yolox_distill_format", b"another_tools_format"))
    assert command(*words.split()) in (1, 2)
    assert message in capsys.readouterr().err


def test_a_file_that_vela_has_compiled_keeps_its_names_and_is_refused_here(folder, tmp_path):
    pytest.importorskip("ethosu.vela")
    subprocess.run([sys.executable, "-m", "ethosu.vela", folder / "int8.tflite", "--output-dir", tmp_path], check=True)
    assert json.dumps(small.CLASSES).encode() in (tmp_path / "int8_vela.tflite").read_bytes()
    with pytest.raises(yd.UserError, match="only an Ethos-U runs it"):
        yd.Detector.load(tmp_path / "int8_vela.tflite")
