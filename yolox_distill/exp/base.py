"""The Exp: its settings, and the hooks that a subclass may override."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger
from torch import nn
from torch.optim import Optimizer

from yolox_distill.compat.datasets import get_yolox_datadir
from yolox_distill.compat.helpers import rate_schedule
from yolox_distill.data.dataset import Dataset, open_dataset
from yolox_distill.distill.base import DistillLoss
from yolox_distill.distill.methods import METHODS
from yolox_distill.distill.recipes import LAD, method_weights
from yolox_distill.errors import UserError
from yolox_distill.exp.review import review_attributes
from yolox_distill.exp.yolox_hooks import YoloxHooks
from yolox_distill.models.network import Architecture
from yolox_distill.structures import NetworkSpec
from yolox_distill.training.optimizer import build_optimizer
from yolox_distill.training.schedule import RateScheduler

_COCO_CLASS_COUNT = 80


class Exp(YoloxHooks):
    """Subclass it and set attributes, on the class or in `__init__`. Most hooks are called once a run."""

    if TYPE_CHECKING:
        # Set by their hooks. YOLOX's Exp files expect a new Exp not to have them.
        model: nn.Module
        optimizer: Optimizer

    def get_data(self) -> Dataset:
        """The dataset. For a format of your own, return `Dataset.from_records(...)`."""
        folder = self.data_dir
        if folder is None:
            folder = str(default_data_folder())
            if not Path(folder).is_dir():
                raise UserError(
                    f"No dataset is named, and there is none at {folder}. Pass --data PATH, or set data_dir."
                )
        files = {"train": self.train_ann, "val": self.val_ann, "test": self.test_ann}
        named = {split: file for split, file in files.items() if file}
        # YOLOX reads it only when asked to, so many of its Exp files name one that never existed.
        if (
            self.test_ann
            and not self.was_overridden("test_ann")
            and not _has_file(Path(folder).expanduser(), self.test_ann)
        ):
            logger.warning(f"test_ann is left out, because {folder} has no {self.test_ann}")
            del named["test"]
        return open_dataset(Path(folder).expanduser(), classes=self.class_names, annotation_files=named)

    def get_model(self) -> nn.Module:
        """The network. By now `num_classes` is set, from the data if need be."""
        num_classes = self.num_classes or _COCO_CLASS_COUNT
        self.model = Architecture(self.depth, self.width, self.depthwise, num_classes, self.act).build()
        return self.model

    def get_teacher(self) -> nn.Module | Sequence[nn.Module] | None:
        """A trained module that teaches, or several, besides those of --teacher. See `FeatureTeacher`."""
        return None

    def get_distill_losses(
        self, student: NetworkSpec, teacher: NetworkSpec
    ) -> Mapping[str, DistillLoss] | Sequence[DistillLoss]:
        """The distillation losses, by name or as a list. It is called once for each teacher."""
        losses = {}
        for name, weight in method_weights(self.distill).items():
            if name != LAD:
                losses[name] = METHODS[name](student, teacher)
                losses[name].loss_weight = weight
        return losses

    def get_optimizer(self, batch_size: int) -> Optimizer:
        """The optimizer of `self.model`, which is on its device. The run adds the adapters afterwards."""
        rate = self.basic_lr_per_img * batch_size
        self.optimizer = build_optimizer(self.optimizer_name, self.model, rate, self.momentum, self.weight_decay)
        return self.optimizer

    def get_lr_scheduler(self, lr: float, iters_per_epoch: int) -> RateScheduler:
        """An object whose `update_lr(step)` gives each step's rate."""
        return rate_schedule(
            self.scheduler,
            lr,
            iters_per_epoch,
            self.max_epoch,
            warmup_epochs=self.warmup_epochs,
            warmup_lr_start=self.warmup_lr,
            no_aug_epochs=self.no_aug_epochs,
            min_lr_ratio=self.min_lr_ratio,
            milestones=self.milestones,
            gamma=self.gamma,
        )

    def check(self) -> None:
        super().check()
        review_attributes(self, Exp)


def default_data_folder() -> Path:
    return Path(get_yolox_datadir()) / "COCO"


def checked_copy(exp: Exp) -> Exp:
    """For a workflow to fill in, so that the caller's Exp stays as it was."""
    exp = copy.deepcopy(exp)
    exp.check()
    return exp


def _has_file(folder: Path, name: str) -> bool:
    """A zip, a YAML or a JSON file is not looked into."""
    return not folder.is_dir() or any((base / name).is_file() for base in (folder / "annotations", folder, Path()))
