"""The shipped Exp files for distillation, shrunk by overrides."""

from pathlib import Path

import pytest
import torch

from tests.support.commands import command
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.exp import get_exp
from yolox_distill.workflows.train import doctor

EXPS = Path(__file__).parents[2] / "exps"


def test_a_users_own_loss_joins_the_built_in_ones(tiny_overrides, tiny_teacher):
    exp = get_exp(EXPS / "example/custom_loss.py")
    exp.merge([*tiny_overrides, "random_size", "None"])
    terms = doctor(exp, TrainOptions(teacher=tiny_teacher, fp16=True)).half_terms
    assert min(terms["attention"], terms["kd_obj"]) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["l_into_s", "s_into_nano"])
def test_the_coco_recipes_line_a_coco_teacher_up_with_coco(assets, tiny_overrides, name):
    exp = get_exp(EXPS / f"coco/{name}.py")
    exp.merge([*tiny_overrides, "random_size", "None", "data_dir", str(assets / "data/coco50")])
    assert doctor(exp, TrainOptions(teacher=assets / "weights/yolox_nano_coco.pth")).float32_terms["kd_cls"] > 0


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
    assert f"carved from {teacher}" in log
    assert torch.load(student)["architecture"]["depthwise"]
    table = run("side-by-side", "-c", teacher, "-c", student, "--data", "datasets/sample").out
    assert [line.split()[0] for line in table.strip().splitlines()[:3]] == ["model", "teacher", "student"]
    assert Path("side_by_side.png").read_bytes().startswith(b"\x89PNG")
