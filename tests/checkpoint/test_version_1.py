"""Every release must open and resume this checkpoint. Never write it again.

It is the run of the exp.py beside it, distilled in float16 and stopped after step 3 of 6.
"""

import shutil
from pathlib import Path

import pytest
import torch

import yolox_distill as yd
from tests.support.plans import built, planned
from yolox_distill.checkpoint.contents import ModelInfo, load_checkpoint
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
    assert yd.train(exp, teacher=FIXTURES / "teacher.pth", fp16=True, resume=True).seed == 1
    assert len(found) == 3


def test_a_run_whose_repeated_rows_counted_twice_resumes_with_a_warning(tmp_path, monkeypatch, logged):
    monkeypatch.chdir(tmp_path)
    exp, saved = get_exp(FIXTURES / "exp.py"), torch.load(FIXTURES / "latest_ckpt.pth")
    saved["run"]["train_data"] = "4 images, 8 boxes, hash 0"
    (tmp_path / "YOLOX_outputs/run").mkdir(parents=True)
    torch.save(saved, "YOLOX_outputs/run/latest_ckpt.pth")
    options = {"teacher": FIXTURES / "teacher.pth", "resume": True}
    with pytest.raises(UserError, match="train_data was"):
        built(exp, **options)
    from_records = Dataset.from_records
    monkeypatch.setattr(
        Dataset,
        "from_records",
        lambda splits: from_records(
            {name: [(path, 2 * boxes, 2 * names) for path, boxes, names in rows] for name, rows in splits.items()}
        ),
    )
    planned(exp, **options)
    assert any("corrections noted above" in line and "8 boxes" in line and "4 boxes" in line for line in logged)
