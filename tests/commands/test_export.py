import json
import os
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torchvision.ops import batched_nms

import yolox_distill as yd
from tests.inference import toy
from tests.support.builders import tiny_network
from tests.support.commands import command
from tests.support.runs import evaluated
from tests.test_atomic import disk_full_after
from yolox_distill.checkpoint.contents import ModelInfo, load_checkpoint
from yolox_distill.errors import UserError
from yolox_distill.inference.detector import Detector
from yolox_distill.models.network import Architecture

onnx, onnxruntime, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnxscript"))
IMAGES = torch.rand(5, 3, *toy.SIZE, generator=torch.Generator().manual_seed(0)) * 255


def run_onnx(path, images):
    return onnxruntime.InferenceSession(path).run(["output"], {"images": np.asarray(images, dtype=np.float32)})[0]


@torch.no_grad()
def decoded_by_hand(network, images):
    rows = network.head(network.backbone(images)).permute(0, 2, 3, 1)
    cells = torch.stack(torch.meshgrid(torch.arange(12), torch.arange(8), indexing="xy"), dim=2)
    return torch.cat([8 * (rows[..., :2] + cells), 8 * rows[..., 2:4].exp(), rows[..., 4:].sigmoid()], 3).flatten(1, 2)


@pytest.mark.slow
def test_nano_in_onnx_has_yolox_layout_and_pytorchs_score(assets, tmp_path, capfd):
    file = tmp_path / "nano.onnx"
    assert command("export", "-c", assets / "weights/yolox_nano_coco.pth", "--tsize", 416, "--output", file) == 0
    printed = capfd.readouterr()
    assert (printed.out, len(printed.err.splitlines())) == ("", 4)
    assert list(tmp_path.iterdir()) == [file] and b"site-packages" not in file.read_bytes()

    metadata = {entry.key: entry.value for entry in onnx.load(file).metadata_props}
    assert json.loads(metadata["class_names"])[:2] == ["person", "bicycle"]
    assert json.loads(metadata["input_size"]) == [416, 416]
    assert json.loads(metadata["preprocessing"])["padding"] == 114
    assert run_onnx(file, np.zeros((1, 3, 416, 416))).shape == (1, 3549, 85)

    data = shutil.copytree(assets / "data/coco128", tmp_path / "few", copy_function=os.symlink)
    for image in sorted(data.rglob("*.jpg"))[8:]:
        for one in list(data.rglob(f"{image.stem}.*")):
            one.unlink()
    aps = [
        100 * yd.evaluate(one, data=data, test_size=416).ap for one in (file, assets / "weights/yolox_nano_coco.pth")
    ]
    assert aps[0] == pytest.approx(aps[1], abs=0.1) and aps[0] > 25


@pytest.fixture(scope="module")
def toy_file(tmp_path_factory):
    return toy.toy_checkpoint(tmp_path_factory.mktemp("toy") / "toy.pth")


def yolox_style_file(path, fill):
    """Like YOLOX's own export, it has no metadata and takes one image. Every anchor's output is `fill`."""
    text = f"""<ir_version: 6, opset_import: ["" : 11]>
    fixed (float[1, 3, 64, 64] images) => (float[1, 84, 7] output)
    <float[7] row = {{{fill}}}, int64[3] shape = {{1, 84, 7}}> {{ output = Expand(row, shape) }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def test_a_file_without_metadata_is_read_as_yoloxs_or_refused(tmp_path):
    detector = Detector.load(yolox_style_file(tmp_path / "a.onnx", "0.5, 0.5, 0, 0, 0.8, 0.1, 0.5"), classes=["a", "b"])
    for found in detector([np.zeros((64, 64, 3), np.uint8)] * 2):
        assert found.names == ("b",) * 84 and found.scores == pytest.approx(0.4)
        assert [32, 32, 64, 64] in found.boxes.tolist()
    with pytest.raises(UserError, match="does not end in objectness"):
        Detector.load(yolox_style_file(tmp_path / "logits.onnx", "0.5, 0.5, 0, 0, -4, -2, 3"))


def test_an_onnx_file_refuses_what_it_cannot_do(tmp_path):
    raw_file = yolox_style_file(tmp_path / "a.onnx", "0.5, 0.5, 0, 0, 0.8, 0.1, 0.5")
    for options, remedy in (({"size": 128}, "takes only 64x64"), ({"fp16": True}, "Leave --fp16")):
        with pytest.raises(UserError, match=remedy):
            Detector.load(raw_file, **options)
    with pytest.raises(UserError, match="checkpoint that it was exported from"):
        load_checkpoint(raw_file)
    (tmp_path / "cut.onnx").write_bytes(raw_file.read_bytes()[:50])
    with pytest.raises(UserError, match="cut short"):
        Detector.load(tmp_path / "cut.onnx")


@pytest.mark.slow
def test_nms_in_the_file_is_torchvisions(toy_file, tmp_path, logged):
    settings = {"confidence": 0.2, "nms_iou": 0.4, "max_detections": 80}
    file = yd.export(toy_file, tmp_path / "nms.onnx", exp=toy.Exp, with_nms=True, **settings).path
    for rows, decoded in zip(run_onnx(file, IMAGES), decoded_by_hand(toy.toy_network(), IMAGES), strict=True):
        scores, labels = (decoded[:, 4:5] * decoded[:, 5:]).max(dim=1)
        boxes = torch.cat([decoded[:, :2] - decoded[:, 2:4] / 2, decoded[:, :2] + decoded[:, 2:4] / 2], dim=1)
        kept = batched_nms(boxes, scores, labels, 0.4)
        expected = torch.column_stack([boxes, scores, labels])[kept[scores[kept] >= 0.2]]
        assert 3 < len(expected) < (scores >= 0.2).sum()
        np.testing.assert_allclose(rows[: len(expected)], expected, atol=1e-3)
        assert rows[len(expected) :].tolist() == [[0, 0, 0, 0, 0, -1]] * (80 - len(expected))

    image = np.random.default_rng(0).integers(0, 256, (100, 120, 3), dtype=np.uint8)
    detector = Detector.load(file, confidence=0)
    assert (detector.classes, detector.size) == (toy.CLASSES, toy.SIZE) and "has its own NMS" in logged[-1]
    found, expected = detector(image), Detector.load(toy_file, network=toy.Toy(), confidence=0.2, nms_iou=0.4)(image)
    assert len(found) > 3 and found.names == expected.names
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)


@pytest.mark.slow
def test_float16_keeps_the_raw_layout_and_leaves_a_layer_that_overflows_in_float32(tmp_path, logged):
    network = toy.toy_network(pixel_scale=1e6)
    network.backbone[0].weight.data *= 1e4
    checkpoint = toy.toy_checkpoint(tmp_path / "loud.pth", network)
    file = yd.export(checkpoint, tmp_path / "half.onnx", exp=toy.Exp, fp16=True).path
    kernels = {
        tensor.dims[-1]: tensor.data_type for tensor in onnx.load(file).graph.initializer if len(tensor.dims) == 4
    }
    assert kernels == {8: onnx.TensorProto.FLOAT, 1: onnx.TensorProto.FLOAT16}
    assert any("runs in float32" in line for line in logged)
    logits = network.head(network.backbone(IMAGES)).flatten(2).transpose(1, 2).detach()
    expected = torch.cat([logits[..., :4], logits[..., 4:].sigmoid()], dim=2)
    np.testing.assert_allclose(run_onnx(file, IMAGES), expected, atol=0.01)


def test_a_program_holds_the_legacy_normalisation_and_takes_any_batch(tmp_path):
    network = toy.toy_network(pixel_scale=1)
    torch.save({"model": network.state_dict()}, tmp_path / "old.pth")
    words = ("-c", tmp_path / "old.pth", "-f", toy.__file__, "--tsize", "64,96", "--legacy", "class_names", "a,b,c")
    assert command("export", *words, "--decode", "--output", tmp_path / "old.pt2") == 0
    extra = {"metadata.json": ""}
    program = torch.export.load(tmp_path / "old.pt2", extra_files=extra).module()
    assert [node.name for node in program.graph.nodes if node.kwargs.get("device")] == []
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    images = IMAGES.repeat(8, 1, 1, 1)
    expected = decoded_by_hand(network, (images.flip(1) / 255 - mean) / deviation)
    torch.testing.assert_close(program(images), expected, atol=1e-3, rtol=1e-4)
    assert json.loads(json.loads(extra["metadata.json"])["class_names"]) == ["a", "b", "c"]
    with zipfile.ZipFile(tmp_path / "old.pt2") as archive:
        assert not any(toy.__file__.encode() in archive.read(name) for name in archive.namelist())
    with pytest.raises(UserError, match="can run code"):
        Detector.load(tmp_path / "old.pt2")
    assert command("export", *words, "--output", tmp_path / "slim.pth") == 1


@pytest.mark.parametrize(("name", "fp16"), [("slim.pth", False), ("slim.safetensors", True)])
def test_slim_weights_load_again_with_the_datas_names_and_their_size(name, fp16, tiny_teacher, tiny_data, tmp_path):
    file = tmp_path / name
    flags = ["--fp16"] * fp16
    assert command("export", "-c", tiny_teacher, "--tsize", 96, "--data", tiny_data, "--output", file, *flags) == 0
    slim, classes = load_checkpoint(file), ("circle", "square", "star", "triangle")
    assert slim.info == ModelInfo(Architecture(0.33, 0.125, False, 4), classes, (96, 96), (96, 96), "")
    torch.testing.assert_close(slim.weights, tiny_network(0.125, 4, seed=1).state_dict(), atol=1e-3 * fp16, rtol=0)
    assert (file.stat().st_size < 0.6 * tiny_teacher.stat().st_size) == fp16
    assert evaluated(file, data=tiny_data).evaluator.size == (96, 96)
    assert Detector.load(file).classes == classes


def test_slim_weights_of_a_custom_network_need_its_exp(toy_file, tmp_path):
    file = yd.export(toy_file, tmp_path / "slim.pth", exp=toy.Exp).path
    assert "optimizer" not in torch.load(file, weights_only=True)
    assert Detector.load(file, network=toy.Toy()).classes == toy.CLASSES
    with pytest.raises(UserError, match="custom network"):
        Detector.load(file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda images: images + 50 * torch.randn_like(images), "differs from PyTorch"),
        (lambda images: images if images.mean() > 0 else -images, "cannot take this network"),
    ],
)
def test_a_failed_export_leaves_the_earlier_file(change, message, toy_file, tmp_path, capfd):
    class Faulty(toy.Exp):
        def get_model(self):
            network = super().get_model()
            network.backbone.register_forward_pre_hook(lambda _, inputs: change(*inputs))
            return network

    file = tmp_path / "model.pt2"
    file.write_text("earlier")
    with pytest.raises(UserError, match=message) as error:
        yd.export(toy_file, file, exp=Faulty, overwrite=True)
    assert "\n" not in str(error.value) and "def forward" not in "".join(capfd.readouterr())
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "earlier"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.engine", "must be one of .onnx"),
        ("model.pt2 --with-nms", "Only an .onnx"),
        ("model.pth --decode", "holds only weights"),
        ("model.onnx --conf 0.1", "Add --with-nms"),
        ("model.onnx --with-nms --nms 45", "from 0 to 1"),
        ("model.onnx --tsize 100", "32"),
        ("toy.pth", "the checkpoint itself"),
    ],
)
def test_mistakes_are_named(words, message, toy_file, capsys):
    name, *flags = words.split()
    flags += ["-f", toy.__file__]
    before = toy_file.read_bytes()
    assert command("export", "-c", toy_file, "--output", toy_file.with_name(name), *flags) == 1
    assert message in capsys.readouterr().err
    assert toy_file.read_bytes() == before and not list(toy_file.parent.glob("model.*"))


def test_an_output_that_cannot_be_written_is_found_before_the_checkpoint_is_opened(tmp_path):
    with pytest.raises(UserError, match="could not be written"), disk_full_after(0):
        yd.export(tmp_path / "absent.pth", tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("ending", [".pth", ".safetensors", ".onnx", ".pt2"])
def test_an_export_replaces_only_an_earlier_export(ending, toy_file, tmp_path):
    file = tmp_path / f"model{ending}"
    foreign = {
        ".pth": lambda: toy.toy_checkpoint(file),
        ".safetensors": lambda: safetensors.torch.save_file(toy.toy_network().state_dict(), file),
        ".onnx": lambda: yolox_style_file(file, "0, 0, 0, 0, 0, 0, 0"),
        ".pt2": lambda: torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), file),
    }
    foreign[ending]()
    before = file.read_bytes()
    with pytest.raises(UserError, match="is not an earlier export"):
        yd.export(toy_file, file, exp=toy.Exp)
    assert file.read_bytes() == before
    assert command("export", "-c", toy_file, "-f", toy.__file__, "--output", file, "--overwrite") == 0
    before = file.read_bytes()
    with pytest.raises(UserError, match="could not be written"), disk_full_after(1000):
        yd.export(toy_file, file, exp=toy.Exp)
    assert [one.read_bytes() for one in tmp_path.iterdir()] == [before]
    assert yd.export(toy_file, file, exp=toy.Exp, test_size=32).size == (32, 32) and file.read_bytes() != before
