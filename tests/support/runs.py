"""Stopping a run in this process."""

import os
import signal

import pytest

from yolox_distill.commands.train import train
from yolox_distill.errors import Interrupted
from yolox_distill.training.trainer import Trainer


def stop_after(steps, exp, options, monkeypatch):
    step, taken = Trainer.step, []

    def signalled(trainer, batch, plan):
        taken.append(plan)
        if len(taken) == steps:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer, batch, plan)

    with monkeypatch.context() as patched, pytest.raises(Interrupted):
        patched.setattr(Trainer, "step", signalled)
        train(exp, options)
