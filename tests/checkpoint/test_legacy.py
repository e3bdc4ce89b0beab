import pytest
import torch

from tests.support.builders import raw_outputs, tiny_network
from tests.support.plans import built
from yolox_distill.checkpoint.contents import load_checkpoint, save_checkpoint
from yolox_distill.errors import UserError
from yolox_distill.inference.opening import open_model
from yolox_distill.precision import Precision

IMAGES = 255 * torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def as_in_2021(bgr):
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (bgr[:, [2, 1, 0]] / 255 - mean) / deviation


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    network, path = tiny_network(0.0625, num_classes=4), tmp_path_factory.mktemp("old") / "old.pth"
    for layer in network.modules():
        layer.momentum = 1.0
    network(as_in_2021(IMAGES))  # statistics under which the outputs depend on the input
    torch.save({"model": network.state_dict()}, path)
    return network.eval().requires_grad_(False), path


def test_a_legacy_network_and_teacher_get_their_old_input(old, tiny_exp):
    network, path = old
    wanted = network(as_in_2021(IMAGES))
    assert not torch.allclose(raw_outputs(network(IMAGES)), raw_outputs(wanted), atol=0.1)
    loaded = open_model(load_checkpoint(path), Precision.choose("cpu"), legacy=True).network
    torch.testing.assert_close(raw_outputs(loaded(IMAGES)), raw_outputs(wanted), atol=0.01, rtol=0.01)
    teacher = built(tiny_exp, teacher=path, legacy=True).teacher
    for with_head in (True, False):
        torch.testing.assert_close(teacher(IMAGES, with_head=with_head).features, wanted.features, atol=0.01, rtol=0.01)


def test_a_student_from_legacy_weights_is_an_ordinary_network(old, tiny_exp, tmp_path):
    network, path = old
    run = built(tiny_exp, checkpoint=path, legacy=True)
    save_checkpoint(tmp_path / "new.pth", run.model.student, run.info)
    before = network.backbone.backbone.stem
    for legacy in (False, True):  # the flag leaves our own files alone
        loaded = open_model(load_checkpoint(tmp_path / "new.pth"), Precision.choose("cpu"), legacy=legacy).network
        assert not loaded.backbone._forward_pre_hooks
    after = loaded.backbone.backbone.stem
    inside = (..., slice(1, -1), slice(1, -1))
    torch.testing.assert_close(after(IMAGES)[inside], before(as_in_2021(IMAGES))[inside], atol=1e-4, rtol=1e-4)
    assert (after.conv.conv.weight.norm() / before.conv.conv.weight.norm()).item() == pytest.approx(1, abs=0.02)


def test_legacy_without_weights_is_refused(tiny_exp):
    with pytest.raises(UserError, match="--legacy describes old weights"):
        built(tiny_exp, legacy=True)
