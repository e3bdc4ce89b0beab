"""Pruning, and changing the scale of filters."""

import copy

import pytest
import torch

from tests.support.builders import raw_outputs
from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.data.dataset import open_dataset
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.models.blocks import BaseConv
from yolox_distill.models.filter_scale import normalise_filters, within_half_range
from yolox_distill.models.network import Architecture
from yolox_distill.models.pruning import can_prune, prune
from yolox_distill.precision import Precision
from yolox_distill.structures import network_input

pytestmark = pytest.mark.full_size
IMAGES = torch.randint(256, (16, 64, 96, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def outputs(network, images=IMAGES):
    return raw_outputs(network.eval()(network_input(images)))


@torch.no_grad()
def lively(depth=0.33, width=0.0625, depthwise=True):
    """Random weights with true statistics, so that the outputs depend on the image."""
    torch.manual_seed(0)
    network = Architecture(depth, width, depthwise, 3).build()
    for block in network.modules():
        if isinstance(block, BaseConv):
            block.bn.momentum = 1.0
            block.bn.bias.fill_(1.0)
            if block.conv.groups == 1:
                # One kernel for each input channel, which is all that a depthwise block can stand for.
                block.conv.weight.copy_(block.conv.weight[:1] * block.conv.weight[:, :, :1, :1])
    network(network_input(IMAGES))
    return network.eval()


def pruned(source, depth=0.33, width=0.0625, depthwise=True, images=IMAGES):
    student = Architecture(depth, width, depthwise, source.head.num_classes).build()
    prune(source, student, images)
    return student


def trained(assets, name, classes):
    network = Architecture(0.33, 0.25, True, classes).build()
    network.load_state_dict(load_checkpoint(assets / "weights" / name).weights)
    return network.eval()


@pytest.mark.parametrize("depthwise", [True, False])
def test_pruning_to_the_same_shape_changes_no_output(depthwise):
    source = lively(depthwise=depthwise)
    unseen = IMAGES.flip(1)
    assert outputs(source, unseen).std(0).mean() > 0.1
    torch.testing.assert_close(
        outputs(pruned(source, depthwise=depthwise), unseen), outputs(source, unseen), atol=2e-3, rtol=0
    )


def test_a_shallower_student_keeps_the_bottlenecks_that_do_something():
    source, stage = lively(depth=0.67), "backbone.backbone.dark3.1.m"
    for index in (0, 2, 3):
        norm = source.get_submodule(f"{stage}.{index}.conv2.pconv.bn")
        norm.weight.data.zero_(), norm.bias.data.zero_()
    student = pruned(source)
    for own, given in enumerate((1, 4, 5)):
        kernels = [
            network.get_submodule(f"{stage}.{index}.conv2.dconv.conv").weight.flatten(1)
            for network, index in ((student, own), (source, given))
        ]
        assert torch.cosine_similarity(*kernels).min() > 0.9999


@pytest.mark.slow
@pytest.mark.parametrize(("given", "own"), [(False, True), (True, False)])
def test_one_kind_of_convolution_is_pruned_into_the_other_alike_every_time(given, own):
    source = lively(depthwise=given)
    first, second = (pruned(source, depthwise=own) for _ in range(2))
    assert torch.equal(outputs(first), outputs(second))
    # Random layers magnify every error, so this looks at the first stage.
    expected, found = (one(network_input(IMAGES)).stage_features[4] for one in (source, first))
    assert (found - expected).square().mean() < 0.2 * expected.var((0, 2, 3)).mean()


def test_only_what_is_nowhere_larger_can_be_pruned():
    nano = Architecture(0.33, 0.25, True, 80)
    assert can_prune(nano, Architecture(0.1, 0.26, False, 3))  # It rounds to the same bottlenecks and channels.
    assert not can_prune(nano, Architecture(0.67, 0.125, True, 3))
    assert not can_prune(nano, Architecture(0.33, 0.375, True, 3))


@pytest.mark.slow
def test_half_a_trained_nano_detects_before_any_training(assets):
    dataset = open_dataset(assets / "data/bccd")
    images = Evaluator(dataset.split("train"), (256, 256), batch_size=32)[0].images
    student = pruned(trained(assets, "bccd_nano_best_ckpt.pth", 3), width=0.125, images=images)
    val = Evaluator(dataset.split("val").select(range(16)), (256, 256))
    assert val.evaluate(student, Precision.choose("cpu")).ap > 0.2  # Random weights find nothing.


def test_two_scales_of_one_network_become_the_same_weights_and_keep_their_outputs(assets):
    networks = [trained(assets, f"yolox_nano_coco{name}.pth", 80) for name in ("", "_rescaled")]
    before = outputs(networks[0], IMAGES[:2])
    for network in networks:
        normalise_filters(network, 5.0)
        torch.testing.assert_close(outputs(network, IMAGES[:2]), before, atol=2e-3, rtol=0)
    torch.testing.assert_close(networks[0].state_dict(), networks[1].state_dict(), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(networks[0].head.stems[0].conv.weight.flatten(1).norm(dim=1), torch.full((64,), 5.0))


def test_erased_and_frozen_filters_are_left_alone():
    network = lively()
    network.head.stems[0].conv.weight.data[:2] *= torch.tensor([0, 1e-30])[:, None, None, None]
    network.backbone.backbone.stem.requires_grad_(False)
    before = copy.deepcopy(network)
    normalise_filters(network, 5.0)
    assert torch.equal(network.head.stems[0].conv.weight[:2], before.head.stems[0].conv.weight[:2])
    assert torch.equal(*(one.backbone.backbone.stem.conv.conv.weight for one in (network, before)))
    torch.testing.assert_close(outputs(network), outputs(before), atol=2e-3, rtol=0)


def test_statistics_are_brought_within_float16_without_changing_the_outputs():
    network = lively()
    normalise_filters(network, 50.0)
    assert network.backbone.backbone.stem.conv.bn.running_var.half().isinf().any()
    shrunk = within_half_range(network)
    assert all(tensor.half().isfinite().all() for tensor in shrunk.state_dict().values())
    torch.testing.assert_close(outputs(shrunk), outputs(network), atol=2e-3, rtol=0)
