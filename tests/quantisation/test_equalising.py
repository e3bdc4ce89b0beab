"""Equalised and prepared networks, against the networks that they came from."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.inference import small
from yolox_distill.exporting.verifying import drawn_images
from yolox_distill.quantisation.calibration import min_max_scheme
from yolox_distill.quantisation.dataflow import Site
from yolox_distill.quantisation.equalising import equalised
from yolox_distill.quantisation.preparing import prepared
from yolox_distill.quantisation.rounding import round_weights
from yolox_distill.quantisation.simulation import simulated
from yolox_distill.structures import Predictions, network_input

IMAGES = drawn_images(small.SIZE)
PIXELS = IMAGES.permute(0, 2, 3, 1).byte()


class Custom(nn.Module):
    """Plain layers and functions, with `middle` between its first two convolutions."""

    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8))
        self.first[1].running_var.fill_(1e4)
        self.first[1].weight.data[:2] = 100
        self.middle, self.twice, self.last = middle, nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.Conv2d(16, 7, 1)
        self.twice.weight.data[:4, :2] /= 100
        self.last.weight.data[:, [0, 1, 8, 9]] /= 100
        self.eval()

    def forward(self, images):
        x = self.middle(self.first(images))
        x = x + F.leaky_relu(self.twice(x))
        x = torch.cat([x, F.interpolate(F.avg_pool2d(self.twice(x).relu(), 2), scale_factor=2)], dim=1)
        rows = self.last(x).flatten(2).transpose(1, 2)
        return Predictions(rows[..., :4], rows[..., 4], rows[..., 5:], (x,), (8,))


@torch.no_grad()
def rows(network):
    found = network(IMAGES)
    return torch.cat([found.raw_boxes, found.objectness[..., None], found.classes], 2)


def int8_error(network, original):
    return (rows(simulated(network, min_max_scheme(network, PIXELS))) - rows(original)).abs().mean()


@pytest.fixture(scope="module")
def network():
    network = small.small_network(IMAGES, wide=True, exp=small.ReluExp)
    with torch.no_grad():  # A wide channel in an addition, and one in the pools' concatenation.
        backbone = network.backbone
        for block in (backbone[1].pconv, backbone[2].conv2, backbone[3].conv1):
            block.bn.weight[1] *= 100
        for block in (backbone[2].conv1, backbone[3].conv1):
            block.conv.weight[:, 1] /= 100
        backbone[3].conv2.conv.weight[:, 1::4] /= 100
    return network


@pytest.mark.parametrize("is_custom", [False, True])
def test_equalising_keeps_the_function_and_saves_int8(is_custom, network):
    network = Custom(F.relu) if is_custom else network
    before, copy = rows(network), equalised(network, PIXELS)
    assert torch.equal(rows(network), before) and torch.allclose(rows(copy), before, atol=1e-3)
    assert int8_error(copy, network) < int8_error(network, network) / 4


@pytest.mark.parametrize(
    "middle", [F.silu, F.relu6, lambda x: x.relu() + 1, lambda x: x.relu().flip(1), lambda x: x.relu() * x.sigmoid()]
)
def test_channels_that_meet_another_operator_keep_their_scale(middle, logged):
    network = Custom(middle)
    copy = equalised(network, PIXELS)
    assert torch.equal(copy.first[1].weight, network.first[1].weight) and not logged
    assert torch.allclose(rows(copy), rows(network), atol=1e-3)


def test_a_misread_network_is_left_as_it_is(logged):
    network = Custom(F.relu)
    network.first[1].bias = network.twice.bias  # which would be divided twice
    assert torch.equal(rows(equalised(network, PIXELS)), rows(network))
    assert any("not equalised" in line for line in logged)


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_prepared_network_has_weights_that_a_converter_rounds_no_further(symmetric, network):
    copy = prepared(network, PIXELS, symmetric_weights=symmetric)
    for conv in (layer for layer in copy.modules() if isinstance(layer, nn.Conv2d)):
        weight = conv.weight.flatten(1)
        span = weight.amax(1).clamp(min=0) - weight.amin(1).clamp(max=0)
        steps = weight.T / (weight.abs().amax(1) / 127 if symmetric else span / 255)
        assert (steps - steps.round()).abs().max() < 1e-3
    assert isinstance(copy.backbone[1].dconv.act, nn.ReLU6)
    assert int8_error(copy, network) < int8_error(network, network) / 4


@pytest.mark.parametrize("shape", [{"stride": (2, 1), "padding": (0, 1)}, {"dilation": 2, "padding": "same"}])
def test_rounded_weights_keep_the_mean_of_each_output(shape):
    torch.manual_seed(0)
    network, pixels = nn.Sequential(nn.Conv2d(3, 6, (3, 5), groups=3, **shape)), PIXELS[:, :20, :24]
    exact = network(network_input(pixels))
    round_weights(network, [Site("0", "input")], pixels, symmetric=True)
    errors = network(network_input(pixels)) - exact
    assert errors.mean((0, 2, 3)).abs().max() < 1e-4 < errors.abs().mean() / 10


def test_an_uneven_silu_block_is_equalised_for_a_converter():
    network = small.small_network(IMAGES, wide=True)
    written = prepared(network, PIXELS)
    assert int8_error(written, network) < int8_error(equalised(network, PIXELS), network) / 4
    gated, values = written.backbone[0].conv.act, torch.linspace(-9, 9, 19).expand(1, 8, 1, -1)
    assert gated.scales.max() > 30 * gated.scales.median()
    assert torch.allclose(gated(values / gated.scales) * gated.scales, F.silu(values), atol=1e-5)
