"""Overrides choose a fault, the step at which it strikes and the rank that it strikes."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import torch

from yolox_distill import progress
from yolox_distill.data.loading.batches import TrainBatches
from yolox_distill.exp import Exp as BaseExp
from yolox_distill.training.trainer import Trainer

RANK = int(os.environ.get("RANK", 0))


class Exp(BaseExp):
    fault = "none"
    fault_step = 0
    fault_rank = 0
    start_method = "fork"
    record_to = ""

    def get_optimizer(self, batch_size):
        multiprocessing.set_start_method(self.start_method, force=True)
        progress._SECONDS_BETWEEN_LINES = (0, 0)  # Tests wait for those lines.
        if self.fault == "loader":
            build = TrainBatches.build
            TrainBatches.build = lambda batches, step, size: (
                build(batches, step, size) if step < 4 else bytearray(2**60)
            )
        step, steps = Trainer.step, []

        def troubled(trainer, batch, plan):
            steps.append(plan)
            hook = self.strike(trainer) if (len(steps), RANK) == (self.fault_step, self.fault_rank) else None
            result = step(trainer, batch, plan)
            if hook:
                hook.remove()
            if self.record_to:
                weights = torch.cat([parameter.detach().flatten() for parameter in trainer.model.parameters()])
                torch.save((weights, bool(result.good)), Path(self.record_to) / f"rank{RANK}_step{len(steps)}.pt")
            return result

        Trainer.step = troubled
        return super().get_optimizer(batch_size)

    def strike(self, trainer):
        stem = trainer.model.student.head.stems[0]
        if self.fault == "overflow":
            return stem.conv.weight.register_hook(lambda gradient: gradient + torch.inf)
        if self.fault == "statistics":
            return stem.bn.register_forward_hook(
                lambda norm, *_: norm.running_var.data.fill_(torch.inf) is None or None
            )
        if self.fault == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        if self.fault == "worker":
            multiprocessing.active_children()[0].kill()
        if self.fault == "disk":
            import resource

            resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))
        if self.fault == "hang":
            print("hanging", flush=True)
            time.sleep(600)
        if self.fault.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, self.fault))
        return None
