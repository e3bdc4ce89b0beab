import math

import pytest
import torch

import yolox_distill as yd
from yolox_distill.models import BaseConv
from yolox_distill.training.fading import ActivationFade
from yolox_distill.training.trainer import Trainer


def test_the_blend_by_hand_and_none_in_eval_mode():
    block, x = BaseConv(1, 1, 1, 1, act="relu"), torch.tensor([-1.0, 2.0])
    keys, fade = list(block.state_dict()), ActivationFade(block, "silu")
    silu = [-1 / (1 + math.e), 2 / (1 + math.e**-2)]
    for step, expected in ((0, silu), (10, [0.8 * silu[0], 0.8 * silu[1] + 0.4]), (50, [0, 2]), (99, [0, 2])):
        fade.advance_to(step, 100)
        assert block.act(x.clone()).tolist() == pytest.approx(expected)
    fade.advance_to(0, 100)
    assert block.eval().act(x.clone()).tolist() == [0, 2] and list(block.state_dict()) == keys


@pytest.mark.slow
def test_a_pruned_student_fades_in_float16_and_resumes_exactly(tiny_exp, tiny_teacher, monkeypatch):
    step, shares = Trainer.step, []

    def watched(trainer, *arguments):
        shares.append(float(trainer.model.student.head.stems[0].act._fade.own_share))
        if len(shares) == 8:
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", watched)
    run = {"teacher": tiny_teacher, "checkpoint": tiny_teacher, "target": "rknn", "fp16": True, "batch_size": 12}
    whole = yd.train(tiny_exp, **run, max_epoch=6)
    assert shares == pytest.approx([0, 1 / 3, 2 / 3, 1, 1, 1]) and "silu changed to relu" in whole.start
    with pytest.raises(KeyboardInterrupt):
        yd.train(tiny_exp, **run, max_epoch=6, exp_name="broken")
    broken = yd.train(tiny_exp, **run, max_epoch=6, exp_name="broken", resume=True)
    one, other = (torch.load(end.folder / "latest_ckpt.pth", weights_only=True)["model"] for end in (whole, broken))
    assert all(torch.equal(one[name], other[name]) for name in one)
