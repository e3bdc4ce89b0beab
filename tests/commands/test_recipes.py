"""The shipped Exp files for distillation, shrunk by overrides."""

from pathlib import Path

import pytest
import torch

from tests.support.commands import CPU, command
from tests.support.plans import built
from tests.support.runs import stop_after
from yolox_distill.errors import UserError
from yolox_distill.exp import get_exp
from yolox_distill.training.schedule import StepPlan
from yolox_distill.training.trainer import compute_losses

EXPS = Path(__file__).parents[2] / "exps"


def test_a_users_own_loss_joins_the_built_in_ones(tiny_overrides, tiny_teacher):
    exp = get_exp(EXPS / "example/custom_loss.py")
    exp.merge([*tiny_overrides, "random_size", "None"])
    terms = built(exp, teacher=tiny_teacher, fp16=True).preflight().half_terms
    assert min(terms["attention"], terms["kd_obj"]) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["l_into_s", "s_into_nano"])
def test_the_coco_recipes_line_a_coco_teacher_up_with_coco(assets, tiny_overrides, name):
    exp = get_exp(EXPS / f"coco/{name}.py")
    exp.merge([*tiny_overrides, "random_size", "None", "data_dir", str(assets / "data/coco50")])
    assert built(exp, teacher=assets / "weights/yolox_nano_coco.pth").preflight().float32_terms["kd_cls"] > 0


@pytest.mark.slow
def test_the_starter_pair_runs_on_the_sample_and_ends_side_by_side(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        assert command(*words) == 0
        return capsys.readouterr()

    quick = ["-b", 64, "width", 0.0625, "max_epoch", 1, "data_num_workers", 0, "teacher_check_images", 0]
    quick += ["test_conf", 0.2]
    teacher, student = (Path(f"YOLOX_outputs/{name}/best_ckpt.pth") for name in ("teacher", "student"))
    assert "generated sample in datasets/sample, at 128x128" in run("train", "-f", EXPS / "teacher.py", *quick).err
    log = run("train", "-f", EXPS / "student.py", "--fp16", "--teacher", teacher, *quick).err
    assert f"pruned from {teacher}" in log
    assert torch.load(student)["architecture"]["depthwise"]
    table = run("side-by-side", "-c", teacher, "-c", student, "--data", "datasets/sample").out
    assert [line.split()[0] for line in table.strip().splitlines()[:3]] == ["model", "teacher", "student"]
    assert Path("side_by_side.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("method", ["weighted_hint", "mgd", "fgd"])
def test_a_method_without_a_weight_is_held_at_half_the_labels_gradient(tiny_exp, tiny_teacher, method):
    plan = built(tiny_exp, "distill", f"{method},hint", teacher=tiny_teacher)
    trainer, batch = plan.make_trainer(), plan.loader.trial_batch()
    torch.manual_seed(0)
    trainer.step(batch, step := StepPlan(0.0, measure_shares=True))
    torch.manual_seed(0)
    losses = compute_losses(plan.model, plan.teacher, batch, step, CPU)
    maps = [*losses.neck, *losses.stages]
    labels, held = (
        torch.nn.utils.get_total_norm(
            torch.autograd.grad(sum(losses.terms[name].values()), maps, retain_graph=True, materialize_grads=True)
        )
        for name in ("detection", method)
    )
    assert float(held / labels) == pytest.approx(0.5, rel=0.01)
    assert plan.model.share_keeper.factors[1] == 1


def test_a_named_weight_is_fixed_and_a_missing_one_needs_adjusting(tiny_exp, tiny_teacher):
    assert built(tiny_exp, "distill", "fgd=1", teacher=tiny_teacher).model.share_keeper is None
    tiny_exp.merge(["distill", "fgd"])
    stop_after(1, tiny_exp, teacher=tiny_teacher)
    assert not built(tiny_exp, teacher=tiny_teacher, resume=True).losses["fgd"].is_as_published
    with pytest.raises(UserError, match="distill_share_interval steps, which is 0"):
        built(tiny_exp, "distill_share_interval", 0, teacher=tiny_teacher)
