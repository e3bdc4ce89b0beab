"""Every release must open and resume this checkpoint. Never write it again.

It is `Version1` below, distilled in float16 and stopped after step 3 of 6.
"""

import shutil
from pathlib import Path

import cv2
import numpy as np
import torch

from yolox_distill.assembly.options import TrainOptions
from yolox_distill.checkpoint.contents import ModelInfo, load_checkpoint
from yolox_distill.data.dataset import Dataset
from yolox_distill.exp import Exp
from yolox_distill.models.network import Architecture
from yolox_distill.training.trainer import Trainer
from yolox_distill.workflows.train import train

FIXTURES = Path(__file__).parents[1] / "fixtures/version_1"


class Version1(Exp):
    depth, width = 0.33, 1 / 64
    input_size = test_size = (64, 64)
    batch_size, max_epoch, multiscale_range, data_num_workers, teacher_check_images = 2, 3, 0, 0, 0
    distill, lad = ("objectness", "cwd"), False
    exp_name = "run"

    def get_data(self):
        records = []
        for number in range(4):
            image = np.zeros((64, 64, 3), np.uint8)
            image[8:40, 4 * number : 32 + 4 * number, number % 2] = 255
            cv2.imwrite(path := f"{self.output_dir}/{number}.png", image)
            records.append((path, [[4 * number, 8, 32 + 4 * number, 40]], [("blue", "green")[number % 2]]))
        return Dataset.from_records({"train": records, "val": records})


def test_it_describes_itself():
    architecture = Architecture(0.33, 1 / 64, False, 2)
    checkpoint = load_checkpoint(FIXTURES / "latest_ckpt.pth")
    assert checkpoint.info == ModelInfo(architecture, ("blue", "green"), (64, 64), (64, 64))
    assert checkpoint.weights.keys() == architecture.build().state_dict().keys()


def test_it_resumes_whole(tmp_path, monkeypatch):
    exp = Version1()
    exp.output_dir = str(tmp_path)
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
