"""A student whose activation is not that of its start."""

import pytest
import torch

import yolox_distill as yd
from tests.support.builders import tiny_network
from tests.support.plans import planned
from tests.support.runs import pretend_ap, stop_after
from yolox_distill.checkpoint.contents import ModelInfo, load_checkpoint, save_checkpoint
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.models.network import Architecture


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Weights by name, for a student of width 0.0625 and four classes."""
    folder = tmp_path_factory.mktemp("weights")
    for name, width, classes, act in [
        ("coco", 0.0625, 80, "silu"),
        ("coco_relu", 0.0625, 80, "relu"),
        ("teacher", 0.0625, 4, "silu"),
        ("wide_teacher", 0.125, 4, "silu"),
        ("narrow_teacher", 0.03125, 4, "silu"),
    ]:
        info = ModelInfo(Architecture(0.33, width, False, classes, act))
        save_checkpoint(folder / name, tiny_network(width, classes), info)
    torch.save({"model": tiny_network(0.0625, 4).state_dict()}, folder / "yolox")
    return folder


@pytest.mark.parametrize(
    ("overrides", "options", "kind", "name"),
    [
        (["pretrained", "coco"], {"teacher": "teacher"}, "trained", "teacher"),
        ([], {"teacher": "teacher"}, "trained", "teacher"),
        ([], {"teacher": "yolox"}, "trained", "yolox"),
        (["pretrained", "coco"], {"teacher": "wide_teacher"}, "pruned", "wide_teacher"),
        (["pretrained", "coco"], {"teacher": "narrow_teacher"}, "trained", "coco"),
        (["pretrained", "coco"], {}, "trained", "coco"),
        (["pretrained", "coco_relu"], {"teacher": "teacher"}, "trained", "coco_relu"),
        (["pretrained", "yolox"], {}, "trained", "yolox"),  # which may well be a ReLU network
        (["pretrained", "None"], {"teacher": "teacher"}, "scratch", None),
    ],
)
def test_a_relu_student_starts_from_its_teacher_where_that_fits(
    tiny_exp, files, monkeypatch, overrides, options, kind, name
):
    monkeypatch.chdir(files)
    start = planned(tiny_exp, "act", "relu", *overrides, **options).start
    assert (start.kind, start.name) == (kind, name)


def test_it_says_so_and_distils_to_the_end(tiny_exp, files, monkeypatch, logged):
    pretend_ap(monkeypatch, 0.5)
    tiny_exp.merge(["teacher_check_images", "5"])
    assert planned(tiny_exp, teacher=files / "teacher").stops_when_overtaken
    plan = planned(tiny_exp, teacher=files / "teacher", target="rknn")
    assert (plan.settings.act, plan.stops_when_overtaken) == ("relu", False)
    assert list(plan.methods) == ["objectness", "cwd", "backbone", "lad"]
    assert any("teacher (silu changed to relu)" in line for line in logged)


def test_a_target_that_needs_no_activation_leaves_it(tiny_exp):
    assert planned(tiny_exp, target="cpu").settings.act == "silu"


def test_a_target_is_refused_where_the_network_would_not_follow_it(tiny_overrides):
    class Fixed(Exp):
        def get_model(self):
            return tiny_network(0.0625, self.num_classes)

    with pytest.raises(UserError, match="rknn takes relu, and this network has silu"):
        planned(Exp(), *tiny_overrides, "act", "silu", target="rknn")
    with pytest.raises(UserError, match="does not follow act relu"):
        planned(Fixed(), *tiny_overrides, target="rknn")


@pytest.mark.slow
def test_its_run_resumes_and_records_the_activation(tiny_exp, files):
    keywords = {"teacher": files / "teacher", "target": "tflite", "max_epoch": 1}
    stop_after(1, tiny_exp, **keywords)
    result = yd.train(tiny_exp, resume=True, **keywords)
    assert result.start.endswith("(silu changed to relu)")
    assert load_checkpoint(result.best_checkpoint).info.architecture.act == "relu"
