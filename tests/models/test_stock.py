"""YOLOX's stock modules, against values from the benchmark peer's."""

import pytest
import torch

from tests.models.stock import CASES, assert_is_the_peers, filled, image
from tests.support.commands import command, exp_file
from tests.support.plans import built
from yolox_distill import models
from yolox_distill.exp import get_exp


@pytest.mark.parametrize("name", CASES)
def test_a_stock_module_has_the_peers_tensors_outputs_and_attributes(name):
    channels, build = CASES[name]
    module = filled(build(models))
    assert_is_the_peers(name, module, module(image(channels)), module)


def test_a_block_obeys_the_attributes_that_a_subclass_changes():
    x, bottleneck, pooling = image(4), filled(models.Bottleneck(4, 4)), filled(models.SPPBottleneck(4, 4))
    with_shortcut, bottleneck.use_add = bottleneck(x), False
    torch.testing.assert_close(bottleneck(x) + x, with_shortcut)
    pooling.m = torch.nn.ModuleList(torch.nn.Identity() for _ in range(3))
    torch.testing.assert_close(pooling(x), pooling.conv2(pooling.conv1(x).repeat(1, 4, 1, 1)))


@pytest.mark.parametrize("activation", [models.SiLU(), models.get_activation("silu", inplace=False)])
def test_an_activation_that_is_not_in_place_leaves_its_input(activation):
    x = torch.ones(1)
    assert (activation(x).item(), x.item()) == (pytest.approx(0.7310586), 1)


def test_an_exp_that_swaps_in_stock_blocks_is_ready_to_train(tmp_path, tiny_overrides, capsys):
    body = """
    def get_model(self):
        model = super().get_model()
        model.backbone.backbone.stem = Focus(3, 4, ksize=3)
        model.backbone.backbone.dark5[1] = SPPBottleneck(64, 64, kernel_sizes=(3, 5, 7))
        return model
    """
    head = "from yolox.models.network_blocks import Focus, SPPBottleneck, get_activation\n"
    file = exp_file(tmp_path / "exp.py", body, head)
    assert command("doctor", "-f", file, "--device", "cpu", *tiny_overrides) == 0
    assert "Ready to train" in "".join(capsys.readouterr())
    # Its tensors are a standard network's, so only the Exp can rebuild it.
    assert built(get_exp(file), *tiny_overrides).info.architecture is None
