import pytest
import torch
from torch import nn

import yolox_distill as yd
from tests.support.builders import differences, numbered_teacher, run_outcome, tiny_network
from tests.support.plans import built, planned
from tests.support.runs import pretend_ap, stop_after
from yolox_distill.distill.methods import METHODS
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.scores import Scores
from yolox_distill.exp import Exp
from yolox_distill.models import YOLOPAFPN
from yolox_distill.models.network import describe
from yolox_distill.training.trainer import Trainer


def subclassed(exp, **hooks):
    changed = type("Changed", (Exp,), hooks)()
    vars(changed).update(vars(exp))
    return changed


def test_it_is_four_methods_and_the_setting_overrules_lad(tiny_exp, tiny_teacher):
    run = built(tiny_exp, teacher=tiny_teacher)
    assert (list(run.methods), run.model.teacher_assigns) == (["objectness", "cwd", "backbone", "lad"], True)
    assert run.losses["backbone"].strides == [4, 8, 16, 32]
    assert "lad" not in planned(tiny_exp, "lad", "False", teacher=tiny_teacher).methods
    assert "lad" in planned(tiny_exp, "lad", "True", "distill", "cwd", teacher=tiny_teacher).methods


def test_a_teacher_of_other_classes_teaches_with_its_neck_only_on_request(tiny_exp, tmp_path):
    teacher = numbered_teacher(tmp_path / "stranger.pth", "xy")
    assert list(built(tiny_exp, teacher=teacher).losses) == ["backbone"]
    assert list(built(tiny_exp, "distill", "cwd,backbone", teacher=teacher).losses) == ["cwd", "backbone"]


def test_an_exps_own_losses_replace_all_of_it(tiny_exp, tiny_teacher):
    exp = subclassed(tiny_exp, get_distill_losses=lambda _, *specs: {"mine": METHODS["hint"](*specs)})
    assert not built(exp, teacher=tiny_teacher).model.needs_teacher_head
    assert list(built(exp, "distill", "hint", teacher=tiny_teacher).losses) == ["mine"]
    for recipe in ("pkd", "hint,pkd"):
        with pytest.raises(UserError, match="distill names pkd, which"):
            built(exp, "distill", recipe, teacher=tiny_teacher)


@pytest.mark.parametrize(("overrides", "method"), [("distill objectness,cwd", "objectness"), ("lad True", "lad")])
def test_a_named_method_that_the_teacher_cannot_serve_stops_the_run(tiny_exp, tmp_path, overrides, method):
    with pytest.raises(UserError, match=f"{method} needs a teacher that knows"):
        built(tiny_exp, *overrides.split(), teacher=numbered_teacher(tmp_path / "stranger.pth", "xy"))


@pytest.mark.parametrize(("frozen", "strides"), [(2, [8, 16, 32]), (5, None)])
def test_frozen_stages_are_left_out(tiny_exp, tiny_teacher, frozen, strides, logged):
    def get_model(self):
        for stage in list(Exp.get_model(self).backbone.backbone.children())[:frozen]:
            stage.requires_grad_(False)
        return self.model

    losses = built(subclassed(tiny_exp, get_model=get_model), teacher=tiny_teacher).losses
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


@pytest.mark.parametrize(
    ("classes", "start", "methods"),
    [
        (4, "pruned", ["objectness", "cwd", "backbone", "lad"]),
        (4, "trained", ["objectness", "cwd"]),
        (2, "pruned", []),
        (2, "trained", []),
    ],
)
def test_it_depends_on_what_the_teacher_knows_and_how_the_student_starts(tiny_exp, tmp_path, classes, start, methods):
    teacher, weights = numbered_teacher(tmp_path / "t.pth", range(classes), named=False), tmp_path / "start.pth"
    torch.save(tiny_network(0.125 if start == "pruned" else 0.0625).state_dict(), weights)
    options = {"teacher": teacher, "checkpoint": weights}
    if methods:
        assert list(planned(tiny_exp, **options).methods) == methods
    else:
        with pytest.raises(UserError, match=r"would never run.*--distill backbone"):
            planned(tiny_exp, **options)


@pytest.mark.parametrize("where", ["class", "instance", "override"])
def test_the_four_methods_run_for_a_trained_student_wherever_they_are_named(tiny_exp, tiny_teacher, where):
    exp = subclassed(tiny_exp, **{"distill": Exp.distill} if where == "class" else {})
    if where == "instance":
        exp.distill = Exp.distill
    overrides = ["distill", ",".join(Exp.distill)] * (where == "override")
    plan = built(exp, "width", 0.125, *overrides, teacher=tiny_teacher, checkpoint=tiny_teacher)
    assert (list(plan.losses), plan.model.teacher_assigns) == (["objectness", "cwd", "backbone"], True)
    assert not plan.stops_when_overtaken


def test_one_useless_teacher_among_several_stops_the_run(tiny_exp, tiny_teacher, tmp_path):
    teachers = [tiny_teacher, numbered_teacher(tmp_path / "stranger.pth", "xy")]
    with pytest.raises(UserError, match=r"No method would learn from .*stranger"):
        built(tiny_exp, "width", 0.125, teacher=teachers, checkpoint=tiny_teacher)


@pytest.fixture
def overtaking(light_exp, monkeypatch):
    """Each step's distillation weight and unlabelled images, in a run whose student passes the teacher in epoch 2."""
    step, steps, taken = Trainer.step, [], []

    def recorded(trainer, batch, plan):
        steps.append((plan.distill_scale, batch.targets.labelled is not None))
        taken[:] = [trainer.ema.updates]
        return step(trainer, batch, plan)

    def scores(*_, **__):
        return Scores({"AP": 0.1 * int(taken[0]), "AP50": 0}, {"circle": {"AP": 0}})

    monkeypatch.setattr(Trainer, "step", recorded)
    monkeypatch.setattr(Evaluator, "evaluate", scores)
    pretend_ap(monkeypatch, 0.45)
    light_exp.merge(["max_epoch", "4", "no_aug_epochs", "0", "eval_interval", "3", "teacher_check_images", "2"])
    return steps


@pytest.mark.slow
def test_it_stops_once_the_student_overtakes_its_teacher_and_resumes_exactly(
    light_exp, light_teacher, tiny_data, overtaking, logged
):
    light_exp.unlabeled_dir, light_exp.optimizer_name = str(tiny_data / "train2017"), "adamw"
    result = yd.train(light_exp, **light_teacher)
    adam = torch.load(result.folder / "latest_ckpt.pth")["training"]["trainer"]["optimizer"]["state"]
    assert adam[0]["step"] == 6  # of 12, so it started afresh
    assert overtaking == [(1.0, True)] * 6 + [(0.0, False)] * 6 and result.stopped_distilling == 2
    assert sum("AP 60.00 to 45.00. Distillation stops here" in line for line in logged) == 1
    unbroken = run_outcome(result.folder)
    stop_after(7, light_exp, **light_teacher)
    assert not differences(unbroken, run_outcome(yd.train(light_exp, **light_teacher, resume=True).folder))


@pytest.mark.slow
@pytest.mark.parametrize(("teacher_ap", "epoch"), [(0.63, 2), (0.64, 3)])
def test_halfway_it_stops_within_5_percent_of_the_teacher(
    teacher_ap, epoch, light_exp, light_teacher, overtaking, monkeypatch
):
    pretend_ap(monkeypatch, teacher_ap)
    assert yd.train(light_exp, **light_teacher).stopped_distilling == epoch  # AP 0.6 after epoch 2


@pytest.mark.slow
def test_a_named_recipe_goes_on_and_says_so(light_exp, light_teacher, overtaking, logged):
    light_exp.merge(["distill", "objectness"])
    assert yd.train(light_exp, **light_teacher).stopped_distilling is None
    assert overtaking == [(1.0, False)] * 12
    assert any("overtaken its teacher" in line and "goes on" in line for line in logged)


def test_unlabelled_images_are_not_left_unused(tiny_exp, tiny_teacher, tiny_data, tmp_path):
    tiny_exp.merge(["width", "0.125", "unlabeled_dir", str(tiny_data / "train2017")])
    with pytest.raises(UserError, match="would never run"):
        built(tiny_exp, teacher=numbered_teacher(tmp_path / "t.pth", "xy"), checkpoint=tiny_teacher)
