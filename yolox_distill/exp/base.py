"""The Exp: its settings, and the hooks that a subclass may override."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn
from torch.optim import Optimizer

from yolox_distill.data.dataset import Dataset, open_dataset
from yolox_distill.distill.base import DistillLoss
from yolox_distill.distill.methods import METHODS
from yolox_distill.distill.recipes import LAD, method_weights
from yolox_distill.errors import UserError
from yolox_distill.exp.settings import Settings
from yolox_distill.models.network import Architecture
from yolox_distill.structures import NetworkSpec
from yolox_distill.training.optimizer import build_optimizer
from yolox_distill.training.schedule import RateSchedule, RateScheduler, fit_phases

_COCO_CLASS_COUNT = 80


class Exp(Settings):
    """Subclass it and set attributes, on the class or in `__init__`. Each hook is called once a run."""

    if TYPE_CHECKING:
        # Set by the run, after get_model. YOLOX's Exp files expect a new Exp not to have it.
        model: nn.Module

    def get_data(self) -> Dataset:
        """The dataset. For a format of your own, return `Dataset.from_records(...)`."""
        folder = self.data_dir
        if folder is None:
            folder = str(Path(os.environ.get("YOLOX_DATADIR", "datasets")) / "COCO")
            if not Path(folder).is_dir():
                raise UserError(
                    f"No dataset is named, and there is none at {folder}. Pass --data PATH, or set data_dir."
                )
        files = {"train": self.train_ann, "val": self.val_ann, "test": self.test_ann}
        named = {split: file for split, file in files.items() if file}
        return open_dataset(Path(folder).expanduser(), classes=self.class_names, annotation_files=named)

    def get_model(self) -> nn.Module:
        """The network. By now `num_classes` is set, from the data if need be."""
        return Architecture(
            self.depth, self.width, self.depthwise, self.num_classes or _COCO_CLASS_COUNT, self.act
        ).build()

    def get_distill_losses(
        self, student: NetworkSpec, teacher: NetworkSpec
    ) -> Mapping[str, DistillLoss] | Sequence[DistillLoss]:
        """The distillation losses, by name or as a list."""
        losses = {}
        for name, weight in method_weights(self.distill).items():
            if name != LAD:
                losses[name] = METHODS[name](student, teacher)
                losses[name].loss_weight = weight
        return losses

    def get_optimizer(self, batch_size: int) -> Optimizer:
        """The optimizer of `self.model`, which is on its device. The run adds the adapters afterwards."""
        rate = self.basic_lr_per_img * batch_size
        return build_optimizer(self.optimizer_name, self.model, rate, self.momentum, self.weight_decay)

    def get_lr_scheduler(self, lr: float, iters_per_epoch: int) -> RateScheduler:
        """An object whose `update_lr(step)` gives each step's rate."""
        if self.scheduler == "multistep" and not self.milestones:
            raise UserError("The scheduler 'multistep' needs milestones: the epochs at which the rate drops.")
        warmup_epochs, closing_epochs = fit_phases(self.max_epoch, self.warmup_epochs, self.no_aug_epochs)
        return RateSchedule(
            self.scheduler,
            peak=lr,
            steps=self.max_epoch * iters_per_epoch,
            warmup_steps=round(warmup_epochs * iters_per_epoch),
            warmup_start=self.warmup_lr,
            closing_steps=closing_epochs * iters_per_epoch,
            floor_ratio=self.min_lr_ratio,
            milestones=tuple(epoch * iters_per_epoch for epoch in self.milestones),
            gamma=self.gamma,
        )
