import json

import numpy as np
import pytest
import torch

from tests.support.builders import raw_outputs, tiny_network
from tests.support.commands import command, exp_file
from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.checkpoint.weights import load_strictly, read_architecture
from yolox_distill.errors import UserError
from yolox_distill.models import YOLOX, YOLOXHead
from yolox_distill.models.blocks import Focus, fold_batch_norm
from yolox_distill.models.network import Architecture, describe
from yolox_distill.structures import NetworkSpec


@pytest.mark.parametrize("size", ["nano", "tiny", "s", "m", "l", "x"])
def test_names_shapes_and_order_are_those_of_yolox(assets, size):
    reference = json.loads((assets / "reference/state_dicts.json").read_text())[size]
    architecture = Architecture(reference["depth"], reference["width"], reference["depthwise"], 80)
    with torch.device("meta"):
        network = architecture.build()
    weights = network.state_dict()
    assert [(name, list(tensor.shape)) for name, tensor in weights.items()] == list(reference["tensors"].items())
    assert sum(parameter.numel() for parameter in network.parameters()) == reference["parameters"]
    assert read_architecture(Checkpoint(assets, weights), "-f") == architecture


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize(
    ("weights", "outputs"), [("yolox_nano_coco", "loss_real"), ("plain_random", "plain_random_raw")]
)
def test_raw_outputs_match_yolox(assets, weights, outputs, folded):
    checkpoint = load_checkpoint(assets / f"weights/{weights}.pth")
    network = read_architecture(checkpoint, "-f").build().eval()
    load_strictly(network, checkpoint, "")
    if folded:
        fold_batch_norm(network)
    images = torch.from_numpy(np.load(assets / "reference/loss_real.npz")["images"]).float()
    with torch.no_grad():
        raw = raw_outputs(network(images))
    np.testing.assert_allclose(raw, np.load(assets / f"reference/{outputs}.npz")["raw"], atol=1e-3, rtol=0)


def test_any_width_builds_and_takes_non_square_images():
    network = tiny_network(width=0.33, num_classes=2)
    stages = {4: 42, 8: 84, 16: 168, 32: 336}
    assert describe(network, (64, 96)) == NetworkSpec((84, 168, 336), (8, 16, 32), 2, (84,) * 6, stages)
    assert network.training
    assert network(torch.zeros(2, 3, 64, 96)).boxes().shape == (2, 8 * 12 + 4 * 6 + 2 * 3, 4)


def test_class_and_objectness_outputs_start_at_one_percent():
    head = tiny_network().head
    for output in (*head.cls_preds, *head.obj_preds):
        assert output.bias.sigmoid().tolist() == pytest.approx([0.01] * len(output.bias))


WRONG_STRIDES = """
depth, width = 0.33, 0.125
def get_model(self):
    model = super().get_model()
    model.head.strides = [4, 8, 16]
    return model
"""


@pytest.mark.parametrize("role", ["student", "teacher", "eval", "predict", "export"])
def test_a_head_whose_strides_are_not_its_maps_is_refused(
    role, tiny_overrides, tiny_teacher, tiny_data, tmp_path, capsys
):
    file = exp_file(tmp_path / "exp.py", WRONG_STRIDES)
    loaded = ["-f", file, "-c", tiny_teacher, "--tsize", 64]
    words = {
        "student": ["doctor", "-f", file, *tiny_overrides],
        "teacher": ["doctor", "-n", "yolox-s", "--teacher", tiny_teacher, "--teacher-exp", file, *tiny_overrides],
        "eval": ["eval", *loaded, "--data", tiny_data],
        "predict": ["predict", *loaded, tiny_data / "val2017", "--output", tmp_path / "found"],
        "export": ["export", *loaded, "--output", tmp_path / "slim.pth"],
    }
    assert command(*words[role]) == 1
    assert "strides are (4, 8, 16), but its maps have the strides (8, 16, 32)" in capsys.readouterr().err


class Pooling(torch.nn.Module):
    def forward(self, images):
        return [torch.nn.functional.avg_pool2d(images, stride, ceil_mode=True) for stride in (8, 16, 32, 64)]


def test_a_head_needs_one_stride_a_map_and_the_maps_may_be_rounded():
    def spec(*strides):
        return describe(YOLOX(Pooling(), YOLOXHead(1, 1 / 64, strides, [3 * 64] * 4)), (96, 160))

    assert spec(8, 16, 32, 64).strides == (8, 16, 32, 64)
    with pytest.raises(UserError, match="gets 4 maps, but has 3 strides"):
        spec(8, 16, 32)
    with pytest.raises(UserError, match="its maps have the strides"):
        spec(64, 32, 16, 8)


def test_an_exported_focus_names_no_device():
    focus, images = Focus(3, 4).eval(), torch.rand(2, 3, 4, 4)
    program = torch.export.export(focus, (images,), strict=False)
    assert [node.name for node in program.graph.nodes if "device" in node.kwargs] == []
    stacked = torch.cat([images[:, :, dy::2, dx::2] for dx in range(2) for dy in range(2)], dim=1)
    torch.testing.assert_close(program.module()(images), focus.conv(stacked))
