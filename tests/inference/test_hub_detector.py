import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from tests.support.builders import CPU
from tests.support.commands import command
from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.errors import UserError
from yolox_distill.inference.hub_detector import HubDetector, real_classes
from yolox_distill.precision import Precision

pytestmark = pytest.mark.slow  # importing transformers takes seconds
DETR = "hf:facebook/detr-resnet-50"
BEAR = "data/coco128/{}/val2017/000000000285.{}"


@pytest.fixture(scope="module")
def detr(hub):
    pytest.importorskip("transformers")
    return HubDetector(DETR, Precision(CPU), 0.9, (224, 224))


@pytest.fixture
def yolos(tmp_path):
    """A tiny detector in a folder. Both its queries give these logits, and the middle of the image."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.YolosConfig(
        **sizes, image_size=[32, 32], num_detection_tokens=2, id2label={0: "N/A", 1: "a", 2: "b"}
    )
    network = transformers.YolosForObjectDetection(config)

    def saved(logits=(0, 0, 9, 0), part=network):
        for parameter in network.parameters():
            parameter.data.zero_()
        network.class_labels_classifier.layers[-1].bias.data = torch.tensor(logits).float()
        part.save_pretrained(tmp_path)
        transformers.YolosImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
        return f"hf:{tmp_path}"

    saved.network = network
    return saved


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_detr_finds_the_bear_where_coco_has_it(detr, assets, dtype, monkeypatch):
    monkeypatch.setattr(detr, "precision", Precision(CPU, dtype))
    convolution = next(layer for layer in detr.network.modules() if isinstance(layer, torch.nn.Conv2d))
    seen = []
    with convolution.register_forward_hook(lambda *call: seen.append(call[2].dtype)):
        (found,) = detr([assets / BEAR.format("images", "jpg")])
    x, y, width, height = np.loadtxt(assets / BEAR.format("labels", "txt"))[1:] * [586, 640, 586, 640]
    truth = torch.tensor([[x - width / 2, y - height / 2, x + width / 2, y + height / 2]])
    assert (found.names, seen, detr.classes) == (("bear",), [dtype], COCO_CLASSES)
    assert box_iou(torch.from_numpy(found.boxes), truth) > 0.9


def test_boxes_are_in_the_images_pixels_and_gaps_are_dropped(yolos):
    image = np.zeros((3, 200, 3), np.uint8)  # three rows could pass for channels
    (found,) = HubDetector(yolos(), Precision(CPU), 0.5)([image])
    assert (found.names, found.labels.tolist()) == (("b", "b"), [1, 1])
    assert found.boxes.tolist() == [[50, 0.75, 150, 2.25]] * 2
    assert len(HubDetector(yolos((9, 0, 0, 0)), Precision(CPU), 0.5)([image])[0]) == 0


def test_the_label_command_takes_a_hub_name(yolos, tmp_path):
    Image.new("RGB", (301, 100)).save(tmp_path / "a.png")
    output = tmp_path / "labels.json"
    assert command("label", tmp_path, "-c", yolos(), "--tsize", 64, "--bf16", "--output", output) == 0
    document = json.loads(output.read_text())
    assert [(entry["id"], entry["name"]) for entry in document["categories"]] == [(1, "a"), (2, "b")]
    assert [(one["category_id"], one["bbox"]) for one in document["annotations"]] == [(2, [75.25, 25, 150.5, 50])] * 2
    assert document["info"]["precision"] == "bfloat16"


def test_a_layer_that_overflows_float16_runs_in_float32(yolos, logged):
    detector = HubDetector(yolos((0, 0, 1e5, 0)), Precision(CPU, torch.float16), 0.5)
    assert detector([np.zeros((32, 32, 3), np.uint8)])[0].scores.tolist() == [1, 1]
    assert any("runs in float32" in line for line in logged)


def test_coco_names_are_only_pruned_in_cocos_own_numbering():
    assert list(real_classes(dict(enumerate([*COCO_CLASSES, "hat"]))).values()) == [*COCO_CLASSES, "hat"]


def test_a_model_without_its_head_is_refused(yolos):
    with pytest.raises(UserError, match="no weights for bbox_predictor"):
        HubDetector(yolos(part=yolos.network.vit), Precision(CPU), 0.5)


def test_pickled_weights_are_refused(yolos, tmp_path):
    name = yolos()
    (tmp_path / "model.safetensors").unlink()
    torch.save(yolos.network.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="safetensors"):
        HubDetector(name, Precision(CPU), 0.5)


def test_a_models_own_code_is_not_run(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="no code of its own"):
        HubDetector(f"hf:{tmp_path}", Precision(CPU), 0.5)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "message"), [("facebook/detr-resnet-5", "no such model"), ("facebook/dinov2-small", "not a detector")]
)
def test_a_wrong_name_gets_one_line(hub, name, message):
    pytest.importorskip("transformers")
    with pytest.raises(UserError, match=message) as refusal:
        HubDetector(f"hf:{name}", Precision(CPU), 0.5)
    assert "\n" not in str(refusal.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r'pip install "yolox_distill\[hf\]"'):
        HubDetector(DETR, Precision(CPU), 0.5)
