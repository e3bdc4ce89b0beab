"""What a student starts from, and the sizes and the learning rate that follow."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import yolox_distill as yd
from tests.support.builders import tiny_network
from tests.support.commands import CPU, exp_file
from tests.support.plans import built, planned
from tests.support.runs import on_two_ranks, pretend_ap, watched_loops
from yolox_distill.checkpoint.contents import ModelInfo, save_checkpoint
from yolox_distill.checkpoint.releases import ARCHITECTURES
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp, YoloxNano, get_exp
from yolox_distill.models.network import Architecture
from yolox_distill.training.schedule import StepPlan

STARTERS = Path(__file__).parents[2] / "exps"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Weights by name, for a dense student of width 0.0625 and four classes."""
    folder = tmp_path_factory.mktemp("weights")
    for name, width, classes, depthwise, fine_tuning in [
        ("coco_same", 0.0625, 80, False, True),
        ("coco_wide", 0.125, 80, False, True),
        ("coco_narrow", 0.03125, 80, False, True),
        ("teacher", 0.125, 4, False, True),
        ("teacher_same", 0.0625, 4, False, True),
        ("teacher_from_scratch", 0.125, 4, False, False),
        ("teacher_depthwise", 0.125, 4, True, True),
    ]:
        info = ModelInfo(Architecture(0.33, width, depthwise, classes))
        save_checkpoint(folder / name, tiny_network(width, classes, depthwise), info, run={"fine_tuning": fine_tuning})
    return folder


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    return tmp_path / "torch/hub/checkpoints"


def start_of(exp, **options):
    start = planned(exp, **options).start
    return {"scratch": "from scratch", "trained": f"from {start.name}", "pruned": f"pruned from {start.name}"}[
        start.kind
    ]


@pytest.mark.parametrize(
    ("pretrained", "teacher", "checkpoint", "start"),
    [
        (None, "teacher", None, "from scratch"),
        ("coco_same", "teacher", None, "from coco_same"),
        ("coco_wide", None, None, "pruned from coco_wide"),
        ("coco_wide", "teacher", None, "pruned from teacher"),
        ("coco_wide", "teacher_same", None, "pruned from coco_wide"),
        ("coco_wide", "teacher_from_scratch", None, "pruned from coco_wide"),
        ("coco_wide", "teacher_depthwise", None, "pruned from coco_wide"),
        ("coco_same", "teacher", "coco_wide", "pruned from coco_wide"),
    ],
)
def test_the_best_start_at_hand_is_chosen_and_logged(
    tiny_exp, files, monkeypatch, logged, pretrained, teacher, checkpoint, start
):
    monkeypatch.chdir(files)
    tiny_exp.pretrained = pretrained
    assert start_of(tiny_exp, teacher=teacher, checkpoint=checkpoint and Path(checkpoint)) == start
    assert any(f"The {'student' if teacher else 'network'} starts {start}" in line for line in logged)


def test_a_teacher_that_finds_little_is_no_start(tiny_exp, files, monkeypatch):
    pretend_ap(monkeypatch, 0.04)
    tiny_exp.merge(["teacher_check_images", "2"])
    tiny_exp.pretrained = str(files / "coco_wide")
    assert planned(tiny_exp, teacher=files / "teacher").start.name == str(files / "coco_wide")


@pytest.mark.parametrize("teacher", [None, "teacher"])
def test_offline_the_run_stops_and_says_where_the_file_belongs(tiny_exp, files, empty_cache, monkeypatch, teacher):
    tiny_exp.pretrained = "yolox-nano"
    with pytest.raises(UserError, match="pretrained None") as caught:
        planned(tiny_exp, teacher=teacher and files / teacher)
    assert "http://127.0.0.1" in str(caught.value) and str(empty_cache / "yolox_nano.pth") in str(caught.value)
    monkeypatch.setitem(ARCHITECTURES, "yolox-nano", Architecture(0.33, 0.0625, False, 80))
    shutil.copy(files / "coco_same", empty_cache / "yolox_nano.pth")
    assert start_of(tiny_exp) == "from yolox-nano"


@pytest.mark.parametrize(
    ("overrides", "teacher", "release"),
    [("", "teacher", "yolox-nano"), ("width 0.375", None, "yolox-tiny"), ("depth 0.67", None, "yolox-m")],
)
def test_a_start_that_is_too_small_stops_and_names_one_that_fits(tiny_exp, files, overrides, teacher, release):
    tiny_exp.merge([*overrides.split(), "pretrained", str(files / "coco_narrow")])
    with pytest.raises(UserError, match=f"cannot start from .*Set pretrained {release}, or pretrained None"):
        planned(tiny_exp, teacher=teacher and files / teacher)


@pytest.mark.parametrize(
    ("is_custom", "depth", "saved_depth", "dropped", "fault"),
    [
        (False, 0.67, 0.33, "nothing", r"does not fit .*dark2\.1\.m\.1"),
        (False, 0.33, 0.33, "head.reg_convs", "does not fit .*head.reg_convs"),
        (False, 0.33, 0.33, "head.cls_preds", None),
        (True, 0.33, 0.33, "nothing", None),
        (True, 0.67, 0.33, "nothing", "does not fit"),
        (True, 0.33, 0.67, "nothing", "it is deeper"),
    ],
)
def test_only_class_outputs_and_custom_layers_may_go_unloaded(
    tiny_overrides, tmp_path, is_custom, depth, saved_depth, dropped, fault
):
    class Custom(Exp):
        def get_model(self):
            super().get_model().backbone.backbone.dark5.append(torch.nn.Conv2d(64, 64, 1))
            return self.model

    exp, saved = Custom() if is_custom else Exp(), Architecture(saved_depth, 0.0625, False, 80).build().state_dict()
    torch.save({name: saved[name] for name in saved if not name.startswith(dropped)}, file := tmp_path / "start.pth")
    exp.merge([*tiny_overrides, "depth", str(depth)])
    if fault:
        with pytest.raises(UserError, match=fault):
            planned(exp, checkpoint=file)
    else:
        assert planned(exp, checkpoint=file).start.kind == "trained"


def test_a_file_that_is_missing_is_an_error(tiny_exp):
    tiny_exp.pretrained = "mine.pth"
    with pytest.raises(UserError, match=r"pretrained .* no checkpoint file at mine\.pth"):
        planned(tiny_exp)


def test_the_starters_name_a_release_and_the_sample_asks_for_none(tiny_data, tmp_path, monkeypatch, empty_cache):
    assert [get_exp(STARTERS / f"{role}.py").pretrained for role in ("student", "teacher")] == ["yolox-nano", "yolox-s"]
    assert Exp.pretrained is YoloxNano.pretrained is None
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_data, "datasets/sample")
    plan = planned(get_exp(STARTERS / "student.py"))
    assert (plan.start.kind, plan.settings.basic_lr_per_img, empty_cache.exists()) == ("scratch", 0.04 / 8, False)


@pytest.mark.slow
@pytest.mark.full_size
def test_a_pruned_student_is_saved_as_a_standard_yolox_that_float16_can_hold(tiny_exp, files):
    tiny_exp.merge(["optimizer_name", "adamw", "max_epoch", "1"])
    result = yd.train(tiny_exp, checkpoint=files / "coco_wide")
    weights = torch.load(result.best_checkpoint)["model"]
    Architecture(0.33, 0.0625, False, 4).build().load_state_dict(weights, strict=True)
    assert result.start == f"pruned from {files / 'coco_wide'}"
    assert all(tensor.half().isfinite().all() for tensor in weights.values())


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_only_adamw_gets_filters_of_one_norm_and_even_odds_on_new_classes(tiny_exp, files, optimizer):
    head = built(tiny_exp, "optimizer_name", optimizer, checkpoint=files / "coco_same").student.head
    saved = torch.load(files / "coco_same")["model"]["head.stems.0.conv.weight"]
    assert torch.equal(head.stems[0].conv.weight, saved) == (optimizer == "sgd")
    assert head.cls_preds[0].bias.sigmoid().tolist() == pytest.approx([0.01 if optimizer == "sgd" else 0.7 / 4] * 4)


class Small(YoloxNano):
    input_size = (128, 128)


class SmallButTestedLarge(Small):
    test_size, random_size = (640, 640), (10, 20)


class Plain(Exp):
    input_size = (128, 192)


@pytest.mark.parametrize(
    ("exp", "overrides", "heights", "test_size"),
    [
        (YoloxNano, "", (320, 640), (416, 416)),
        (YoloxNano, "input_size 128", (96, 192), (128, 128)),  # 10/13 and 20/13 of 128, in steps of 32
        (YoloxNano, "input_size 128 test_size 96 random_size 2,3", (64, 96), (96, 96)),
        (Small, "", (96, 192), (128, 128)),
        (SmallButTestedLarge, "", (320, 640), (640, 640)),
        (Plain, "", (96, 160), (128, 192)),
    ],
)
def test_sizes_that_the_user_did_not_set_follow_input_size(tiny_data, logged, exp, overrides, heights, test_size):
    exp = exp()
    exp.merge([*overrides.split(), "data_dir", str(tiny_data), "depth", "0.33", "width", "0.0625"])
    plan = built(exp)
    sizes = plan.training_sizes
    assert ((sizes[0][0], sizes[-1][0]), plan.info.test_size, plan.evaluator.size) == (heights, test_size, test_size)
    (line,) = (line for line in logged if "Sizes in px" in line)
    assert f"training at {heights[0]}x" in line and "exporting at {}x{}".format(*test_size) in line


@pytest.mark.slow
def test_training_from_scratch_learns(tiny_overrides, tiny_data, tmp_path):
    body = """
    def get_data(self):
        table = Base.get_data(self).split("train")
        boxes = [(table.boxes[table.rows(row)], table.labels[table.rows(row)]) for row in range(5)]
        records = [(path, box, [str(n) for n in labels]) for path, (box, labels) in zip(table.paths, boxes)]
        return Dataset.from_records({"train": records[:4], "val": records[4:]})
    """
    exp = get_exp(exp_file(tmp_path / "exp.py", body, "from yolox_distill.data.dataset import Dataset\n"))
    settings = "optimizer_name adamw mosaic_prob 0 flip_prob 0 hsv_prob 0 ema False no_aug_epochs 0 warmup_epochs 1"
    exp.merge([*tiny_overrides, *settings.split(), "max_epoch", "1", "basic_lr_per_img", "0.0025"])
    plan = built(exp)
    on_train = replace(plan.evaluator, annotations=plan.dataset.split("train"))
    before = on_train.evaluate(plan.student.eval(), CPU).ap
    trainer, batch = plan.make_trainer(), plan.loader.trial_batch()
    plan.model.train()
    for _ in range(120):
        trainer.step(batch, StepPlan(0.01))
    assert before < 0.01 and on_train.evaluate(trainer.deployable(), CPU).ap > 0.3


def test_other_ranks_take_the_start_of_rank_0_and_look_for_none(tiny_exp, files, tmp_path, monkeypatch):
    def start_on(world):
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / f"machine{world.rank}"))
        return start_of(tiny_exp, world=world)

    monkeypatch.setitem(ARCHITECTURES, "yolox-nano", Architecture(0.33, 0.0625, False, 80))
    (tmp_path / "machine0/hub/checkpoints").mkdir(parents=True)
    shutil.copy(files / "coco_same", tmp_path / "machine0/hub/checkpoints/yolox_nano.pth")
    tiny_exp.pretrained = "yolox-nano"
    assert on_two_ranks(start_on) == ("from yolox-nano",) * 2 and not (tmp_path / "machine1").exists()


def test_a_teacher_is_pruned_as_its_exp_builds_it(tiny_exp, tiny_teacher, files, tmp_path):
    tiny_exp.pretrained = str(files / "coco_wide")
    relu = exp_file(tmp_path / "relu.py", "depth, width, act = 0.33, 0.125, 'relu'")
    assert planned(tiny_exp, teacher=tiny_teacher, teacher_exp=relu).start.architecture.act == "relu"
    body = """
    depth, width = 0.33, 0.125
    def get_model(self):
        Base.get_model(self).head.stems[0].act = nn.Tanh()
        return self.model
    """
    custom = exp_file(tmp_path / "custom.py", body, "from torch import nn\n")
    assert planned(tiny_exp, teacher=tiny_teacher, teacher_exp=custom).start.name == str(files / "coco_wide")


@pytest.mark.slow
def test_an_exp_with_its_own_loader_is_pruned_and_compared(tiny_overrides, tiny_teacher):
    class OwnLoader(Exp):
        def get_data_loader(self, batch_size, is_distributed):
            return [(torch.rand(batch_size, 3, 64, 64) * 255, torch.tensor([[[0, 32, 32, 20, 20.0]]] * batch_size))]

    exp = OwnLoader()
    exp.merge(tiny_overrides)
    plan = built(exp, checkpoint=tiny_teacher)
    stems = (plan.student.state_dict(), torch.load(tiny_teacher)["model"])
    own, given = (one["backbone.backbone.stem.conv.conv.weight"].flatten(1) for one in stems)
    assert torch.cosine_similarity(own[:, None], given[None], dim=2).amax(1).min() > 0.999
    with watched_loops() as loops:
        for _ in range(2):
            yd.compare(exp, teacher=tiny_teacher, recipes="objectness", seeds=1, max_epoch=1)
    assert len({loop.folder.path for loop in loops}) == 2


def test_an_exps_own_attribute_may_not_have_the_name_of_a_setting(tiny_exp):
    tiny_exp.class_map = {"crate": 0}
    with pytest.raises(UserError, match=r"class_map must be a dict.*If that attribute is your own, rename it"):
        planned(tiny_exp)
