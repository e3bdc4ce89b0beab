"""YOLOX-Darknet53, against values from the benchmark peer's."""

from functools import partial

import pytest
import torch

import yolox_distill as yd
from tests.models.stock import assert_is_the_peers, filled, image
from tests.support.commands import exp_file, scored
from tests.support.plans import built
from tests.support.runs import evaluated
from yolox_distill import models
from yolox_distill.checkpoint.contents import ModelInfo, load_checkpoint, save_checkpoint
from yolox_distill.checkpoint.weights import for_plain_input, read_architecture
from yolox_distill.exp import get_exp
from yolox_distill.models.network import Architecture, describe

pytestmark = pytest.mark.slow

DARKNET_EXP = """
def get_model(self, sublinear=False):
    from yolox.models import YOLOFPN, YOLOX, YOLOXHead

    if "model" not in vars(self):
        self.model = YOLOX(YOLOFPN(), YOLOXHead(self.num_classes, 1.0, in_channels=[128, 256, 512], act="lrelu"))
    self.model.head.initialize_biases(1e-2)
    return self.model
"""


@pytest.fixture(scope="module")
def network():
    return filled(Architecture.darknet53(4).build())


@pytest.fixture(scope="module")
def weights(network, tmp_path_factory):
    """Saved as YOLOX saves them, and with outputs small enough to make boxes."""
    path = tmp_path_factory.mktemp("darknet") / "yolox_darknet.pth"
    state = {name: tensor / 1e3 if "_preds" in name else tensor for name, tensor in network.state_dict().items()}
    torch.save({"model": state}, path)
    yield path
    path.unlink()


def test_it_is_the_peers_network(network):
    assert_is_the_peers("Darknet53", network, network(image()).raw_boxes, network.backbone)
    assert describe(network, (64, 96)).widths == (128, 256, 512)


def test_a_checkpoint_of_ours_describes_it(tmp_path):
    save_checkpoint(tmp_path / "own.pth", torch.nn.Linear(1, 1), ModelInfo(Architecture.darknet53(4)))
    assert read_architecture(load_checkpoint(tmp_path / "own.pth"), "-f") == Architecture.darknet53(4)


def test_yoloxs_exp_file_fine_tunes_its_weights(weights, network, tmp_path, tiny_overrides):
    exp = get_exp(exp_file(tmp_path / "yolov3.py", DARKNET_EXP))
    run = built(exp, *tiny_overrides, "batch_size", 2, "ema", False, checkpoint=weights)
    assert run.info.architecture == Architecture.darknet53(4)
    first, loaded = (one.backbone.backbone.stem[0].conv.weight for one in (run.student, network))
    assert torch.equal(first, loaded)
    assert run.make_trainer().step(run.loader.trial_batch(), run.schedule.at(1)).good
    assert not torch.equal(first, loaded)


def test_its_weights_teach_without_an_exp(weights, tiny_exp):
    run = built(tiny_exp, teacher=weights)
    assert run.teacher.spec.stage_widths == {4: 128, 8: 256, 16: 512, 32: 512}
    assert run.make_trainer().step(run.loader.trial_batch(), run.schedule.at(1)).good


@pytest.mark.parametrize("preset", [None, "yolov3"])
def test_its_weights_open_as_the_peers_network(weights, network, preset, tiny_data):
    opened = evaluated(weights, exp=preset, data=tiny_data, test_size=32).network
    with torch.no_grad():
        found, expected = 1e3 * opened(image()).raw_boxes, network(image()).raw_boxes
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))


def test_its_weights_are_scored(weights, tiny_data, tmp_path):
    assert scored(tmp_path, "-c", weights, "--data", tiny_data, "--tsize", 64)["images"] == 5


def test_its_modules_are_exported(tmp_path):
    pytest.importorskip("onnxscript")

    class Narrow(yd.Exp):  # An export costs by the layer and by the byte.
        def get_model(self):
            neck, block = models.YOLOFPN(21), partial(models.BaseConv, ksize=1, act="lrelu")
            neck.backbone = models.Darknet(21, stem_out_channels=2)
            neck.out1_cbl, neck.out1 = block(32, 16), block(48, 16)
            neck.out2_cbl, neck.out2 = block(16, 8), block(24, 8)
            head = models.YOLOXHead(4, 1 / 16, in_channels=[128, 256, 512], act="lrelu")
            head.cls_convs, head.reg_convs = (torch.nn.ModuleList([torch.nn.Identity()] * 3) for _ in range(2))
            return models.YOLOX(neck, head)

    save_checkpoint(tmp_path / "narrow.pth", filled(Narrow().get_model()), ModelInfo(None, tuple("abcd")))
    # An export succeeds only once the graph has agreed with PyTorch.
    assert yd.export(tmp_path / "narrow.pth", tmp_path / "narrow.onnx", exp=Narrow, test_size=64).path.is_file()


def test_legacy_weights_fold_into_its_stem(weights, network):
    old, new = network.backbone.backbone.stem[0], filled(models.BaseConv(3, 32, 3, act="lrelu"))
    prefix, folded = "backbone.backbone.stem.0.", for_plain_input(load_checkpoint(weights)).weights
    new.load_state_dict({name: folded[prefix + name] for name in new.state_dict()})
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    wanted = old((image().flip(1) / 255 - mean) / deviation)
    torch.testing.assert_close(new(image())[..., 1:-1, 1:-1], wanted[..., 1:-1, 1:-1], atol=1e-4, rtol=1e-4)
