"""Every release must open and resume this checkpoint. Never write it again.

It is the run of the exp.py beside it, distilled in float16 and stopped after step 3 of 6.
"""

import shutil
from pathlib import Path

import pytest
import torch

from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.resolve import resolve
from yolox_distill.checkpoint.contents import ModelInfo, load_checkpoint
from yolox_distill.commands.compare import compare
from yolox_distill.commands.train import train
from yolox_distill.data.dataset import Dataset
from yolox_distill.errors import UserError
from yolox_distill.exp import get_exp
from yolox_distill.models.network import Architecture
from yolox_distill.training.trainer import Trainer

FIXTURES = Path(__file__).parents[1] / "fixtures/version_1"


def test_it_describes_itself():
    architecture = Architecture(0.33, 1 / 64, False, 2)
    checkpoint = load_checkpoint(FIXTURES / "latest_ckpt.pth")
    assert checkpoint.info == ModelInfo(architecture, ("blue", "green"), (64, 64), (64, 64))
    assert checkpoint.weights.keys() == architecture.build().state_dict().keys()


def test_it_resumes_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exp = get_exp(FIXTURES / "exp.py")
    # As the starter files have gained since.
    exp.output_dir, exp.pretrained, exp.fine_tune_lr_per_img = str(tmp_path), "yolox-nano", 0.005 / 8
    shutil.copytree(FIXTURES, tmp_path / "run")
    saved, step, found = torch.load(FIXTURES / "latest_ckpt.pth"), Trainer.step, []

    def watching(trainer, batch, plan):
        if not found:
            state = saved["training"]["trainer"]
            torch.testing.assert_close(dict(trainer.model.named_parameters()), state["parameters"], atol=0, rtol=0)
            torch.testing.assert_close(trainer.ema.network.state_dict(), saved["model"], atol=0, rtol=0)
            torch.testing.assert_close(
                trainer.optimizer.state_dict()["state"], state["optimizer"]["state"], atol=0, rtol=0
            )
            assert trainer.scaler.state_dict() == state["scaler"]
        found.append(plan)
        return step(trainer, batch, plan)

    monkeypatch.setattr(Trainer, "step", watching)
    assert train(exp, TrainOptions(teacher=FIXTURES / "teacher.pth", fp16=True, resume=True)).seed == 1
    assert len(found) == 3


@pytest.mark.slow
def test_a_comparison_goes_on_in_the_folders_and_under_the_defaults_of_its_release(tmp_path, monkeypatch, logged):
    monkeypatch.chdir(tmp_path)
    folder = Path("YOLOX_outputs/run_compare")
    names = {"alone_seed1_5b482496", "distilled_seed1_cd5f44da"}  # as that release named them
    shutil.copytree(FIXTURES, folder / max(names))
    exp = get_exp(FIXTURES / "exp.py")
    exp.seed, exp.pretrained, exp.fine_tune_lr_per_img = 1, str(FIXTURES / "teacher.pth"), 0.005 / 8
    comparison = compare(exp, TrainOptions(teacher=FIXTURES / "teacher.pth", fp16=True), seeds=1)
    assert {file.parent.name for file in folder.glob("*/best_ckpt.pth")} == names
    assert comparison.baseline.start == "from scratch" and any("after step 3 of 6" in line for line in logged)


def test_its_runs_keep_the_sizes_and_the_recipe_that_they_began_with(tiny_data, tiny_teacher):
    record = load_checkpoint(FIXTURES / "latest_ckpt.pth").contents["run"]
    exp = get_exp(exp_name="yolox-nano")
    exp.merge(["input_size", "64", "data_dir", str(tiny_data), "teacher_check_images", "0", "optimizer_name", "adamw"])
    exp.merge(["depthwise", "False", "width", "0.125", "class_names", "circle,square,star,triangle,moon"])
    exp.distill = ("objectness", "cwd", "backbone", "lad")  # which that release took for no choice at all
    plan = resolve(exp, TrainOptions(teacher=tiny_teacher, checkpoint=tiny_teacher), like=record)
    assert (plan.exp.test_size, plan.exp.random_size, list(plan.model.losses)) == ((416, 416), (10, 20), ["backbone"])
    assert not (plan.normalises_filters or plan.stops_when_overtaken)


def test_a_run_whose_repeated_rows_counted_twice_resumes_with_a_warning(tmp_path, monkeypatch, logged):
    monkeypatch.chdir(tmp_path)
    exp, saved = get_exp(FIXTURES / "exp.py"), torch.load(FIXTURES / "latest_ckpt.pth")
    saved["run"]["train_data"] = "4 images, 8 boxes, hash 0"
    (tmp_path / "YOLOX_outputs/run").mkdir(parents=True)
    torch.save(saved, "YOLOX_outputs/run/latest_ckpt.pth")
    options = TrainOptions(teacher=FIXTURES / "teacher.pth", resume=True)
    with pytest.raises(UserError, match="train_data was"):
        resolve(exp, options)
    from_records = Dataset.from_records
    monkeypatch.setattr(
        Dataset,
        "from_records",
        lambda splits: from_records(
            {name: [(path, 2 * boxes, 2 * names) for path, boxes, names in rows] for name, rows in splits.items()}
        ),
    )
    resolve(exp, options)
    assert any("corrections noted above" in line and "8 boxes" in line and "4 boxes" in line for line in logged)
