import pytest
import torch
from torch import nn

from tests.support.builders import tiny_network
from tests.support.commands import assembled
from tests.workflows.test_teachers import numbered_teacher
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.distill.methods import METHODS
from yolox_distill.exp import Exp
from yolox_distill.models import YOLOPAFPN
from yolox_distill.models.network import describe
from yolox_distill.workflows.train import doctor


def subclassed(exp, **hooks):
    changed = type("Changed", (Exp,), hooks)()
    vars(changed).update(vars(exp))
    return changed


def test_it_is_four_methods_and_the_setting_overrules_lad(tiny_exp, tiny_teacher):
    model = assembled(tiny_exp, teacher=tiny_teacher).model
    assert (list(model.losses), model.teacher_assigns) == (["objectness", "cwd", "backbone"], True)
    assert model.losses["backbone"].strides == [4, 8, 16, 32]
    assert not assembled(tiny_exp, "lad", "False", teacher=tiny_teacher).model.teacher_assigns
    assert assembled(tiny_exp, "lad", "True", "distill", "cwd", teacher=tiny_teacher).model.teacher_assigns


def test_a_teacher_of_other_classes_teaches_with_its_neck_only_on_request(tiny_exp, tmp_path):
    teacher = numbered_teacher(tmp_path / "stranger.pth", "xy")
    assert list(assembled(tiny_exp, teacher=teacher).model.losses) == ["backbone"]
    assert list(assembled(tiny_exp, "distill", "cwd,backbone", teacher=teacher).model.losses) == ["cwd", "backbone"]


def test_an_exps_own_losses_replace_all_of_it(tiny_exp, tiny_teacher, logged):
    exp = subclassed(tiny_exp, get_distill_losses=lambda _, *specs: {"mine": METHODS["hint"](*specs)})
    assert not assembled(exp, teacher=tiny_teacher).model.needs_teacher_head
    assembled(exp, "distill", "pkd", teacher=tiny_teacher)
    assert any("returns none of the methods" in line for line in logged)


@pytest.mark.parametrize(("frozen", "strides"), [(2, [8, 16, 32]), (5, None)])
def test_frozen_stages_are_left_out(tiny_exp, tiny_teacher, frozen, strides, logged):
    def get_model(self):
        for stage in list(Exp.get_model(self).backbone.backbone.children())[:frozen]:
            stage.requires_grad_(False)
        return self.model

    losses = assembled(subclassed(tiny_exp, get_model=get_model), teacher=tiny_teacher).model.losses
    assert (losses["backbone"].strides if "backbone" in losses else None) == strides
    assert any("Left out: backbone" in line for line in logged) == (strides is None)


def test_a_backbone_may_return_a_list_and_a_neck_may_hide_its_backbone():
    class Listing(nn.ModuleList):
        def forward(self, images):
            return [*(layer(images) for layer in self), torch.zeros(1)]

    class OwnNeck(YOLOPAFPN):
        def forward(self, images):
            return super().forward(images)

    network = tiny_network(0.0625)
    network.backbone.backbone = Listing(nn.Conv2d(3, 2 * stride, stride, stride) for stride in (8, 16, 32))
    network.backbone.in_features = (0, 1, 2)
    assert describe(network, (64, 96)).stage_widths == {8: 16, 16: 32, 32: 64}
    network.backbone = OwnNeck(0.33, 0.0625)
    assert describe(network, (64, 96)).stage_widths == {}


def test_a_trained_student_gets_neither_backbone_hints_nor_lad_unless_they_are_named(tiny_exp, tiny_teacher, logged):
    tiny_exp.merge(["width", "0.125"])
    options = TrainOptions(teacher=tiny_teacher, checkpoint=tiny_teacher)
    doctor(tiny_exp, options)
    tiny_exp.merge(["distill", ",".join(Exp.distill)])
    doctor(tiny_exp, options)
    default, named = (line for line in logged if "Distilling with" in line)
    assert default.endswith("with objectness (weight 1), cwd (weight 2)\n") and "backbone (weight 4), lad" in named
